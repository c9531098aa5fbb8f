"""PIR and eager mode, on real ranks in the Paddle 3 environment."""

import pytest

import progdiff
from tests.support.commands import record_of
from tests.support.paths import SCRIPTS
from tests.support.warm import progdiff as command

pytestmark = pytest.mark.paddle

SYNCED = "pipeline:sync_param=true,sync_moment=true"
FUSED_FIRST = "tensor_fusion:fuse_before_cast=true+amp"
TOO_HIGH = "amp:init_loss_scaling=1e8"


def run(out, paddle3, *arguments):
    done = command("run", *arguments, "--python", paddle3, "--device", "cpu", "--steps", 5, "--out", out)
    assert done.returncode in (0, 1), done.stderr
    return out, done.stdout


@pytest.fixture(scope="module")
def pir(tmp_path_factory, paddle3):
    return run(
        tmp_path_factory.mktemp("pir"),
        paddle3,
        "baseline",
        "gm",
        "recompute",
        "tensor_parallel",
        "sharding",
        "pipeline",
        "amp",
        TOO_HIGH,
    )[0]


@pytest.fixture(scope="module")
def fusion(tmp_path_factory, paddle3):
    return run(
        tmp_path_factory.mktemp("fusion"),
        paddle3,
        "baseline",
        "tensor_fusion",
        "tensor_fusion+amp",
        FUSED_FIRST,
        "--model",
        "gpt-tiny",
    )


@pytest.mark.parametrize("variant", ["baseline", "gm", "recompute", "tensor_parallel", "sharding", "pipeline", "amp"])
def test_pir_is_the_default_and_trains(pir, variant):
    record = record_of(pir / variant)
    assert (record["mode"], record["verdict"], record["equivalence"]["equal"], record["replica_drift"]) == (
        "pir",
        "ok",
        True,
        None if variant == "pipeline" else 0,
    )
    assert record["ranks"][0]["op_seconds"] or record["emulated"]


def test_pir_amp_is_emulated_and_backs_off(pir):
    record = record_of(pir / TOO_HIGH)
    assert (record["verdict"], record["strategies"]["applied"], bool(record["emulated"])) == (
        "inconclusive",
        ["amp"],
        True,
    )
    scales = record["ranks"][0]["metrics"]["loss_scale"]
    assert scales[0] == 1e8 > scales[-1] and "half precision" in record["equivalence"]["not_covered"]


def test_pir_causes_and_jobs(pir):
    added = [
        entry.cause
        for entry in progdiff.diff(pir / "baseline", pir / "gm").programs[0].entries
        if entry.status == "added"
    ]
    assert set(added) == {"gradient_merge"}
    assert "pd_op.send_v2" in [op.type for op in progdiff.load(f"{pir}/pipeline#job_forward").programs[0].live_ops()]


def test_static_strategies_on_paddle_3(tmp_path, paddle3, cli):
    status, _, error = cli("run", "localsgd", "--python", paddle3, "--out", tmp_path)
    assert status == 2 and "Paddle 2.6.2" in error
    run(tmp_path, paddle3, "gm", "localsgd", "--mode", "static")
    merged, local = record_of(tmp_path / "gm"), record_of(tmp_path / "localsgd")
    assert merged["equivalence"]["equal"] is True
    # This wheel's profiler works, so these times come the way that a GPU's do.
    blocks = progdiff.load(tmp_path / "gm").programs[0].blocks
    timed = [blocks[item["block"]].ops[item["index"]].type for item in merged["ranks"][0]["op_seconds"]]
    assert (timed.count("matmul_v2_grad"), timed.count("momentum")) == (9, 18)
    assert local["status"] == "build failed" and "--mode pir" in local["reason"]


def test_the_tied_embedding_pipeline(tmp_path, paddle3):
    run(tmp_path, paddle3, "pipeline", SYNCED, "--model", "tied-embedding")
    for variant in ("pipeline", SYNCED):
        record = record_of(tmp_path / variant)
        # The one-process run is not recorded, so this also shows that recording changes nothing.
        assert record["equivalence"]["largest_loss_difference"] < 1e-6
        assert (record["verdict"], record["replica_drift"], len(record["ranks"][0]["loss"])) == ("ok", 0, 5)
    found = progdiff.diff(tmp_path / "pipeline", tmp_path / SYNCED).programs[0]
    assert [(entry.status, entry.op.type) for entry in found.entries if entry.status != "same"] == [
        ("added", "pd_op.broadcast")
    ] * 3
    exchanges = [(op.type, op.attrs.get("shared_weight")) for op in found.a.live_ops() if "ring_id" in op.attrs]
    assert {("pd_op.p_send", None), ("pd_op.p_recv", None), ("pd_op.all_reduce", True)} <= set(exchanges)


def test_fusion_matches_with_fewer_updates(fusion):
    out, _ = fusion
    plain, fused = (record_of(out / name)["ranks"][0]["loss"] for name in ("baseline", "tensor_fusion"))
    assert fused == pytest.approx(plain, abs=1e-5)
    entries = progdiff.diff(out / "baseline", out / "tensor_fusion").programs[0].entries
    for op_type in ("pd_op.adamw_", "pd_op.all_reduce"):
        assert sorted(
            (entry.status, entry.cause, len(entry.a), len(entry.b)) for entry in entries if entry.op.type == op_type
        ) == [("fused", "tensor_fusion", 15, 1), ("fused", "tensor_fusion", 23, 1)]
    report = command("show", out / "tensor_fusion").stdout
    assert "15 members" in report and "padding" in report


def test_fusing_before_the_cast_is_caught(fusion):
    out, _ = fusion
    rules = [finding.rule for finding in progdiff.check(out / FUSED_FIRST).errors]
    assert rules == ["equivalence", "fused-parameter-detached", "parameter-never-moves"]
    assert progdiff.check(out / "tensor_fusion+amp").findings == []
    stuck, learning = (record_of(out / name)["ranks"][0]["loss"][-1] for name in (FUSED_FIRST, "tensor_fusion+amp"))
    assert learning < 0.7 * stuck


def test_a_semi_automatic_hybrid_is_verified_with_or_without_its_record(tmp_path, paddle3):
    flags = ("--python", paddle3, "--device", "cpu", "--ranks", 4, "--no-profile", "--out", tmp_path)
    assert command("run", *flags, "--", SCRIPTS / "semi_automatic.py").returncode == 0
    folder = tmp_path / "as-written"
    coverage = record_of(folder)["coverage"]
    assert (coverage["verified"], coverage["parameters"], record_of(folder)["replica_drift"]) == (9, 9, 0)
    (folder / "run.json").unlink()
    assert progdiff.check(folder).errors == []


READS_ALONE = """
import paddle, paddle.distributed as dist
mesh = dist.ProcessMesh([0, 1])
model = dist.shard_layer(paddle.nn.Linear(8, 8), mesh)
optimizer = paddle.optimizer.SGD(0.1, model.parameters())
for _ in range(3):
    loss = model(dist.shard_tensor(paddle.ones([4, 8]), mesh, [dist.Shard(0)])).mean()
    loss.backward()
    if dist.get_rank() == 0:
        print(loss.numpy())
    optimizer.step()
"""


def test_a_semi_automatic_loss_that_one_rank_reads(tmp_path, paddle3):
    (tmp_path / "train.py").write_text(READS_ALONE)
    done = command("run", "--python", paddle3, "--device", "cpu", "--timeout", 20, "--", "train.py", cwd=tmp_path)
    assert done.returncode == 1
    assert "met in different collectives" in record_of(tmp_path / "runs" / "as-written")["reason"]
