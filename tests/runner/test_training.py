"""Real Paddle ranks on CPUs."""

import os
import subprocess

import pytest

import progdiff
from progdiff.protocol.task import free_port
from tests.support.commands import PROGDIFF, record_of
from tests.support.paths import SCRIPTS
from tests.support.warm import build
from tests.support.warm import progdiff as command

pytestmark = pytest.mark.paddle
MOSTLY_PARAMETERS = """
import numpy as np, paddle
from paddle.distributed import fleet
paddle.enable_static()
fleet.init(is_collective=True)
net = paddle.nn.Sequential(*(paddle.nn.Linear(256, 256) for _ in range(16)))
fleet.distributed_optimizer(paddle.optimizer.SGD(0.1)).minimize(net(paddle.static.data("x", [2, 256])).square().mean())
executor = paddle.static.Executor(paddle.CPUPlace())
executor.run(paddle.static.default_startup_program())
for _ in range(2):
    executor.run(feed={"x": np.random.default_rng(fleet.worker_index()).random((2, 256), "float32")})
"""


def losses(record):
    return [loss for rank in record["ranks"] for loss in rank["loss"]]


@pytest.mark.parametrize(
    "variant", ["baseline", "recompute", "gm", "gm+recompute", "sharding", "pipeline", "tensor_parallel"]
)
def test_a_variant_equals_one_process(trained, variant):
    record = record_of(trained[0] / variant)
    assert (record["device"], record["backend"], record["verdict"]) == ("cpu", "stand-in", "ok")
    assert record["equivalence"]["equal"] is True
    assert record["equivalence"]["largest_loss_difference"] < 1e-5
    assert record["replica_drift"] == (None if variant in ("sharding", "pipeline") else 0)
    loss = record["ranks"][1]["loss"]
    assert len(loss) == 12 and sum(loss[-4:]) < sum(loss[:4])


def test_recompute_beside_gradient_merge(trained):
    out, done = trained
    merged, both = record_of(out / "gm"), record_of(out / "gm+recompute")
    assert losses(both) == pytest.approx(losses(merged), abs=1e-5)
    assert merged["ranks"][0]["loss"] != merged["ranks"][1]["loss"]
    assert both["strategies"]["applied"] == ["gradient_merge", "recompute"]
    assert "c_gen_nccl_id" in (out / "gm" / "startup_program.txt.1").read_text()
    for expected in (
        "2 CPU ranks over a stand-in for NCCL",
        "steps/s",
        "peak memory",
        "replica drift",
        "16 ops, all by recompute",
    ):
        assert expected in done.stdout
    assert "step 12/12" in done.stderr


def test_stats_are_joined_to_the_dump(trained):
    rank = record_of(trained[0] / "gm")["ranks"][0]
    blocks = progdiff.load(trained[0] / "gm").programs[0].blocks
    timed = [blocks[item["block"]].ops[item["index"]].type for item in rank["op_seconds"]]
    assert (timed.count("adam"), timed.count("matmul_v2_grad")) == (18, 9)
    assert rank["is_update"] == [False, False, False, True] * 3
    assert rank["bytes_communicated"] * 4 == record_of(trained[0] / "baseline")["ranks"][0]["bytes_communicated"]


def test_sharding_with_gradient_merge_drifts_and_says_why(trained):
    out, done = trained
    record = record_of(out / "sharding+gm")
    assert done.returncode == 1
    assert record["replica_drift"] > 1e-3
    assert record["equivalence"]["first_divergence"]["step"] == 4
    (dropped,) = record["strategies"]["dropped"]
    assert dropped["name"] == "sharding" and "gradient_merge" in dropped["reason"]


def test_emulated_amp_has_no_time_or_memory(trained):
    record = record_of(trained[0] / "amp")
    rank = record["ranks"][0]
    assert (record["verdict"], record["emulated"], record["equivalence"]["equal"]) == ("ok", ["half precision"], True)
    assert (len(rank["loss"]), rank["step_seconds"], rank["peak_memory_bytes"], rank["op_seconds"]) == (
        12,
        [],
        None,
        [],
    )
    assert 0 < abs(rank["loss"][0] - record_of(trained[0] / "baseline")["ranks"][0]["loss"][0]) < 1e-2


def test_a_loss_scale_that_is_too_high_backs_off(tmp_path):
    amp = "amp:init_loss_scaling=1e8,decr_every_n_nan_or_inf=1,decr_ratio=0.1+recompute"
    assert command("run", amp, "--device", "cpu", "--out", tmp_path).returncode == 0
    record = record_of(tmp_path / amp)
    first, second = record["ranks"]
    skipped, scales = first["skipped"], first["metrics"]["loss_scale"]
    assert skipped == second["skipped"] and skipped[:2] == [True, True] and not all(skipped)
    assert scales == pytest.approx([1e8 * 0.1 ** sum(skipped[:step]) for step in range(12)])
    assert first["loss"][-1] < first["loss"][0]
    assert (record["warnings"], record["equivalence"]["equal"]) == ([], True)


