"""A run never changes the user's files."""

import hashlib
import os
import sqlite3
import subprocess
import sys
import time

import psutil
import pytest

from tests.support import confined, warm
from tests.support.commands import PROGDIFF, record_of
from tests.support.paths import SCRIPTS

PTRACE = 101


def confine(*more):
    return [sys.executable, confined.__file__, ",".join(map(str, more))]


def fingerprint(*folders):
    """Of every name, content, mode and time, but for progdiff's own results."""
    found = {}
    for path in (path for folder in folders for path in folder.rglob("*") if "runs" not in path.parts):
        status = path.lstat()
        content = (
            os.readlink(path) if path.is_symlink() else path.is_file() and hashlib.sha256(path.read_bytes()).digest()
        )
        found[path] = content, status.st_mode, status.st_mtime_ns, status.st_nlink
    return found


@pytest.fixture
def project(tmp_path):
    """The working folder and one beside it."""
    own, elsewhere = tmp_path / "project", tmp_path / "elsewhere"
    names = ["output/step_1/weights", "output/step_2/weights", "output/step_3/weights", "hard.txt", "cut.txt"]
    files = {own / name: "1" for name in (*names, "mode.txt", "mapped.bin", "atomic.txt")}
    files |= {own / "output/model.pdparams": "trained", own / "train.log": "log\n"}
    files |= {elsewhere / name: "mine" for name in ("absolute.txt", "behind_link.txt", "linked.txt")}
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    (own / "link").symlink_to(elsewhere)
    (own / "file_link").symlink_to("../elsewhere/linked.txt")
    with sqlite3.connect(own / "runs.db") as database:
        database.execute("create table first (a)")
    return own, elsewhere


def command(project, *words, traits=()):
    return [*PROGDIFF, *map(str, words), "--", str(SCRIPTS / "file_habits.py"), str(project[1]), *traits]


@pytest.mark.paddle
@pytest.mark.parametrize("is_confined", [False, True])
@pytest.mark.parametrize(
    ("words", "traits"),
    [
        ("run --device cpu", ()),
        ("run gm gm+recompute --device cpu", ("static",)),
        ("capture --out runs/job", ()),
        ("matrix gm --device cpu --out runs", ("static",)),
    ],
)
def test_nothing_differs_afterwards(project, words, traits, is_confined):
    before = fingerprint(*project)
    start = [*confine() * is_confined, *command(project, *words.split(), traits=traits)]
    done = subprocess.run(start, cwd=project[0], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stdout + done.stderr
    assert fingerprint(*project) == before
    assert "Your own files are unchanged" in " ".join(done.stdout.split())
    for folder in (project[0] / "runs").iterdir():
        assert (folder / "files/output/step_3/by_shell").read_text() == "shell\n"
        assert (folder / f"files/_root_{project[1]}/absolute.txt").read_text() == "changed"
        assert (folder / "files/output/model.pdparams").stat().st_size > (50 if traits else 0)
        assert "output/step_2" in record_of(folder)["written"]["removed"]


def test_the_confinement_of_these_tests_forbids_namespaces():
    probe = "import ctypes; print(ctypes.CDLL(None).unshare(0x10000000), open('/proc/self/status').read())"
    said = subprocess.check_output([*confine(), sys.executable, "-c", probe], text=True)
    assert said.startswith("-1") and "CapEff:\t0000000000000000" in said


@pytest.mark.paddle
@pytest.mark.parametrize("is_confined", [False, True])
def test_a_killed_progdiff_leaves_the_files_and_no_process(project, is_confined):
    before = fingerprint(*project)
    start = [*confine() * is_confined, *command(project, "run", "--device", "cpu", traits=["lingers"])]
    process = psutil.Popen(start, cwd=project[0], stderr=subprocess.DEVNULL)
    try:
        deadline = time.monotonic() + 100
        while sum(child.name() == "sleep" for child in process.children(recursive=True)) < 2:
            assert time.monotonic() < deadline and process.poll() is None
            time.sleep(0.3)
        children = process.children(recursive=True)
    finally:
        process.kill()
        process.wait()
    _, alive = psutil.wait_procs(children, 5)
    assert [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []
    assert fingerprint(*project) == before


@pytest.mark.paddle
def test_in_place_writes_for_real_and_is_the_way_out_where_ptrace_is_forbidden(project):
    before = fingerprint(*project)
    words = ["run", "--device", "cpu", "--no-equivalence", "--out", project[1].with_name("results")]
    done = subprocess.run([*confine(PTRACE), *command(project, *words)], cwd=project[0], capture_output=True, text=True)
    assert (done.returncode, "--in-place" in done.stderr, fingerprint(*project)) == (2, True, before)
    subprocess.run([*confine(PTRACE), *command(project, *words, "--in-place")], cwd=project[0], check=True)
    assert (project[0] / "output/model.pdparams").read_text() == "random"


def run_text(tmp_path, text, *flags):
    (tmp_path / "script.py").write_text(text)
    return warm.progdiff("run", "--device", "cpu", "--ranks", 1, *flags, "--", "script.py", cwd=tmp_path)


@pytest.mark.paddle
def test_a_change_that_cannot_be_redirected_is_denied(tmp_path):
    (tmp_path / "mine").touch(0o644)
    done = run_text(tmp_path, "import fcntl\nfcntl.ioctl(open('mine'), 0x40086602, bytes(8))  # as chattr does")
    assert "ioctl" in done.stdout and "--in-place" in done.stdout


@pytest.mark.paddle
def test_a_large_folder_is_listed_whole_while_it_is_emptied(tmp_path):
    (tmp_path / "data").mkdir()
    for number in range(3000):
        (tmp_path / "data" / f"sample-{number:040}").touch()
    script = """import os
open("data/index", "w").close()
count = 0
for entry in os.scandir("data"):
    os.unlink(entry.path)
    count += 1
os.rmdir("data")
open("count", "w").write(str(count))
"""
    run_text(tmp_path, script)
    assert (tmp_path / "runs/as-written/files/count").read_text() == "3001"
    assert len(os.listdir(tmp_path / "data")) == 3000


@pytest.mark.paddle
def test_overwriting_replaces_what_the_script_wrote_and_keeps_the_users_additions(tmp_path):
    files = tmp_path / "runs/as-written/files"
    run_text(tmp_path, "import os\nos.makedirs('a/b')\nopen('a/b/old', 'w')")
    (files / "notes").write_text("mine")
    run_text(tmp_path, "open('a', 'w')\nopen('notes', 'w')", "--overwrite")
    assert sorted(path.name for path in files.rglob("*")) == ["a", "notes", "notes.kept"]
