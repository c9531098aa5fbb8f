"""As much of the GPU path as can be tested with no GPU."""

import json
import os
import socket
import subprocess
import sys
import venv

import pytest

from progdiff import ProgdiffError
from progdiff.protocol.layout import complete
from progdiff.runner import self_test
from progdiff.runner.cluster import Cluster
from progdiff.runner.devices import list_gpus, remedy_for
from progdiff.runner.environment import Environment
from tests.support import warm
from tests.support.commands import progdiff, record_of
from tests.support.paths import SCRIPTS

#: Builds a pipeline with real Fleet, hands it to the GPU path, and stops where Paddle's executor would need a GPU.
HAND_OVER = """
import os, runpy, sys, numpy.random, paddle
from progdiff.protocol.task import Task
from progdiff.worker import workarounds
from progdiff.worker.gpu import setup
from progdiff.worker.rank import Rank
from progdiff.worker.static.execution import Call, Execution
from progdiff.worker.static.programs import ScriptProgram

rank = Rank(Task("train", ".", device="gpu"))
for apply in (workarounds.skip_waiting_for_ranks, workarounds.build_pipeline_without_gpu):
    apply(rank)
os.environ["PADDLE_LOCAL_SIZE"] = "2"
setup.pretend_to_have_gpus(rank, rank)

def run(executor, program, **options):
    if "section_program" in program._pipeline_opt:
        watched, execution = ScriptProgram(program, []), Execution(rank)
        execution.prepare(watched)
        execution.run(watched, Call(executor, program, {"program": program, **options}), [])

def trainer(executor, program, **options):
    print("trainer", [op.type for op in program._pipeline_opt["section_program"].global_block().ops].count("send_v2"))
    os._exit(0)

paddle.static.Executor.run, paddle.static.Executor._run_pipeline = run, trainer
sys.argv = [sys.argv[1], "reader", "stages", "--on", "pipeline"]
runpy.run_path(sys.argv[0])
"""


@pytest.fixture
def listed_gpus(tmp_path, monkeypatch):
    """The driver's tool lists two GPUs, which the real wheel then cannot use."""
    if list_gpus():
        pytest.skip("this machine has GPUs")
    tool = tmp_path / "nvidia-smi"
    tool.write_text("#!/bin/sh\necho 'GPU 0: NVIDIA H100 (UUID: GPU-a)'\necho 'GPU 1: NVIDIA H100 (UUID: GPU-b)'\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.paddle
def test_a_pipeline_is_handed_to_paddles_pipeline_trainer(tmp_path):
    identity = {
        "TRAINER_ID": "0",
        "TRAINERS_NUM": "2",
        "TRAINER_ENDPOINTS": "127.0.0.1:1,127.0.0.1:2",
        "CURRENT_ENDPOINT": "127.0.0.1:1",
    }
    variables = os.environ | {f"PADDLE_{name}": value for name, value in identity.items()}
    command = [sys.executable, "-u", "-c", HAND_OVER, SCRIPTS / "train.py"]
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=120)
    assert done.stdout.splitlines()[-1] == "trainer 1", done.stderr


@pytest.mark.parametrize(("stages", "batch_size", "count"), [(2, 8, 2), (4, 8, 4), (3, 8, 4), (8, 8, 8)])
def test_every_stage_gets_a_micro_batch(stages, batch_size, count):
    assert complete(["pipeline"], {}, stages, batch_size)["pipeline"]["accumulate_steps"] == count


@pytest.mark.paddle
def test_gpus_that_do_not_work_are_left_with_the_reason(tmp_path, listed_gpus):
    assert progdiff("run", "baseline", "--steps", 2, "--no-profile", "--out", tmp_path / "runs").returncode == 0
    record = record_of(tmp_path / "runs" / "baseline")
    assert record["device"] == "cpu" and record["notes"][0].startswith("ran on CPUs: ")


