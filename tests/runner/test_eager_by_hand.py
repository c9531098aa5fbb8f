"""Scripts that start their own processes, and spell out their own way of training."""

import pytest

import progdiff
from tests.support.commands import record_of
from tests.support.paths import SCRIPTS
from tests.support.warm import progdiff as command

pytestmark = pytest.mark.paddle


@pytest.fixture
def run(tmp_path, paddle3):
    def train(way, ranks=2):
        flags = ["--python", paddle3, "--device", "cpu", "--steps", 5, "--ranks", ranks, "--out", tmp_path]
        command("run", *flags, "--", SCRIPTS / "eager_by_hand.py", *way.split())
        return tmp_path / "as-written"

    return train


@pytest.mark.parametrize(
    ("way", "ranks", "verified"),
    [
        ("gan", 2, 8),
        ("gan anew", 2, 4),
        ("pipeline", 3, 12),
        ("averaging", 2, 0),
        ("pooling", 2, 4),
        ("fusing", 2, 1),
        ("split", 2, 5),
        ("assigning", 2, 4),
        ("semi_automatic", 2, 0),
    ],
)
def test_a_sound_way_has_no_finding(run, way, ranks, verified):
    folder = run(way, ranks)
    result = progdiff.to_json(progdiff.check(folder))
    assert (result["findings"], result["coverage"]["verified"]) == ([], verified)
    assert record_of(folder)["verdict"] == ("inconclusive" if way in ("averaging", "assigning") else "ok")


@pytest.mark.parametrize("way", ["gan unwrapped", "averaging broadcast", "split partial", "assigning own"])
def test_its_faulty_twin_is_caught(run, way):
    assert {finding.rule for finding in progdiff.check(run(way)).errors} - {"equivalence"} == {
        "gradient-not-synchronised",
        "replica-drift",
    }


def test_a_script_that_spawns_another_number_of_ranks(tmp_path, paddle3):
    done = command("run", "--python", paddle3, "--out", tmp_path, "--", SCRIPTS / "eager_by_hand.py", "pipeline")
    assert (done.returncode, "Pass --ranks 3" in done.stderr) == (2, True)


def test_an_error_in_a_backward_hook_is_shown_as_itself(run):
    assert "ValueError: the hook's own error" in record_of(run("hooking"))["reason"]
