"""The record of Paddle's passes, on programs that real Fleet builds."""

import json

import pytest

import progdiff
from progdiff.readers.passes import history_of
from tests.support.paths import SCRIPTS
from tests.support.warm import build
from tests.support.warm import progdiff as command

pytestmark = pytest.mark.paddle
PRUNED = "sharding:segment_broadcast_MB=0.001+amp+recompute"
BLAMED = {
    "localsgd": ("localsgd", "RawProgramOptimizer"),
    "localsgd+gm": ("strategy-not-applied", "LocalSGDOptimizer"),
    "sharding+gm": ("gradient-not-synchronised", "ShardingOptimizer"),
    "fp16_allreduce": ("gradient-not-synchronised", "RawProgramOptimizer"),
    "tp+amp": ("overflow-flag", "TensorParallelOptimizer"),
    PRUNED: ("read-before-write", "ShardingOptimizer"),
}


@pytest.fixture(scope="module")
def static(tmp_path_factory):
    variants = ["baseline", "gm+recompute+amp", "pipeline", *BLAMED]
    return build(tmp_path_factory.mktemp("passes"), "mlp", variants, "--optimizer", "momentum")


def assert_adds_up(folder):
    job = progdiff.load(folder)
    for rank, main in job.named("main").items():
        ops = [(op.block, op.type) for block in main.blocks for op in block.ops]
        assert [(op.block, op.type) for op in history_of(job, rank).final] == ops


def blamed_in(folder):
    return {(own["rule"], own["pass"]) for own in progdiff.to_json(progdiff.check(folder))["findings"]}


def test_the_deltas_add_up_and_each_of_paddles_faults_has_its_pass(static):
    for name, folder in static.items():
        assert_adds_up(folder)
        assert name not in BLAMED or BLAMED[name] in blamed_in(folder)


@pytest.mark.parametrize("variant", ["gm+recompute+amp", "pipeline", "tp+amp", "localsgd"])
def test_nearly_every_difference_has_a_pass_that_ran(static, variant):
    diff = progdiff.diff(static["baseline"], static[variant])
    passes = [entry.made_by for entry in diff.programs[0].entries if entry.status != "same"]
    assert passes.count(None) <= 0.05 * len(passes)
    assert set(passes) <= {None, *history_of(diff.a, 0).names, *history_of(diff.b, 0).names}


def test_recorded_and_inferred_causes_agree(static):
    entries = progdiff.diff(static["baseline"], static["localsgd"]).programs[0].entries
    assert {(own.cause, own.made_by) for own in entries if own.status != "same"} == {("localsgd", "LocalSGDOptimizer")}


def test_the_command(static, cli):
    passes = json.loads(cli("passes", static["localsgd"], "--format", "json")[1])["passes"]
    (raw,) = (own for own in passes if own["findings"])
    assert raw["name"] == "RawProgramOptimizer" and "raw_program_optimizer.py:" in raw["source"]
    assert "+ c_allreduce_sum" in cli("passes", static["localsgd"], "--pass", "RawProgramOptimizer")[1]
    assert "sharding" in cli("passes", static["sharding+gm"])[1].partition("Dropped")[2]
    assert "did you mean" in cli("passes", static["localsgd"], "--pass", "RawProgramOptimiser")[2]


def test_the_passes_of_to_static(tmp_path, paddle3):
    (folder,) = build(tmp_path, "mlp", ["gm"], "--optimizer", "momentum", "--python", paddle3).values()
    assert_adds_up(folder)
    assert blamed_in(folder) == {("gradient-scale", "auto_parallel_gradient_merge_pass")}


def test_eager_differences_have_their_wrapper_and_no_cause_that_both_sides_have(tmp_path, paddle3, cli):
    switches = [f"--switch={name}={name}" for name in ("half", "gated", "faster")]
    arguments = ["as-written", "half", "gated", "faster", *switches, "--steps", 3, "--python", paddle3]
    assert command("run", *arguments, "--", SCRIPTS / "accumulating.py", cwd=tmp_path).returncode == 0
    plain, half, gated, faster = (tmp_path / "runs" / name for name in ("as-written", "half", "gated", "faster"))
    for folder, expected in ((half, "amp"), (gated, None)):
        entries = progdiff.diff(plain, folder).programs[0].entries
        assert {entry.cause for entry in entries if entry.status != "same"} == {expected}
        assert all(
            own.made_by
            for found in progdiff.diff(plain, folder).programs
            for own in found.entries
            if own.status == "added"
        )
    assert {"auto_cast", "autograd", "EagerReducer", "AdamW"} < set(history_of(progdiff.load(half), 0).names)
    states = [progdiff.load(folder).run["cost"]["parts"]["optimizer state"] for folder in (plain, half)]
    assert states[1] > 1.4 * states[0]
    assert cli(plain, half)[1].count("casts to and from half precision") == 1
    status, said, _ = cli(plain, faster)
    assert status == 1 and "their values part" in said