@pytest.mark.paddle
def test_only_the_launchers_cards_are_taken(tmp_path, listed_gpus, monkeypatch):
    launch = ("--", sys.executable, "-m", "paddle.distributed.launch", "--gpus", "1,2", SCRIPTS / "accumulating.py")
    assert "and there are 1" in progdiff("run", "--device", "gpu", *launch, cwd=tmp_path).stderr
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    assert "GPU 2, which CUDA_VISIBLE_DEVICES=0,1 hides" in progdiff("run", *launch, cwd=tmp_path).stderr


def test_the_self_test_passes(paddle3):
    done = warm.progdiff("doctor", "--self-test", "--python", paddle3, "--format", "json")
    trials = json.loads(done.stdout)["self_test"]
    assert (done.returncode, [trial["passed"] for trial in trials]) == (0, [True] * 6), trials


def test_the_self_test_fails_on_another_verdict(paddle3, monkeypatch, tmp_path):
    monkeypatch.setitem(self_test._JOBS, "never reduced", ("ok", "equals one card"))
    trial = self_test.try_job("never reduced", str(paddle3), "cpu", str(tmp_path))
    assert not trial.passed and "replica-drift" in trial.said


@pytest.mark.paddle
def test_the_doctor_tries_each_device(listed_gpus, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    done = progdiff("doctor", "--format", "json")
    found = json.loads(done.stdout)
    assert (done.returncode, found["paddle"], found["modes"]["static"]) == (1, "2.6.2", "works")
    assert [(row["name"], row["usable"]) for row in found["devices"]] == [
        ("2 CPU ranks", True),
        ("GPU 1 (NVIDIA H100)", False),
    ]
    assert found["devices"][1]["remedy"]


@pytest.mark.parametrize(
    ("error", "remedy"),
    [
        ("CUDA error(209), no kernel image is available for execution on the device", "Paddle's own index"),
        ("The third-party dynamic library (libnccl.so) that Paddle depends on is not configured", "LD_LIBRARY_PATH"),
        ("Cannot load cudnn shared library. [Hint: cudnn_dso_handle should not be null.]", "cudnn=8"),
    ],
)
def test_an_error_has_its_remedy(error, remedy):
    assert remedy in remedy_for(error)


@pytest.mark.parametrize("version", ["2.5.2", "1.8.5", "4.0.0"])
def test_an_unsupported_paddle_is_refused(cli, tmp_path, version):
    venv.create(tmp_path)
    (packages,) = tmp_path.glob("lib/*/site-packages")
    (packages / "paddle.py").touch()
    (packages / "paddlepaddle-0.dist-info").mkdir()
    (packages / "paddlepaddle-0.dist-info" / "METADATA").write_text(f"Name: paddlepaddle\nVersion: {version}\n")
    status, _, error = cli("run", "gm", "--python", tmp_path, "--out", tmp_path / "runs")
    assert status == 2 and f"has Paddle {version}" in error
    assert cli("doctor", "--python", tmp_path)[0] == 1


def test_the_launcher_gets_addresses_and_no_variable_that_overrides_them(monkeypatch):
    monkeypatch.setenv("POD_IP", "127.0.0.9")
    assert Cluster(2, "localhost:6070").resolved() == Cluster(2, "127.0.0.1:6070", None, "127.0.0.1")
    assert Cluster(2, "localhost:6070", 0, "127.0.0.2").resolved() == Cluster(2, "127.0.0.2:6070", 0, "127.0.0.2")
    assert "POD_IP" not in Environment(sys.executable, "2.6.2", True).variables("static", "gpu", is_local=False)


def test_a_name_that_only_this_machine_reaches_is_refused(monkeypatch):
    monkeypatch.setattr(socket, "gethostbyname", lambda name: "127.0.1.1")
    with pytest.raises(ProgdiffError, match="other machines cannot reach"):
        Cluster(2, "node0:6070").resolved()