def test_split_layers_disagree_about_an_overflow(tmp_path):
    variant = (
        "tp+amp:init_loss_scaling=1e6,decr_every_n_nan_or_inf=1,incr_every_n_steps=1,incr_ratio=1.1,decr_ratio=0.9"
    )
    command("run", variant, "--steps", 60, "--no-equivalence", "--device", "cpu", "--out", tmp_path)
    assert {finding.rule for finding in progdiff.check(tmp_path / variant).errors} == {"overflow-flag", "replica-drift"}
    assert len(set(record_of(tmp_path / variant)["measured"]["loss_scale_drift"]["scales"])) == 2


def test_verdicts_come_first(trained):
    assert trained[1].stdout.startswith("Verdicts")


def test_a_shard_knows_what_the_script_calls_the_parameters_that_it_has_dropped(trained):
    whole, shard = (record_of(trained[0] / variant)["parameter_paths"] for variant in ("baseline", "sharding"))
    assert len(whole) == 18 and shard == whole


def test_both_localsgds(tmp_path):
    assert command("run", "localsgd", "adaptive_localsgd", "--device", "cpu", "--out", tmp_path).returncode == 0
    fixed, adaptive = record_of(tmp_path / "localsgd"), record_of(tmp_path / "adaptive_localsgd")
    assert (fixed["optimizer"], fixed["replica_drift"], adaptive["replica_drift"]) == ("momentum", 0, 0)
    assert [step for step, done in enumerate(fixed["ranks"][0]["averaged"], 1) if done] == [1, 5, 9]
    assert adaptive["ranks"][0]["k_steps"][0] == 4 and len(adaptive["ranks"][0]["k_steps"]) == 12
    assert adaptive["ranks"][0]["bytes_communicated"] < fixed["ranks"][0]["bytes_communicated"] / 3


def test_ernie_learns_and_reports_its_metrics(tmp_path):
    flags = ("--model", "ernie-tiny", "--steps", 20, "--no-profile", "--device", "cpu", "--out", tmp_path)
    assert command("run", "baseline", *flags).returncode == 0
    record = record_of(tmp_path / "baseline")
    rank = record["ranks"][0]
    assert rank["loss"][-1] < 0.7 * rank["loss"][0]
    assert rank["metrics"].keys() == {"learning_rate", "perplexity", "next_sentence_accuracy", "topic_accuracy"}
    rates = rank["metrics"]["learning_rate"]
    assert rates[0] < max(rates) > rates[-1]
    assert (record["replica_drift"], record["equivalence"]["equal"]) == (0, True)


def test_the_peak_holds_the_weights_and_their_fused_gradients_once(tmp_path):
    (tmp_path / "wide.py").write_text(MOSTLY_PARAMETERS)
    assert command("run", "--steps", 2, "--device", "cpu", "--", "wide.py", cwd=tmp_path).returncode == 0
    record, weight = record_of(tmp_path / "runs/as-written"), 256 * 256 * 4
    assert record["cost"]["peak_bytes"] == pytest.approx(32 * weight, rel=0.02)
    assert record["ranks"][0]["peak_memory_bytes"] == pytest.approx(32 * weight, rel=0.05)


def test_recompute_saves_memory(tmp_path):
    flags = ("--batch-size", 4096, "--steps", 2, "--no-profile", "--no-equivalence", "--device", "cpu")
    assert command("run", "baseline", "recompute", *flags, "--out", tmp_path).returncode == 0
    plain, recomputed = (
        record_of(tmp_path / name)["ranks"][0]["peak_memory_bytes"] for name in ("baseline", "recompute")
    )
    assert recomputed < 0.7 * plain


def test_four_ranks_in_two_pipelines(tmp_path):
    assert (
        command(
            "run", "pipeline:stages=2", "--ranks", 4, "--steps", 3, "--no-profile", "--device", "cpu", "--out", tmp_path
        ).returncode
        == 0
    )
    record = record_of(tmp_path / "pipeline:stages=2")
    assert (record["equivalence"]["equal"], record["replica_drift"]) == (True, 0)
    assert [bool(rank["loss"]) for rank in record["ranks"]] == [False, True, False, True]


def test_two_nodes_on_loopback_train_the_users_model(tmp_path):
    master = f"localhost:{free_port('127.0.0.1')}"
    arguments = [
        "run",
        "gm",
        "--model",
        f"{SCRIPTS / 'models.py'}:plain",
        "--nnodes",
        "2",
        "--master",
        master,
        "--device",
        "cpu",
    ]
    nodes = [
        subprocess.Popen(
            [*PROGDIFF, *arguments, "--node-rank", str(node), "--out", tmp_path / str(node)],
            env=os.environ | {"POD_IP": "127.0.0.9"},
        )
        for node in (0, 1)
    ]
    try:
        assert [node.wait(200) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    record = record_of(tmp_path / "0" / "gm")
    assert (
        [len(rank["loss"]) for rank in record["ranks"]],
        record["replica_drift"],
        record["equivalence"]["equal"],
    ) == ([12, 12], 0, True)
    assert progdiff.load(tmp_path / "0" / "gm").ranks == [0, 1]


def test_the_committed_jobs_are_what_paddle_builds(built, tmp_path):
    for variant, folder in build(tmp_path, "mlp", ["gm+recompute", "sharding", "pipeline"]).items():
        assert progdiff.diff(built[f"mlp/{variant}"], folder).same
