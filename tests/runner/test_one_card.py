"""Jobs on real ranks beside one card and their own restart. tests/judge has more, from stored recordings."""

import gzip
import json
import struct

import numpy as np
import pytest

import progdiff
from tests.support.commands import record_of
from tests.support.paths import SCRIPTS
from tests.support.warm import progdiff as command

pytestmark = pytest.mark.paddle


@pytest.fixture
def run(tmp_path, paddle3):
    def train(words, *flags, out="runs", ranks=2):
        script, *traits = words.split() if ".py" in words else ("layered.py", *words.split())
        flags = ["--python", paddle3, "--device", "cpu", "--ranks", ranks, "--out", out, *flags]
        done = command("run", *flags, "--", SCRIPTS / script, *traits, cwd=tmp_path)
        assert done.returncode in (0, 1), done.stderr
        return record_of(tmp_path / out / "as-written")

    return train


@pytest.mark.parametrize(
    "traits",
    [
        "dp=2 looks_first",
        "dp=2 dropout bf16",
        "mp=2 fused",
        "mp=2 sequence",
        "pp=2 averages",
        "sharding=2 adam clips",
        "dp=2 level=p_g_os adam",
        *(f"by_one_card.py {kind}" for kind in ("owners", "stages", "experts", "records")),
    ],
)
def test_a_sound_form_equals_one_card(run, traits):
    record = run(traits)
    assert (record["verdict"], record["warnings"]) == ("ok", [])
    assert record["equivalence"]["equal"] is True, record["equivalence"]["summary"]


def test_a_hybrid_s_data_is_told_by_group(run):
    record = run("dp=2 mp=2", ranks=4)
    assert (record["equivalence"]["equal"], record["measured"]["data"]) == (True, {"batches": [[0, 1], [2, 3]]})


@pytest.mark.parametrize(
    ("words", "rule"),
    [
        ("by_one_card.py labels wrong", "equivalence"),
        ("by_one_card.py schedule wrong", "equivalence"),
        ("kept_state.py balance wrong", "kept-state"),
        ("kept_state.py evaluation wrong", "evaluation"),
        ("kept_state.py branch wrong", "own-branch"),
        ("kept_state.py memory wrong", "memory-growth"),
        ("kept_state.py unfreeze wrong", "replica-drift"),
    ],
)
def test_each_kind_of_start_finds_its_fault(run, tmp_path, words, rule):
    run(words)
    assert rule in {finding.rule for finding in progdiff.check(tmp_path / "runs" / "as-written").findings}


def test_one_card_gets_the_arguments_that_it_needs(run):
    assert "--one-card" in run("dp=2", "--one-card", "steps=0")["equivalence"]["summary"]


def test_the_report_says_how_much_was_seen_and_keeps_no_data(run, tmp_path):
    assert run("kept_state.py plain", "--steps", 4)["planned_steps"] == 30
    sample = float(np.random.RandomState(0).randn(1).astype("float32")[0])
    for path in (tmp_path / "runs").rglob("*.*"):
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        assert struct.pack("f", sample) not in content and str(sample)[:8].encode() not in content


@pytest.mark.parametrize(
    ("wrong", "words"), [("", "the same loss"), ("wrong", "stem.weight has its values in another")]
)
def test_a_restart_on_other_ranks_is_compared(run, wrong, words):
    resume = run(f"kept_state.py resume {wrong}", "--resume-ranks", 3, "--steps", 8)["resume"]
    assert (resume["equal"], words in resume["summary"]) == (not wrong, True), resume


@pytest.mark.parametrize(
    ("habits", "lost"),
    [
        ("workers", "random state"),
        ("forgets_epoch", "data position"),
        ("skips_an_epoch workers", "data position"),
        ("draws_order", "random state"),
        ("stream workers", "random state"),
    ],
)
def test_a_restart_tells_other_augmentation_from_other_samples(run, habits, lost):
    record = run(f"augmented.py {habits}")
    assert (record["resume"]["not_restored"], record["verdict"] == "ok") == ([lost], lost == "random state")


