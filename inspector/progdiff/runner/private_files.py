"""Starts the guard that keeps a script's writes from the user's files, and collects what the script wrote."""

import json
import mmap
import os
import pickle
import platform
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from progdiff.errors import OwnFailure, ProgdiffError
from progdiff.ir.run import WrittenFiles
from progdiff.protocol.lifetime import end_with_parent
from progdiff.protocol.task import Task, work_folder
from progdiff.runner.environment import BOOT
from progdiff.runner.processes import last_words

#: In a job folder: what the script wrote under its working folder, and inside that, what it wrote anywhere else.
FILES, ELSEWHERE = "files", "_root_"
_JOURNAL, _LOG = "guard.jsonl", "guard.log"
#: Where Paddle and its suites keep downloads and compiled extensions.
_CACHES = (
    *("~/.cache/paddle", "~/.cache/paddle_extensions", "~/.cache/huggingface", "~/.cache/modelscope", "~/.nv"),
    *(f"~/.paddle{suite}" for suite in ("nlp", "formers", "clas", "ocr", "seg", "x", "speech")),
)
_CACHE_VARIABLES = ("PPNLP_HOME", "HF_HOME", "PADDLE_EXTENSION_DIR")
_MOST_LISTED = 100
_NO_CHECKPOINT = (".pyc", ".log", ".txt", ".csv", ".lock", ".so", ".py", ".yaml", ".yml", ".json", ".npy")
_CAN_GUARD = (sys.platform, platform.machine()) == ("linux", "x86_64")


class Guard:
    """For one task. Ending it ends every process that the task's ranks started, however those detached themselves."""

    def __init__(self, task: Task, hidden: list[str]) -> None:
        self._work, self._process = work_folder(task.folder), None
        self._last_copying = 0.0
        if task.has_private_files and not _CAN_GUARD:
            raise ProgdiffError(
                "a script's writes can be kept from your files only on Linux on x86-64. With --in-place it writes them "
                "for real, so use that in a copy of the project"
            )
        if _CAN_GUARD and (task.runs_users_code or not task.is_alone):
            self._process = self._start(task, hidden)

    def _start(self, task: Task, hidden: list[str]) -> "subprocess.Popen[bytes]":
        from progdiff.sandbox.guard import SIGNALS

        def prepare() -> None:
            signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
            end_with_parent(signal.SIGTERM)

        (self._work / _JOURNAL).touch()
        self._last_copying = (self._work / _JOURNAL).stat().st_mtime
        settings = {
            "journal": str(self._work / _JOURNAL),
            "store": str(self._work / FILES) if task.has_private_files else "",
            "scratch": os.path.dirname(task.folder),
            "hidden": hidden,
            "store_port": task.store_port,
            "first_held": task.extra.get("first_held"),
            "start": task.files_from and _view_of(task.files_from),
        }
        with (self._work / _LOG).open("wb") as log:
            command = [sys.executable, "-I", "-S", BOOT, "guard", json.dumps(settings)]
            return subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True, preexec_fn=prepare
            )

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def check(self) -> None:
        if self._process and self._process.poll() is not None:
            raise OwnFailure(f"its guard of the user's files was killed or died: {last_words(self._work / _LOG)}")

    def is_copying(self) -> bool:
        """Whether it has been at work on a file that the script is changing, since this was last asked."""
        if self._process is None:
            return False
        before, self._last_copying = self._last_copying, (self._work / _JOURNAL).stat().st_mtime
        return self._last_copying != before

    def close(self) -> None:
        if self._process:
            self._process.terminate()
            try:
                self._process.wait(5)
            except subprocess.TimeoutExpired:  # it is copying a large file
                self._process.kill()
                self._process.wait()


def _journal(folder: str, key: str) -> list[Any]:
    path = work_folder(folder) / _JOURNAL
    entries = map(json.loads, path.read_text().split("\n")[:-1]) if path.exists() else ()
    return [item for entry in entries for item in entry.get(key, ())]


def _view_of(folder: str) -> dict[str, Any]:
    return {"store": str(work_folder(folder) / FILES), "origins": dict(_journal(folder, "origins"))}


