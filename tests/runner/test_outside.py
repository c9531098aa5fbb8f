"""Whole runs beside servers, caches and secrets, and with trouble of progdiff's own."""

import json
import os
import subprocess
import time

import pytest

from progdiff.errors import OwnFailure
from progdiff.runner.workers import Workers
from tests.support import commands, warm
from tests.support.commands import PROGDIFF, record_of

pytestmark = pytest.mark.paddle

TRAIN = """
import os, sys, time, pathlib, urllib.request, numpy as np, paddle
paddle.distributed.init_parallel_env()
net = paddle.DataParallel(paddle.nn.Linear(4, 2))
sgd = paddle.optimizer.SGD(0.1, parameters=net.parameters())
def train():
    for step in range(4):
        net(paddle.randn([2, 4])).square().mean().backward()
        sgd.step(), sgd.clear_grad()
"""
RUN = ("run", "--device", "cpu", "--", "train.py")


def test_a_script_downloads_once_is_compared_and_changes_no_server_or_cache(tmp_path, server):
    (home := tmp_path / "home").mkdir()
    (tmp_path / "train.py").write_text(f"""{TRAIN}
urllib.request.urlretrieve("{server.url}/data", paddle.dataset.common.DATA_HOME + f"/data{{os.getpid()}}")
urllib.request.urlopen("{server.url}/runs", b"new")
train()
""")
    variables = {name: value for name, value in os.environ.items() if name != "XDG_CACHE_HOME"} | {"HOME": str(home)}
    done = commands.progdiff(*RUN, cwd=tmp_path, env=variables)
    record = record_of(tmp_path / "runs/as-written")
    assert (record["verdict"], record["equivalence"]["equal"]) == ("ok", True)
    assert server.requests == ["GET /data"] * 2 and f"POST {server.url}/runs" in done.stdout
    assert [os.listdir(folder) for folder in (home, home / ".cache")] == [[".cache"], ["progdiff"]]


def test_a_script_that_fails_for_a_denied_connection_is_not_blamed(tmp_path, server):
    (tmp_path / "train.py").write_text(f"import socket\nsocket.create_connection({server.server_address})")
    done = warm.progdiff(*RUN, cwd=tmp_path)
    assert done.returncode == 2 and all(word in done.stderr for word in ("train.py:2", "--network", "The logs are in"))


def test_no_token_is_on_the_disk_after_kill_9(tmp_path, server):
    (tmp_path / "train.py").write_text(f"""{TRAIN}
print(sys.argv, os.environ["MY_TOKEN"], flush=True)
urllib.request.urlopen("{server.url}/there"), time.sleep(100)
""")
    (tmp_path / "run.sh").write_text('echo "$@"\npython -m paddle.distributed.launch --gpus 0,1 train.py "$@"')
    (tmp_path / "tmp").mkdir()
    start = [*PROGDIFF, "run", "--device", "cpu", "--", "run.sh", "--hf_token", "s3cr3t-argument"]
    variables = os.environ | {"MY_TOKEN": "s3cr3t-variable", "TMPDIR": str(tmp_path / "tmp")}

    def wait_until(has_happened):
        deadline = time.monotonic() + 100
        while not has_happened():
            assert time.monotonic() < deadline
            time.sleep(0.1)

    def has_token():
        return subprocess.run(["grep", "-rqs", "s3cr3t", tmp_path]).returncode == 0

    with subprocess.Popen(start, cwd=tmp_path, env=variables) as process:
        try:
            wait_until(lambda: server.requests)
            assert has_token()
        finally:
            process.kill()
    wait_until(lambda: not has_token())


@pytest.mark.parametrize(("trouble", "status"), [(KeyboardInterrupt(), 130), (OwnFailure("the disk is full"), 1)])
def test_trouble_in_the_comparison_keeps_the_run_and_is_not_ok(tmp_path, monkeypatch, trouble, status):
    def fail(*arguments):
        raise trouble

    monkeypatch.setattr(Workers, "on_one_card", fail)
    (tmp_path / "train.py").write_text(TRAIN + "train()")
    assert warm.progdiff(*RUN, cwd=tmp_path).returncode == status
    record = record_of(tmp_path / "runs/as-written")
    assert (record["status"], record["verdict"]) == ("trained", "inconclusive")


def test_a_matrix_sees_a_module_that_shadows_another_and_no_other_new_file(tmp_path):
    (tmp_path / "train.py").write_text(TRAIN + "import graphlib\ntrain()")

    def again():
        done = warm.progdiff("matrix", "--format", "json", "--no-equivalence", *RUN[1:], cwd=tmp_path)
        (row,) = json.loads(done.stdout)["combinations"]
        return row["verdict"], row["reused"]

    assert again() == ("ok", False)
    (tmp_path / "notes.txt").touch()
    assert again() == ("ok", True)
    (tmp_path / "graphlib.py").write_text("raise ValueError")
    assert again() == ("build failed", False)
