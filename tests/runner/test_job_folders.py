"""Nothing of the user's is lost to a run."""

import json
import shutil
import subprocess

import pytest

from progdiff import ProgdiffError
from progdiff.runner import job_folder
from tests.support.commands import PROGDIFF, progdiff, record_of
from tests.support.paths import SAMPLES, SCRIPTS


def publish(parent, status, *files):
    record = record_of(SAMPLES / "v1" / "runs" / "gm") | {"status": status}
    with job_folder.claim(parent, ["gm"]) as claim:
        finished = claim.new_folder()
        for name in files:
            (finished / name).write_text(status)
        return claim.publish(finished, "gm", record)


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir() if path.is_file() and path.name != "run.json"}


def test_only_progdiffs_own_files_are_replaced(tmp_path):
    folder = publish(tmp_path, "built", "workerlog.0", "workerlog.1")
    for name in ("notes.txt", "workerlog.2"):
        (folder / name).write_text("mine")
    publish(tmp_path, "trained", "workerlog.0", "workerlog.2")
    assert contents(folder) == {
        "notes.txt": "mine",
        "workerlog.0": "trained",
        "workerlog.2": "trained",
        "workerlog.2.kept": "mine",
    }


def test_an_earlier_releases_files_are_known_by_their_names(tmp_path):
    folder = tmp_path / "gm"
    folder.mkdir()
    shutil.copy(SAMPLES / "v1" / "runs" / "gm" / "run.json", folder)
    for name in ("main_program.txt.5", "main_program.py"):
        (folder / name).write_text("old")
    assert contents(publish(tmp_path, "trained", "workerlog.0")) == {"main_program.py": "old", "workerlog.0": "trained"}


@pytest.mark.paddle
def test_the_script_inside_its_own_job_folder_survives(tmp_path):
    folder = publish(tmp_path, "built", "workerlog.7")
    shutil.copy(SCRIPTS / "train.py", folder)
    assert progdiff("capture", "--out", ".", "--overwrite", "--", "train.py", cwd=folder).returncode == 0
    assert {path.name for path in folder.iterdir()} == {"train.py", "run.json", *record_of(folder)["files"]}


def test_another_tools_folder_is_refused(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"status": "done", "schema": 1}))
    with pytest.raises(ProgdiffError, match=r"no run\.json of progdiff's"):
        job_folder.check_target(tmp_path, overwrite=True)


@pytest.mark.parametrize("status", ["crashed", "hung", "build failed"])
def test_a_failure_goes_beside_good_results_until_a_run_succeeds(tmp_path, status):
    good = publish(tmp_path, "trained", "workerlog.0")
    assert contents(publish(tmp_path, status, "workerlog.0")) == {"workerlog.0": status}
    assert (contents(good), record_of(good)["status"]) == ({"workerlog.0": "trained"}, "trained")
    publish(tmp_path, "trained")
    assert list(tmp_path.iterdir()) == [good]


def test_a_move_that_was_cut_short_is_completed(tmp_path):
    folder, newer = publish(tmp_path, "built", "a", "b"), publish(tmp_path / "other", "trained", "a", "c")
    (newer / "a").replace(folder / "a")
    newer.rename(folder / ".progdiff-incoming")
    with job_folder.claim(tmp_path, ["gm"]):
        assert (contents(folder), record_of(folder)["status"]) == ({"a": "trained", "c": "trained"}, "trained")


@pytest.mark.paddle
def test_one_run_at_a_time_and_a_killed_one_is_cleared_away(tmp_path):
    arguments = ["run", "gm", "--device", "cpu", "--overwrite", "--out", tmp_path]
    first = subprocess.Popen([*PROGDIFF, *arguments, "--steps", "600"], stderr=subprocess.PIPE)
    try:
        assert b"step" in first.stderr.readline()
        second = progdiff(*arguments, "--build-only")
        assert (second.returncode, "another progdiff is writing" in second.stderr) == (2, True)
        with job_folder.claim(tmp_path, ["amp"]):
            assert len(list(tmp_path.glob(".progdiff-*"))) == 2
    finally:
        first.kill()
        first.wait()
    assert len(list(tmp_path.glob(".progdiff-*"))) == 1
    assert progdiff(*arguments, "--build-only").returncode == 0
    assert [path.name for path in tmp_path.iterdir()] == ["gm"]
