"""Running progdiff as a user would."""

import json
import subprocess
import sys
from pathlib import Path

PROGDIFF = [sys.executable, "-m", "progdiff"]


def progdiff(*arguments, timeout=600, **options):
    return subprocess.run([*PROGDIFF, *map(str, arguments)], capture_output=True, text=True, timeout=timeout, **options)


def record_of(folder):
    return json.loads((Path(folder) / "run.json").read_text())


def build(out, model, variants, *flags):
    """Build variants with real Paddle. Returns their folders by name."""
    done = progdiff("run", *variants, "--model", model, "--build-only", "--out", out, *flags)
    assert done.returncode in (0, 1), done.stderr
    return {variant: Path(out) / variant for variant in variants}
