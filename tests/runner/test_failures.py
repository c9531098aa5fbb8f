"""Ranks that fail, and faults that `check` predicts and real ranks then show."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

import progdiff
from tests.support import warm
from tests.support.commands import PROGDIFF, record_of
from tests.support.commands import progdiff as command
from tests.support.paths import SCRIPTS
from tests.support.warm import build

pytestmark = pytest.mark.paddle

UNFUSED = "baseline:fuse_all_reduce_ops=false"
RUN_FIRST_OP = """
import sys, numpy.random, paddle
from progdiff.worker.static.rewriting import WITHOUT_COMMUNICATION, Copy, as_ir
paddle.enable_static()
executor = paddle.static.Executor(paddle.CPUPlace())
main, startup = (paddle.static.Program.parse_from_string(open(path, "rb").read()) for path in sys.argv[1:])
executor.run(Copy(startup, as_ir(startup), [WITHOUT_COMMUNICATION]).sections[0].program)
main.desc.block(0)._remove_op(1, main.desc.block(0).op_size())
executor.run(paddle.static.Program.parse_from_string(main.desc.serialize_to_string()))
print("ran")
"""


def survivors():
    """A forked rank's command line does not tell whose it is, but it inherits the name of this test."""
    return [
        process
        for process in psutil.process_iter(["environ"])
        if (process.info["environ"] or {}).get("PYTEST_CURRENT_TEST") == os.environ["PYTEST_CURRENT_TEST"]
    ]


def train(tmp_path, function, *flags):
    done = command(
        "run",
        UNFUSED,
        "--model",
        f"{SCRIPTS / 'models.py'}:{function}",
        "--steps",
        4,
        "--device",
        "cpu",
        "--no-profile",
        "--out",
        tmp_path,
        *flags,
    )
    assert (done.returncode, survivors()) == (1, [])
    assert [path.name for path in tmp_path.iterdir()] == [UNFUSED]
    return (
        record_of(tmp_path / UNFUSED),
        {finding.rule for finding in progdiff.check(tmp_path / UNFUSED).errors},
        done.stdout,
    )


@pytest.mark.parametrize(
    ("function", "rule"),
    [("all_reduce_missing", "gradient-not-synchronised"), ("all_reduce_too_early", "gradient-synchronised-early")],
)
def test_predicted_drift_happens(tmp_path, function, rule):
    record, rules, _ = train(tmp_path, function, "--no-equivalence")
    assert rule in rules
    assert record["replica_drift"] > 1e-4


def test_a_predicted_hang_happens_and_is_ended(tmp_path):
    record, rules, out = train(tmp_path, "all_reduce_on_one_rank_only", "--steps", 1)
    assert "collective-mismatch" in rules
    assert record["status"] == "hung"
    assert "rank 0 waits in c_allreduce_sum" in out and "hang" in rules


def test_a_predicted_wrong_gradient_diverges(tmp_path):
    record, rules, _ = train(tmp_path, "all_reduce_twice", "--optimizer", "sgd")
    assert "gradient-reduction" in rules
    assert (record["replica_drift"], record["equivalence"]["first_divergence"]["step"]) == (0, 1)
    assert record["equivalence"]["first_divergence"]["tensor"].endswith(".b_0")


def test_a_norm_that_tensor_parallelism_does_not_reduce_drifts(tmp_path):
    flags = ("--steps", 6, "--device", "cpu", "--no-profile", "--no-equivalence", "--out", tmp_path)
    warm.progdiff("run", "tp", "--model", "gpt-tiny", *flags)
    assert [finding.rule for finding in progdiff.check(tmp_path / "tp").errors] == ["global-norm", "replica-drift"]
    assert record_of(tmp_path / "tp")["replica_drift"] > 1e-6


def test_the_cast_that_sharding_leaves_behind_crashes(tmp_path):
    (folder,) = build(tmp_path, "mlp", ["sharding:segment_broadcast_MB=0.001+amp+recompute"]).values()
    findings = progdiff.check(folder).errors
    if "cast_fp16" not in (folder / "main_program.txt.1").read_text():
        pytest.skip("on a CPU wheel AMP inserts no casts")
    assert [(finding.rule, finding.places[0].rank, finding.places[0].op.index) for finding in findings] == [
        ("read-before-write", 1, 0)
    ]
    owner, other = (
        subprocess.run(
            [
                sys.executable,
                "-c",
                RUN_FIRST_OP,
                *(folder / f"{name}_program.pb.{rank}" for name in ("main", "startup")),
            ],
            capture_output=True,
            text=True,
            timeout=120,
        )
        for rank in (0, 1)
    )
    assert (owner.stdout, other.stdout) == ("ran\n", "")
    assert findings[0].variables[0] in other.stderr


@pytest.mark.parametrize(("function", "said"), [("crashes", "the data is bad"), ("is_killed", "rank 1 was killed")])
def test_a_lost_rank_ends_the_run_and_keeps_the_dumps(tmp_path, function, said):
    record, _, out = train(tmp_path, function)
    assert record["status"] == "crashed"
    assert said in record["reason"] and said in " ".join(out.split())
    assert len(progdiff.load(tmp_path / UNFUSED).programs) == 4


def test_more_than_two_stages_get_a_hint_that_works(tmp_path):
    remedy = "pipeline+sharding:sharding_degree=1"
    broken, mended = map(record_of, build(tmp_path, "mlp", ["pipeline", remedy], "--ranks", 4).values())
    assert broken["status"] == "build failed" and remedy in broken["reason"]
    assert (mended["verdict"], mended["strategies"]["settings"]["pipeline"]["accumulate_steps"]) == ("ok", 4)


def test_too_few_micro_batches_are_an_error(tmp_path):
    (folder,) = build(tmp_path, "mlp", ["pipeline:accumulate_steps=1"]).values()
    assert [finding.rule for finding in progdiff.check(folder).errors] == ["pipeline-schedule"]


def test_a_build_that_raises_names_the_meta_optimizer(tmp_path):
    (folder,) = build(tmp_path, "mlp", ["sharding:sharding_degree=8"]).values()
    record = record_of(folder)
    assert record["status"] == "build failed"
    assert "ShardingOptimizer" in record["reason"] and "sharding_degree [8]" in record["reason"]
    assert progdiff.load(folder).programs[0].blocks[0].ops[0].type == "matmul_v2"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_no_process_and_no_half_file(tmp_path, number):
    process = subprocess.Popen(
        [*PROGDIFF, "run", "gm", "--steps", "400", "--device", "cpu", "--out", tmp_path],
        stderr=subprocess.PIPE,
        text=True,
    )
    try:
        assert "step" in process.stderr.readline()
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(number)
        assert process.wait(60) == 130
    finally:
        process.kill()
    assert len(children) >= 3
    assert [child for child in children if child.is_running() and child.status() != psutil.STATUS_ZOMBIE] == []
    assert list(tmp_path.rglob(".*")) == []
    assert progdiff.load(tmp_path / "gm").run["status"] == "interrupted"
