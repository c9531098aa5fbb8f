"""The private view behaves as a disk does."""

import os
import shutil
import subprocess
import sys
import time

import pytest

from progdiff.protocol.secrets import Secrets
from progdiff.runner import kept_files
from tests.support import confined

HABITS = {
    "a new module": """
sys.path.append("folder"); import first
open("folder/second.py", "w").write("VALUE = 2")
import second; print(second.VALUE)
""",
    "a folder's time": """
before = os.stat("folder").st_mtime
os.remove("folder/first.py")
print(os.stat("folder").st_mtime > before, subprocess.getoutput("stat -c %Y folder") != str(int(before)))
""",
    "permissions": """
os.chmod("folder", 0o700); os.fchmod(os.open("log", os.O_RDONLY), 0o600); os.utime(os.open("log", os.O_RDONLY), (5, 5))
print(os.stat("folder").st_mode, os.stat("log").st_mode, os.stat("log").st_mtime)
""",
    "an open reader": """
reader = open("log"); reader.read(2)
open("log", "a").write("more")
print(reader.read(), os.get_inheritable(reader.fileno()))
""",
    "a lock of another process": """
holder = open("log"); fcntl.flock(holder, fcntl.LOCK_EX)
taking = "import fcntl; fcntl.flock(open('log', 'a'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
print(subprocess.run([sys.executable, "-c", taking], capture_output=True).returncode)
""",
    "renames": """
os.rename("folder/first.py", "folder/moved.py"); os.rename("folder", "other"); os.mkdir("folder")
os.rename("other", "folder/inside"); os.rename("log", "folder/inside/first.py"); os.chdir("folder/inside")
print(sorted(os.listdir()), open("first.py").read(), os.getcwd().split("/")[-2:], os.listdir(".."))
os.chdir("../.."); subprocess.run("rm -r folder", shell=True, check=True); print(os.listdir())
""",
}


@pytest.mark.parametrize("habit", HABITS)
def test_a_script_prints_what_it_would_on_a_disk(starts, tmp_path, habit):
    (starts.project / "folder").mkdir()
    (starts.project / "folder/first.py").touch()
    (starts.project / "log").write_text("lines")
    os.utime(starts.project / "folder", (1, 1))
    code = "import fcntl, os, subprocess, sys" + HABITS[habit]
    private = starts.python(code).out
    assert (starts.project / "log").read_text() == "lines" and (starts.project / "folder").stat().st_mtime == 1
    disk = shutil.copytree(starts.project, tmp_path / "disk")
    assert private == subprocess.check_output([sys.executable, "-B", "-c", code], cwd=disk, text=True)


def test_a_later_start_sees_the_same_times_and_order(starts):
    for number in range(30):
        (starts.project / f"sample{number}").touch()
    look = "print([(name, os.stat(name).st_ctime_ns) for name in os.listdir()])"
    first = starts.python(f"import os\nfor name in 'cab': open(name, 'w')\nos.remove('sample3')\n{look}")
    time.sleep(0.02)
    assert starts.python(f"import os\n{look}", files_from=first.task.folder).out == first.out
    names = [name for name, _ in eval(first.out)]
    assert names[:29] == [name for name in os.listdir(starts.project) if name != "sample3"]


def test_a_later_start_leaves_the_earlier_ones_files_alone(starts):
    first = starts.python("open('saved', 'w').write('1')")
    starts.python("import os\nopen('saved', 'a').write('2')\nos.rename('saved', 'x')", files_from=first.task.folder)
    assert starts.python("print(open('saved').read())", files_from=first.task.folder).out == "1\n"


def test_an_old_kernel_is_refused(starts):
    started = starts.run("touch", "new", before=["setarch", "--uname-2.6"])
    assert started.status and "needs Linux 4.8" in started.out and os.listdir(starts.project) == []


def test_it_works_where_process_vm_readv_is_denied(tmp_path):
    code = (
        "import pathlib; from tests.support.guarded import Starts\n"
        f"print(Starts(pathlib.Path('{tmp_path}')).run('sh', '-c', 'echo 1 > new; cat new').out, end='')"
    )
    assert subprocess.check_output([sys.executable, confined.__file__, "310", sys.executable, "-c", code]) == b"1\n"
    assert os.listdir(tmp_path / "project") == []


def test_the_job_folder_gets_what_changed_and_no_secret(starts, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("read.bin", "changed.bin"):
        (starts.project / name).write_bytes(bytes(100))
    started = starts.python("""
import os, pickle
open("read.bin", "r+b").read(), open("changed.bin", "r+b").write(b"1")
open(os.path.expanduser("~/.netrc"), "a").write("password unheard-of"), open(".env", "w").write("X=unheard-of")
open("arguments.bin", "wb").write(pickle.dumps(["t0ken-of-the-hub"]))
open("model.pdparams", "wb").write(pickle.dumps({"state_dict": "password=inside"}))
open("settings.yaml", "w").write("hub: t0ken-of-the-hub\\napi_key: unheard-of\\npad_token: <pad>\\n")
""")
    secrets = Secrets(["--hf_token", "t0ken-of-the-hub", "--weights_key", "state_dict"], {})
    written = kept_files.collect(started.task, started.journal, secrets)
    assert written["paths"] == ["changed.bin", "model.pdparams", "settings.yaml"]
    assert written["withheld"] == [".env", "arguments.bin"]
    kept = starts.scratch / "0" / "files"
    assert b"password=inside" in (kept / "model.pdparams").read_bytes()
    assert (kept / "settings.yaml").read_text() == "hub: $HF_TOKEN\napi_key: ***\npad_token: <pad>\n"