def denials(folder: str) -> list[str]:
    return list(dict.fromkeys(_journal(folder, "denied")))


def held_back(folder: str) -> list[dict[str, Any]]:
    """A shell script's calls of Python."""
    return _journal(folder, "held")


def files_in(folder: Path) -> Iterator[Path]:
    """Files and links. No link is followed."""
    for parent, folders, names in os.walk(folder):
        for path in (Path(parent, name) for name in sorted(folders + names)):
            if path.is_symlink() or path.is_file():
                yield path


def make_removable(folder: Path) -> None:
    """A script may have made its folders read-only."""
    for parent, folders, _ in os.walk(folder):
        for path in (Path(parent, name) for name in folders):
            if not path.is_symlink() and not os.access(path, os.R_OK | os.W_OK | os.X_OK):
                path.chmod(0o700)


def _stored(task: Task) -> Iterator[tuple[Path, Path]]:
    """Each file that the script left, with the path that it gave it."""
    store = work_folder(task.folder) / FILES
    make_removable(store)
    for path in list(files_in(store)):
        yield path, "/" / path.relative_to(store)


def _may_be_a_checkpoint(stored: Path) -> bool:
    if stored.suffix:
        return stored.suffix not in _NO_CHECKPOINT
    if stored.is_symlink() or not stored.is_file() or not os.access(stored, os.R_OK):
        return False
    with stored.open("rb") as file:
        return file.read(1) == pickle.PROTO  # `paddle.save` writes a pickle, and a marker such as `latest` is text


def paths_written(task: Task) -> list[str]:
    """Those that could be a checkpoint's, as the script names them."""
    return [str(path) for stored, path in _stored(task) if _may_be_a_checkpoint(stored)]


def share_downloads(task: Task) -> None:
    """New files in a cache folder are kept there, so that no later start fetches them again. None is replaced."""
    given = filter(None, map(os.environ.get, _CACHE_VARIABLES))
    caches = [Path(cache).expanduser().resolve() for cache in (*_CACHES, *given)]
    project = Path.cwd()
    caches = [cache for cache in caches if not project.is_relative_to(cache) and cache != Path.home()]
    for stored, path in _stored(task):
        if any(map(path.is_relative_to, caches)) and not os.path.lexists(path):
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                partial = shutil.move(stored, path.with_name(f".{path.name}.{os.getpid()}.partial"))
                os.rename(partial, path)
            except OSError:
                return  # the next start fetches it again


def collect(task: Task) -> WrittenFiles:
    """Move what the script wrote into the task's folder."""
    project, kept, size = Path(task.directory or work_folder(task.folder)), list[str](), 0

    def shown(path: Path) -> str:
        return str(path.relative_to(project) if path.is_relative_to(project) else path)

    for stored, path in _stored(task):
        if "__pycache__" not in path.parts:
            target = Path(task.folder, FILES, shown(path) if path.is_relative_to(project) else ELSEWHERE + str(path))
            target.parent.mkdir(parents=True, exist_ok=True)
            size += stored.lstat().st_size
            stored.rename(target)
            kept.append(shown(path))
    kept.sort(key=lambda name: name.startswith("/"))
    removed = [shown(Path(path)) for path in _journal(task.folder, "removed")]
    return {
        "count": len(kept),
        "bytes": size,
        "paths": kept[:_MOST_LISTED],
        "removed": removed[:_MOST_LISTED],
        "denied": denials(task.folder)[:_MOST_LISTED],
    }


def mask(folder: Path, secrets: list[bytes]) -> None:
    """In the logs, and in what the script wrote. Lengths stay as they are, so that binary files can still be read."""
    for path in (*folder.glob("workerlog.*"), *files_in(folder / FILES)) if secrets else ():
        if path.is_symlink() or not (status := path.stat()).st_size:
            continue
        path.chmod(status.st_mode | 0o600)
        with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as content:
            for secret in secrets:
                start = 0
                while (at := content.find(secret, start)) >= 0:
                    start = at + len(secret)
                    content[at:start] = b"*" * len(secret)
