"""Verdicts from the recordings of real runs, with no Paddle."""

import gzip
import json
import shutil

import pytest

import progdiff
from progdiff.judge.run import judge_again
from progdiff.recording import files
from tests.support import recorded
from tests.support.commands import record_of


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return recorded.unpack(tmp_path_factory.mktemp("recorded"))


@pytest.fixture
def judged(folders):
    def judge(command):
        job = progdiff.load(folders / command)
        for key in ("verdict", "problems", "warnings", "equivalence", "measured", "values"):
            job.run.pop(key, None)
        judge_again(job)
        return job.run

    return judge


def said(record):
    return " ".join([problem["message"] for problem in record["problems"]] + record["warnings"])


@pytest.mark.parametrize("command", recorded.COMMANDS)
def test_a_stored_run_gets_the_same_verdict(folders, judged, command):
    stored, again = record_of(folders / command), judged(command)
    assert [again[key] for key in ("verdict", "problems", "warnings")] == [
        stored[key] for key in ("verdict", "problems", "warnings")
    ]


@pytest.mark.parametrize(
    ("command", "reference"),
    [
        *((f"by_one_card.py {kind}", "untouched") for kind in ("labels", "schedule", "owners", "stages", "experts")),
        ("by_one_card.py records", "replicas"),
        ("layered.py mp=2 fused", "untouched"),
        ("layered.py dp=2 adam bf16 bend=relu zero_start", "samples"),
        *((f"kept_state.py {habit}", "replicas" if habit == "recompute" else "untouched") for habit in recorded.HABITS),
    ],
)
def test_a_sound_job_equals_the_least_reference_that_is_fair(judged, command, reference):
    record = judged(command)
    assert (record["verdict"], record["warnings"]) == ("ok", [])
    assert (record["equivalence"]["equal"], record["equivalence"]["reference"]) == (True, reference)


@pytest.mark.parametrize(
    ("command", "layer", "phase", "rank"),
    [
        ("by_one_card.py labels wrong", "loss", "forward", None),
        ("by_one_card.py schedule wrong", "learning rate", "update", None),
        ("by_one_card.py owners wrong", "0", "update", None),
        ("by_one_card.py stages wrong", "stage0.0", "backward", 0),
        ("by_one_card.py experts wrong", "experts.0", "backward", None),
        ("layered.py mp=2 fused plant=0.down,forward,factor,0", "0.down", "forward", None),
        ("layered.py dp=2 plant=1.down,forward,slice,1", "1.down", "forward", 1),
        ("layered.py mp=2 plant=2.up,backward,permuted,0", "2.up", "backward", 0),
        ("layered.py pp=2 plant=3.up,rate,factor,1", "3.up", "update", 1),
        ("layered.py dp=2 size=0.05 plant=0,labels,factor,1", "loss", "forward", None),
        ("layered.py dp=2 averages plant=2,buffer,factor,all", "2", "state", None),
        ("kept_state.py average wrong", "head", "state", None),
    ],
)
def test_a_fault_is_named_by_layer_phase_and_rank(judged, command, layer, phase, rank):
    compared = judged(command)["equivalence"]
    first = compared["first_divergence"]
    assert (compared["equal"], first["layer"], first["phase"], first["rank"]) == (False, layer, phase, rank)


def test_a_fault_that_bfloat16_hides_has_its_true_size(judged):
    first = judged("layered.py dp=2 adam bf16 size=0.02 plant=1.up,backward,factor,all")["equivalence"][
        "first_divergence"
    ]
    assert (first["tensor"], first["difference"]) == ("1.up.weight", pytest.approx(0.02, rel=0.01))


