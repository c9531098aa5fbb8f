"""progdiff's GPU branch, with Paddle's own launcher, process group and reducer. See tests/support/two_gpus."""

import os
import subprocess
from pathlib import Path

import pytest

from progdiff.protocol.task import free_port
from progdiff.runner.self_test import try_job
from tests.support.commands import PROGDIFF, progdiff, record_of
from tests.support.paths import SCRIPTS

pytestmark = pytest.mark.paddle

SWAP = Path(__file__).parents[1] / "support" / "two_gpus"
#: The comparison with one card takes two more launches, which is half of a test's time.
UNCOMPARED = "--no-equivalence"
TRAIN = """
import os, sys, numpy as np, paddle, paddle.distributed as dist
import helper
dist.init_parallel_env()
rank = dist.get_rank()
net = paddle.nn.Sequential(paddle.nn.Linear(8, 8), paddle.nn.Tanh(), paddle.nn.Linear(8, 2))
if "wrong" in sys.argv and rank == 1:
    net[2].register_forward_post_hook(lambda layer, given, output: output * helper.FACTOR)
model, optimizer = paddle.DataParallel(net), paddle.optimizer.SGD(0.1, parameters=net.parameters())
for step in range(5):
    loss = model(paddle.randn([4, 8])).square().mean()
    if "bfloat16" in sys.argv:
        loss = (loss * 0 + (float("nan") if step == 2 else 1.5)).astype("bfloat16")
    loss.backward()
    if "noise" in sys.argv and rank == 1:
        net[0].weight.grad.detach().scale_(1 + float(sys.argv[-1]))
    optimizer.step()
    optimizer.clear_grad()
    open("kept.txt", "w").write("overwritten")
"""
STATIC = """
import os, numpy as np, paddle
from paddle.distributed import fleet
paddle.enable_static()
paddle.distributed.init_parallel_env()
place = paddle.CUDAPlace(int(os.environ["FLAGS_selected_gpus"]))
fleet.init(is_collective=True)
loss = paddle.static.nn.fc(paddle.static.data("x", [4, 8]), 1).square().mean()
fleet.distributed_optimizer(paddle.optimizer.SGD(0.01), fleet.DistributedStrategy()).minimize(loss)
executor = paddle.static.Executor(place)
executor.run(paddle.static.default_startup_program())
for step in range(6):
    executor.run(feed={"x": np.random.rand(4, 8).astype("float32")}, fetch_list=[loss])
"""
PLAIN_PIR = """
import numpy as np, paddle
paddle.enable_static()
loss = paddle.nn.Linear(8, 1)(paddle.static.data("x", [4, 8])).square().mean()
paddle.optimizer.SGD(0.01).minimize(loss)
executor = paddle.static.Executor()
executor.run(paddle.static.default_startup_program())
for step in range(6):
    executor.run(feed={"x": np.random.rand(4, 8).astype("float32")}, fetch_list=[loss])
"""


def swapped(**more):
    variables = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    path = os.pathsep.join([str(SWAP), "lib", *filter(None, [os.environ.get("PYTHONPATH")])])
    return variables | {"PATH": f"{SWAP}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": path} | more


@pytest.fixture
def project(tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "helper.py").write_text("FACTOR = 2\n")
    (tmp_path / "kept.txt").write_text("the user's")
    (tmp_path / "train.py").write_text(TRAIN)
    return tmp_path


def run(project, *flags, script=("train.py",), **more):
    done = progdiff("run", "--overwrite", "--timeout", 60, *flags, "--", *script, cwd=project, env=swapped(**more))
    assert done.returncode in (0, 1), done.stderr
    return record_of(project / "runs" / "as-written")


def test_four_ranks_train_and_leave_the_files_alone(project, paddle3):
    record = run(project, "--python", paddle3, "--device", "gpu", "--ranks", 4, UNCOMPARED)
    assert (record["device"], record["verdict"], record["replica_drift"]) == ("gpu", "ok", 0)
    assert not any("stand_in" in workaround for workaround in record["workarounds"])
    assert (project / "kept.txt").read_text() == "the user's"


def test_a_fault_gets_the_same_finding_as_on_the_stand_ins(project, paddle3):
    places = []
    for device in ("gpu", "cpu"):
        record = run(project, "--python", paddle3, "--device", device, script=("train.py", "wrong"))
        first = record["equivalence"]["first_divergence"]
        places.append((record["verdict"], first["layer"], first["phase"], first["step"], first["rank"]))
    assert places == [("diverged", "2", "forward", 1, 1)] * 2