@pytest.mark.parametrize(
    ("habits", "words"),
    [
        ("copy", ""),
        ("detached dropout", ""),
        ("copy forgets", "does not restore the moving average"),
        ("detached dropout forgets", "does not restore the moving average"),
        ("copy own_decay", "the average of 0.weight on rank 1 (averaging.py:"),
    ],
)
def test_an_average_is_followed_in_a_copy_of_the_model_and_over_a_restart(run, habits, words):
    record = run(f"averaging.py {habits}")
    said = "; ".join(problem["message"] for problem in record["problems"])
    assert words in said and bool(words) == bool(said) and "could not finish" not in said, said


@pytest.mark.parametrize("wrong", ["", "wrong"])
def test_the_evaluation_of_a_split_model_is_compared(run, wrong):
    record = run(f"split_evaluation.py {wrong}")
    assert (record["evaluation"]["equal"], len(record["warnings"])) == (not wrong, bool(wrong))


@pytest.mark.parametrize(
    ("habit", "seen"),
    [
        ("norm", []),
        ("norm by_hand", ["it left out its update and that update's collectives"]),
        ("converged", ["the job hung"]),
    ],
)
def test_a_branch_is_provoked_unless_its_value_is_reduced(run, habit, seen):
    record = run(f"kept_state.py {habit}", "--steps", 4)
    assert record["verdict"] == "ok"
    assert [own["seen"].partition(",")[0] for own in record.get("provoked", ())] == seen


def test_the_diff_of_two_runs_says_where_they_part(run, tmp_path, cli):
    for out, traits in (("a", "dp=2"), ("b", "dp=2 plant=2.up,backward,factor,1"), ("c", "dp=2 seed=1")):
        run(traits, out=out)
    a, b, c = (tmp_path / out / "as-written" for out in "abc")
    values = json.loads(cli(a, b, "--format", "json")[1])["values"]
    first = values["first_difference"]
    assert (first["layer"], first["phase"], values["same_weights"], values["same_batches"]) == (
        "2.up", "backward", True, True,
    )  # fmt: skip
    assert "weights already differ" in " ".join(cli(a, c)[1].split())
    assert "<h2>Values</h2>" in cli(a, b, "--format", "html")[1]


@pytest.mark.parametrize("traits", ["dp=2 dropout", "dp=2 bf16"])
def test_a_run_does_not_differ_from_itself_for_want_of_a_comparison(run, tmp_path, cli, traits):
    run(traits, out="a")
    run(traits, "--no-equivalence", out="b")
    pair = tmp_path / "a/as-written", tmp_path / "b/as-written"
    status, said, _ = cli(*pair)
    assert status == 0 and "only one side was compared" in said
    status, said, _ = cli(*pair, "--exact")
    assert status == 0 and "equal bit for bit" in said


def test_the_rounding_of_half_precision_does_not_part_two_runs(run, tmp_path, cli):
    for out, traits in (("a", "dp=2"), ("b", "dp=2 bf16")):
        run(traits, out=out)
    said = " ".join(cli(tmp_path / "a/as-written", tmp_path / "b/as-written")[1].split())
    assert "equal within rounding" in said and "half precision was off for this" in said


@pytest.mark.parametrize(
    ("trait", "lost", "warnings"), [("same_batches", [], 1), ("weights_only", ["optimizer state"], 0)]
)
def test_a_static_script_s_restart_and_data_are_judged_too(tmp_path, trait, lost, warnings):
    command("run", "--device", "cpu", "--no-profile", "--", SCRIPTS / "static_resumes.py", trait, cwd=tmp_path)
    record = record_of(tmp_path / "runs" / "as-written")
    assert (record["resume"]["step"], record["resume"]["not_restored"], len(record["warnings"])) == (3, lost, warnings)