@pytest.mark.parametrize(
    ("command", "verdict", "words"),
    [
        ("by_one_card.py labels wrong", "diverged", "is paired with other samples"),
        ("layered.py pp=2 plant=3.up,rate,factor,1", "diverged", "treatment of 3.up.weight is rate × 2"),
        ("layered.py dp=2 own_mean", "ok", "depends on how the batch is cut"),
        ("layered.py dp=2 same_batches", "ok", "(data-split)"),
        ("layered.py mp=2 by_global_rank", "faulty", "(data-split)"),
        ("layered.py mp=2 sequence dropout same_masks", "ok", "the same dropout mask"),
        ("layered.py mp=2 dropout", "faulty", "different dropout masks for one activation"),
        ("layered.py dp=2 leftover", "ok", "(uneven-passes)"),
        ("layered.py dp=2 no_decay", "ok", "(optimizer-state)"),
        ("layered.py pp=2 saves_own_part", "ok", "(checkpoint)"),
        ("layered.py dp=2 dropout resumes", "ok", "does not restore the random state"),
        ("kept_state.py modes wrong", "faulty", "In step 4, only some ranks train with the layer body.1 in evaluation"),
        ("kept_state.py balance wrong", "faulty", "shift differ from step 1; it is written at kept_state.py:"),
        ("kept_state.py recompute wrong", "diverged", "_mean is written again in the backward pass"),
        ("kept_state.py half wrong", "ok", "the average of head.weight is lost in bfloat16's rounding"),
        ("kept_state.py memory wrong", "ok", "adds to a graph of the step before"),
        ("kept_state.py evaluation wrong", "ok", "one card takes 7 samples, and on the ranks 1 of them counts twice"),
        ("kept_state.py branch wrong", "ok", "it left out its backward pass"),
        ("kept_state.py unfreeze wrong", "faulty", "stem.weight differs from step 21. It was frozen when DataParallel"),
        ("kept_state.py resume wrong", "diverged", "does not restore the weights: on rank 0, stem.weight differs"),
    ],
)
def test_the_cause_is_told(judged, command, verdict, words):
    record = judged(command)
    assert (record["verdict"], words in said(record)) == (verdict, True), said(record)


@pytest.mark.parametrize(
    ("lost", "named"),
    [
        ("", []),
        ("weights", ["weights"]),
        ("optimizer", ["optimizer state"]),
        ("schedule", ["schedule"]),
        ("data", ["data position"]),
    ],
)
def test_a_restart_names_what_it_lost(judged, lost, named):
    record = judged(f"layered.py dp=2 resumes={lost}")
    assert (record["resume"]["step"], record["resume"]["not_restored"]) == (3, named)
    assert record["verdict"] == ("diverged" if named else "ok")


def test_starts_that_can_find_nothing_are_not_made(folders):
    for habit, kinds in (
        ("branch", ["main", "one card"]),
        ("branch wrong", ["main", "one card", "one card", "provoked"]),
    ):
        assert {own.experiment.kind for own in files.read(folders / f"kept_state.py {habit}")} == set(kinds)


def test_an_evaluation_is_shown_with_the_values(folders, cli):
    page = cli("show", folders / "kept_state.py evaluation wrong", "--format", "html")[1]
    assert "evaluation at kept_state.py:" in page


def test_a_missing_start_does_not_lose_the_finding(folders, tmp_path, cli):
    folder = shutil.copytree(folders / "by_one_card.py labels wrong", tmp_path / "job")
    (folder / "recording.1.jsonl.gz").unlink()
    status, out, _ = cli("check", folder)
    assert (status, "diverged" in out) == (1, True)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[: len(text) // 2], "not a whole recording"),
        (lambda text: text.replace(b'"version":1', b'"version":9'), "upgrade"),
        (lambda text: text.replace(b'"sums":[', b'"sums":["many",', 1), "not a whole recording"),
    ],
)
def test_a_damaged_recording_is_named(folders, tmp_path, cli, damage, message):
    path = shutil.copytree(folders / "by_one_card.py labels", tmp_path / "job") / "recording.0.jsonl.gz"
    path.write_bytes(gzip.compress(damage(gzip.decompress(path.read_bytes()))))
    status, _, error = cli("check", path.parent)
    assert (status, message in error, path.name in error) == (2, True, True)


@pytest.mark.parametrize("change", [{"summary": [1, 2]}, {"phase": "noon"}, {"sketch": "AA=="}, {"tolerance": 0}])
def test_a_damaged_value_is_named(folders, tmp_path, cli, change):
    folder = shutil.copytree(folders / "by_one_card.py labels", tmp_path / "job")
    record = record_of(folder)
    record["values"][-1] |= change
    (folder / "run.json").write_text(json.dumps(record))
    status, _, error = cli("show", folder)
    assert (status, "run.json" in error, "internal" in error) == (2, True, False)
