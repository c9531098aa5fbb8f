"""What ordinary scripts do besides training, and verdicts that need evidence."""

import json
import os
import subprocess
import sys
import time

import psutil
import pytest

import progdiff
from tests.support import commands, warm
from tests.support.commands import PROGDIFF, record_of
from tests.support.paths import SCRIPTS

pytestmark = pytest.mark.paddle

HABITS = SCRIPTS / "habits.py"


@pytest.fixture
def run(tmp_path):
    def start(habits, *flags, script=HABITS, command=warm.progdiff):
        done = command("run", "--device", "cpu", *flags, "--", script, *habits.split(), cwd=tmp_path)
        return done.returncode, record_of(tmp_path / "runs/as-written"), " ".join((done.stdout + done.stderr).split())

    return start


@pytest.mark.parametrize("habit", ["forks", "closes", "timeouts", "accumulates", "rebuilds"])
def test_a_habit_is_no_fault_and_exit_handlers_run(run, tmp_path, habit):
    status, record, _ = run(habit, "--steps", 12)
    assert (status, record["warnings"], record["coverage"]["unverified"]) == (0, [], [])
    assert len(record["ranks"][1]["loss"]) == 12
    assert (tmp_path / "runs/as-written/files/atexit.1").read_text() == "bye\n"


def test_a_script_that_ends_with_os_exit_was_not_killed(run):
    status, record, _ = run("exits-hard")
    assert (status, record["verdict"], len(record["ranks"][1]["loss"])) == (0, "ok", 12)


def test_a_save_in_the_background_outlasts_the_time_limit(run, tmp_path):
    assert run("saves", "--timeout", 2)[0] == 0
    assert (tmp_path / "runs/as-written/files/checkpoint").read_text() == "part\n" * 10


def test_a_script_that_ends_before_its_first_step_is_inconclusive(run):
    status, record, report = run("quits")
    assert (status, record["verdict"]) == (1, "inconclusive") and "before its first step" in report


def test_fewer_steps_than_asked_are_said(run):
    assert "only 3 of 12 steps were watched" in run("short")[2]


def test_a_run_with_no_update_is_inconclusive_and_by_default_there_are_two(tmp_path):
    flags = ["run", "gm:k_steps=9", "--device", "cpu", "--no-profile", "--overwrite", "--out", tmp_path]
    assert warm.progdiff(*flags, "--steps", 8).returncode == 1
    assert [found.rule for found in progdiff.check(tmp_path / "gm:k_steps=9").findings] == ["run-incomplete"]
    assert warm.progdiff(*flags).returncode == 0
    assert record_of(tmp_path / "gm:k_steps=9")["ranks"][0]["is_update"] == ([False] * 8 + [True]) * 2


def test_a_second_model_that_ranks_train_apart_is_a_warning(run):
    (warning,) = run("second")[1]["warnings"]
    assert "second model apart" in warning and "habits.py:" in warning


def test_facing_sends_hang_in_any_step(run):
    assert "rank 1 waits to send 256 float32 to rank 0 on ring 0, in step 5" in run("sends facing")[1]["reason"]


def test_sends_outside_the_traced_step_are_counted(run):
    plain, sending = (
        run(habits, "--overwrite", "--steps", 12)[1]["ranks"][0]["bytes_communicated"] for habits in ("", "sends")
    )
    assert sending - plain == 8 * 2 * 256 * 4


def test_an_exception_in_a_loaders_thread_is_named(run):
    assert "KeyError: 'no such sample'" in run("bad-loader")[1]["reason"]