def test_bfloat16_is_read_as_numbers(project, paddle3):
    record = run(project, "--python", paddle3, "--device", "gpu", UNCOMPARED, script=("train.py", "bfloat16"))
    assert (record["ranks"][0]["loss"][:2], record["measured"]["not_finite"]["step"]) == ([1.5, 1.5], 3)


@pytest.mark.parametrize(("noise", "has_drifted"), [(1e-5, False), (1e-2, True)])
def test_copies_may_differ_by_what_unordered_sums_explain(project, paddle3, noise, has_drifted):
    record = run(project, "--python", paddle3, "--device", "gpu", UNCOMPARED, script=("train.py", "noise", noise))
    assert record["replica_drift"] > 0
    assert ("drift" in record["measured"]) == has_drifted


def test_a_numpy_that_paddle_crashes_with_is_named_on_both_devices(project, paddle3):
    (project / "train.py").write_text(TRAIN + "    float(loss.reshape([1]))\n")
    newest = Path(paddle3).resolve() / "newest-numpy"  # the Makefile installs it
    variables = {"PYTHONPATH": f"{newest}{os.pathsep}{swapped()['PYTHONPATH']}"}
    for device in ("gpu", "cpu"):
        record = run(project, "--python", paddle3, "--device", device, **variables)
        assert record["verdict"] == "crashed" and "pip install 'numpy<2.4'" in record["reason"]
    one_gpu = swapped(CUDA_VISIBLE_DEVICES="0", **variables)
    assert "numpy<2.4" in progdiff("doctor", "--python", paddle3, env=one_gpu).stdout


def test_a_to_static_job_is_built_with_its_nccl_ops(project, paddle3):
    """They have no CPU kernels, so only one rank, which needs none, can train."""
    script = (SCRIPTS / "to_static.py",)
    built = run(project, "--python", paddle3, "--device", "gpu", "--build-only", script=script)
    assert (built["verdict"], built["coverage"]["verified"]) == ("ok", 4)
    (project / "train.py").write_text(script[0].read_text().replace("[0, 1]", "[0]"))
    alone = run(project, "--python", paddle3, "--device", "gpu", "--ranks", 1, UNCOMPARED)
    assert (alone["device"], alone["mode"], alone["verdict"]) == ("gpu", "pir", "ok")
    assert not any("stand_in" in workaround for workaround in alone["workarounds"])


def test_the_static_reference_gets_one_gpu_and_waits_for_nobody(project):
    (project / "train.py").write_text(STATIC)
    record = run(project, "--device", "gpu", "--no-profile", TRAIN_ON_CPU="1")
    assert record["equivalence"]["equal"] is True, record["equivalence"]["summary"]


def test_a_plain_static_script_of_paddle_3_trains(project, paddle3):
    (project / "train.py").write_text(PLAIN_PIR)
    record = run(project, "--python", paddle3, "--device", "gpu", "--ranks", 1, UNCOMPARED)
    assert (record["status"], record["mode"], len(record["ranks"][0]["loss"])) == ("trained", "pir", 6)


@pytest.mark.parametrize("devices", [("gpu", "gpu"), ("gpu", "cpu")], ids="-".join)
def test_two_nodes(project, paddle3, devices):
    shared = ["--python", paddle3, "--ranks", 2, "--nnodes", 2, "--master", f"127.0.0.1:{free_port('127.0.0.1')}"]
    commands = [
        [*PROGDIFF, "run", *shared, "--node-rank", at, "--device", device, "--out", f"out{at}", "--", "train.py"]
        for at, device in enumerate(devices)
    ]
    options = {"cwd": project, "env": swapped(), "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    nodes = [subprocess.Popen(list(map(str, command)), **options) for command in commands]
    try:
        said = [node.communicate(timeout=200)[0] for node in nodes]
    finally:
        for node in nodes:
            node.kill()
    if devices[0] == devices[1]:
        (record,) = map(record_of, project.glob("out*/as-written"))
        assert (record["verdict"], record["equivalence"]["equal"]) == ("ok", True), said
    else:
        assert all("cannot use its GPUs" in " ".join(output.split()) for output in said), said


@pytest.mark.parametrize("job", ["crash", "hang"])
def test_the_self_tests_crash_and_hang_are_seen(paddle3, monkeypatch, tmp_path, job):
    for name, value in swapped().items():
        monkeypatch.setenv(name, value)
    trial = try_job(job, str(paddle3), "gpu", str(tmp_path))
    assert trial.passed, trial.said
