"""A user's own eager script, unchanged, on real ranks."""

import pytest

import progdiff
from tests.support.commands import record_of
from tests.support.paths import SCRIPTS
from tests.support.warm import progdiff as command

pytestmark = pytest.mark.paddle

TRAIN = SCRIPTS / "eager_train.py"


def line_of(comment):
    return next(f"train.py:{at}" for at, text in enumerate(TRAIN.read_text().splitlines(), 1) if comment in text)


@pytest.fixture
def run(tmp_path, paddle3):
    def train(traits, *variants, action="run"):
        flags = ["--python", paddle3, "--device", "cpu", "--steps", 8, "--out", tmp_path]
        done = command(action, *variants, *flags, "--", TRAIN, *traits.split())
        assert done.returncode in (0, 1), done.stderr
        return " ".join(done.stdout.split())

    return train


@pytest.mark.parametrize(
    "traits",
    [
        "O1 dropout",
        "O2 bf16",
        "O2 shard recompute",
        "experts",
        "split O1",
        "async clip",
        "skips together crops",
        "recurrent adversarial",
    ],
)
def test_a_sound_script_has_no_finding(run, tmp_path, traits):
    run(traits)
    record = record_of(tmp_path / "as-written")
    assert (record["verdict"], progdiff.check(tmp_path / "as-written").findings) == ("ok", [])
    assert bool(record["emulated"]) == ("O" in traits) and len(record["ranks"][0]["loss"]) == 8


def test_a_loss_scale_that_is_too_high_backs_off(run, tmp_path):
    run("O1 high")
    record = record_of(tmp_path / "as-written")
    scales = record["ranks"][0]["metrics"]["loss_scale"]
    assert record["verdict"] == "ok" and scales[0] == 2**20 > scales[-1]


@pytest.mark.parametrize(
    ("traits", "rule", "comment"),
    [
        ("unwrapped", "replica-drift", None),
        ("own_rate", "replica-drift", None),
        ("nan", "not-finite", "the first NaN"),
        ("copy", "unused-collective", "nobody reads this"),
        ("skips", "skipped-batch", "the forward pass"),
        ("barrier", "hang", "rank 0 alone"),
        ("early", "hang", "the reducer waits here"),
        ("fuse O2", "fused-parameter-detached", None),
        ("dropout anew", "recompute-random", None),
        ("split O1 own_flag", "overflow-flag", None),
        ("split clip", "global-norm", None),
        ("cleared", "gradient-merge", None),
        ("async unawaited", "stream-sync", None),
    ],
)
def test_a_fault_is_named_with_its_line(run, tmp_path, traits, rule, comment):
    report = run(traits)
    assert rule in {finding.rule for finding in progdiff.check(tmp_path / "as-written").findings}
    assert comment is None or line_of(comment) in report


def test_weights_that_one_rank_swaps_in_to_evaluate_are_no_drift(run, tmp_path):
    run("swaps")
    record = record_of(tmp_path / "as-written")
    assert (record["verdict"], record["replica_drift"], len(record["measured"]["equal_throughout"])) == ("ok", 0, 6)


def test_weights_that_one_rank_never_swaps_back_are(run, tmp_path):
    run("swaps for_good")
    record = record_of(tmp_path / "as-written")
    assert (record["verdict"], record["measured"]["drift"]["step"]) == ("diverged", 4) and record["replica_drift"] > 0.1


def test_an_optimizer_that_holds_another_models_parameters_is_an_error(run, tmp_path):
    assert "the optimizer holds only other parameters" in run("stale")
    assert record_of(tmp_path / "as-written")["verdict"] == "faulty"


def test_a_partial_gradient_behind_sync_param(run, tmp_path):
    run("split partial")
    assert record_of(tmp_path / "as-written")["replica_drift"] == 0
    assert [finding.evidence for finding in progdiff.check(tmp_path / "as-written").errors] == ["measured", "inferred"]


def test_a_variant_switches_the_rest_off(run, tmp_path):
    run("O1 shard recompute", "as-written", "recompute", "baseline")
    applied = [
        set(record_of(tmp_path / name)["strategies"]["applied"]) for name in ("as-written", "recompute", "baseline")
    ]
    assert applied == [{"amp", "sharding", "recompute"}, {"recompute"}, set()]
    entries = progdiff.diff(tmp_path / "baseline", tmp_path / "recompute").programs[0].entries
    assert {entry.cause for entry in entries if entry.status == "added"} == {"recompute"}


def test_the_matrix_shrinks_a_failure(run):
    assert "── tensor_fusion+amp A parameter no longer aliases" in run("fuse O2 recompute", action="matrix")