def killing_the_fork_server(*arguments, cwd):
    process = psutil.Popen([*PROGDIFF, *arguments], cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    while not any(b"last words" in log.read_bytes() for log in cwd.glob("runs/.*/*/workerlog.0")):
        assert process.poll() is None
        time.sleep(0.1)
    next(child for child in process.children() if "serve" in child.cmdline()).kill()
    said = process.communicate(timeout=100)
    return subprocess.CompletedProcess(arguments, process.returncode, *said)


@pytest.mark.parametrize(
    ("habit", "command", "said"),
    [("pauses", killing_the_fork_server, "forks its ranks was killed"), ("fills-disk", warm.progdiff, "disk is full")],
)
def test_progdiffs_own_failure_is_not_the_scripts(run, tmp_path, habit, command, said):
    status, record, report = run(habit, command=command)
    assert (status, record["status"]) == (2, "interrupted") and said in report and "not at fault" in report
    assert (tmp_path / "runs/as-written/workerlog.0").exists()
    assert [found.rule for found in progdiff.check(tmp_path / "runs/as-written").findings] == ["run-incomplete"]


def test_a_closed_pipe_does_not_lose_the_results(tmp_path):
    start = [*PROGDIFF, "run", "--device", "cpu", "--", HABITS]
    process = subprocess.Popen(start, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    process.stdout.close()
    process.wait(100)
    assert record_of(tmp_path / "runs/as-written")["verdict"] == "ok"


def test_no_secret_reaches_a_job_folder_or_a_report(tmp_path):
    secrets = {"argument": "s3cr3t-of-the-hub", "variable": "s3cr3t-of-the-shell"}
    words = [
        "matrix",
        "--device",
        "cpu",
        "--format",
        "markdown",
        "--",
        HABITS,
        "prints",
        "--hf_token",
        secrets["argument"],
    ]
    done = commands.progdiff(*words, cwd=tmp_path, env=os.environ | {"MY_API_KEY": secrets["variable"]})
    stored = [path.read_bytes() for path in (tmp_path / "matrix").rglob("*") if path.is_file()]
    assert not any(b"s3cr3t" in content for content in (*stored, done.stdout.encode(), done.stderr.encode()))
    record = record_of(tmp_path / "matrix/as-written")
    assert record["command"].endswith('--hf_token "$HF_TOKEN"') and record["inputs"]["variables"]["MY_API_KEY"] == "set"
    assert b"$HF_TOKEN" in (tmp_path / "matrix/as-written/files/arguments.txt").read_bytes()


def test_a_drifted_weight_of_26_million_values_is_measured(run, tmp_path):
    (tmp_path / "large.py").write_text(
        "import paddle\npaddle.distributed.init_parallel_env()\npaddle.seed(paddle.distributed.get_rank())\n"
        "net = paddle.nn.Linear(512, 51200)\nsgd = paddle.optimizer.SGD(0.01, parameters=net.parameters())\n"
        "for _ in range(2):\n    net(paddle.randn([2, 512])).mean().backward()\n    sgd.step()\n"
    )
    _, record, _ = run("", "--no-equivalence", script="large.py")
    assert record["status"] == "trained" and record["replica_drift"] > 0.01


@pytest.mark.parametrize(
    "what", ["gm --steps 200", "tp --mode pir --steps 100", "-- semi_automatic.py", "-- habits.py"]
)
def test_nothing_listens_beyond_loopback(tmp_path, paddle3, what):
    python = sys.executable if what.startswith(("gm", "-- habits")) else paddle3
    words = [str(SCRIPTS / word) if word.endswith(".py") else word for word in what.split()]
    flags = ["--device", "cpu", "--format", "json", "--python", str(python), "--ranks", "4" if "semi" in what else "2"]
    start = [*PROGDIFF, "run", *flags, *words]
    addresses, most_processes = set(), 0
    with (tmp_path / "out").open("w") as out:
        process = psutil.Popen(start, cwd=tmp_path, stdout=out, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        try:
            children = process.children(recursive=True)
            most_processes = max(most_processes, len(children))
            connections = [found for child in children for found in child.net_connections("inet")]
            addresses.update(found.laddr.ip for found in connections if found.status == psutil.CONN_LISTEN)
        except psutil.Error:
            continue  # one has just ended
        time.sleep(0.005)
    assert json.loads((tmp_path / "out").read_text())["runs"][0]["status"] == "trained" and most_processes >= 4
    # Only Paddle's own exchanges of semi-automatic tensors need a port at all.
    assert addresses == ({"127.0.0.1"} if python == paddle3 else set())
