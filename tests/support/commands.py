"""Running progdiff as a user would."""

import json
import os
import subprocess
import sys
from pathlib import Path

from progdiff.protocol.task import free_port

PROGDIFF = [sys.executable, "-m", "progdiff"]


def progdiff(*arguments, timeout=600, **options):
    return subprocess.run([*PROGDIFF, *map(str, arguments)], capture_output=True, text=True, timeout=timeout, **options)


def record_of(folder):
    return json.loads((Path(folder) / "run.json").read_text())


def build(out, model, variants, *flags, command=progdiff):
    """Build variants with real Paddle. Returns their folders by name."""
    done = command("run", *variants, "--model", model, "--build-only", "--out", out, *flags)
    assert done.returncode in (0, 1), done.stderr
    return {variant: Path(out) / variant for variant in variants}


def gloo_variables():
    """For each of two ranks of plain Paddle."""
    endpoints = [f"127.0.0.1:{free_port('127.0.0.1')}" for _ in range(2)]
    shared = {"PADDLE_TRAINERS_NUM": "2", "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints), "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"PADDLE_DISTRI_BACKEND": "gloo", "PADDLE_MASTER": endpoints[0]}
    own = [{"PADDLE_TRAINER_ID": str(rank), "PADDLE_CURRENT_ENDPOINT": at} for rank, at in enumerate(endpoints)]
    return [shared | variables for variables in own]


def run_over_gloo(*command, cwd):
    """With nothing of progdiff's in them."""
    ranks = [subprocess.Popen(command, cwd=cwd, env=os.environ | variables) for variables in gloo_variables()]
    try:
        assert [rank.wait(timeout=120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
