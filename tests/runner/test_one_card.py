"""Jobs on real ranks beside the same script on one card, and beside their own restart."""

import json

import pytest

import progdiff
from tests.support.commands import record_of
from tests.support.paths import SCRIPTS
from tests.support.warm import progdiff as command

pytestmark = pytest.mark.paddle


@pytest.fixture
def run(tmp_path, paddle3):
    def train(traits, *flags, out="runs", ranks=2):
        flags = ["--python", paddle3, "--device", "cpu", "--ranks", ranks, "--out", out, *flags]
        done = command("run", *flags, "--", SCRIPTS / "layered.py", *traits.split(), cwd=tmp_path)
        assert done.returncode in (0, 1), done.stderr
        return record_of(tmp_path / out / "as-written")

    return train


def rules_of(record):
    return {message.rpartition("(")[2][:-1] for message in record["warnings"]}


@pytest.mark.parametrize(
    "traits",
    [
        "dp=2 looks_first",
        "dp=2 dropout bf16",
        "mp=2",
        "mp=2 fused",
        "mp=2 sequence",
        "pp=2",
        "sharding=2",
        "dp=2 level=p_g_os",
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
    ("traits", "place"),
    [
        ("dp=2 plant=1.down,forward,slice,1", ("1.down", "forward", 1)),
        ("mp=2 plant=2.up,backward,factor,0", ("2.up", "backward", None)),
        ("pp=2 plant=3.up,update,dropped,1", ("3.up", "update", 1)),
    ],
)
def test_a_fault_is_named_by_layer_phase_and_rank(run, traits, place):
    record = run(traits)
    first = record["equivalence"]["first_divergence"]
    assert (record["equivalence"]["equal"], first["layer"], first["phase"], first["rank"]) == (False, *place)
    assert first["step"] == 1 and first["line"].startswith("layered.py:")
    assert first["difference"] > 100 * first["tolerance"]


def test_a_fault_that_a_guessed_layout_could_explain_is_not_the_user_s(run):
    compared = run("mp=2 fused plant=0.down,forward,factor,0")["equivalence"]
    assert compared["equal"] is None and "put together wrongly" in compared["summary"]


def test_one_card_gets_the_arguments_that_it_needs(run):
    assert "--one-card" in run("dp=2", "--one-card", "steps=0")["equivalence"]["summary"]


@pytest.mark.parametrize(
    ("traits", "rule"),
    [
        ("dp=2 own_mean", "equivalence"),
        ("dp=2 same_batches", "data-split"),
        ("mp=2 sequence dropout same_masks", "dropout-masks"),
        ("dp=2 leftover", "uneven-passes"),
        ("dp=2 no_decay", "optimizer-state"),
        ("pp=2 saves_own_part", "checkpoint"),
    ],
)
def test_a_doubtful_habit_is_a_warning(run, traits, rule):
    record = run(traits)
    assert (record["verdict"], rules_of(record)) == ("ok", {rule})


def test_peers_with_different_labels_are_an_error(run):
    assert "data-split" in [problem["key"] for problem in run("mp=2 by_global_rank")["problems"]]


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
def test_a_restart_names_what_it_lost(run, lost, named):
    record = run(f"dp=2 resumes={lost}")
    assert (record["resume"]["step"], record["resume"]["not_restored"]) == (3, named)
    assert record["verdict"] == ("diverged" if named else "ok")


def test_lost_random_state_alone_is_a_warning(run):
    record = run("dp=2 dropout resumes")
    assert (record["verdict"], rules_of(record)) == ("ok", {"restart"})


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
    assert not list(a.rglob("*.np[yz]")) and not progdiff.check(a).findings


@pytest.mark.parametrize(
    ("trait", "lost", "warnings"), [("same_batches", [], {"data-split"}), ("weights_only", ["optimizer state"], set())]
)
def test_a_static_script_s_restart_and_data_are_judged_too(tmp_path, trait, lost, warnings):
    command("run", "--device", "cpu", "--no-profile", "--", SCRIPTS / "static_resumes.py", trait, cwd=tmp_path)
    record = record_of(tmp_path / "runs" / "as-written")
    assert (record["resume"]["step"], record["resume"]["not_restored"], rules_of(record)) == (3, lost, warnings)
