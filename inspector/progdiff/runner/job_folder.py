"""Writing job folders without losing anything: only progdiff's own files are replaced, and by one run at a time.

A run works in a hidden folder beside its results, and holds a lock on the claim in it for as long as it lives.
"""

import fcntl
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from progdiff.errors import ProgdiffError
from progdiff.ir.run import FAILURES, RunRecord, json_safe
from progdiff.protocol.task import write_whole
from progdiff.readers.folder import FAILED_SUFFIX
from progdiff.readers.records import read_run
from progdiff.runner.kept_files import FILES
from progdiff.runner.scratch import Scratch, clear_away, files_in

_SCRATCH = re.compile(r"\.progdiff-\w{8}")
#: Finished results, on their way into a folder that exists. Whoever finds them there completes the move.
_INCOMING = ".progdiff-incoming"
_SIGNATURE = {"schema", "paddle", "mode", "world_size", "status", "strategies", "ranks"}


def record_in(folder: Path) -> RunRecord | None:
    """The folder's run.json, if progdiff wrote it."""
    try:
        record = read_run(folder / "run.json")
    except ProgdiffError:
        return None
    return record if record.keys() >= _SIGNATURE else None


def _names_in(folder: Path) -> set[str]:
    """Its files, and those that the script wrote."""
    inside = () if (folder / FILES).is_symlink() else files_in(folder / FILES)
    return {str(path.relative_to(folder)) for path in (*filter(Path.is_file, folder.iterdir()), *inside)}


def _own_files(folder: Path) -> set[str]:
    record = record_in(folder)
    return set() if record is None else {"run.json"} | _names_in(folder).intersection(record["files"])


def _remove(folder: Path, names: set[str]) -> None:
    """With the folders that this leaves empty."""
    for name in names:
        (folder / name).unlink()
        for parent in Path(name).parents[:-1]:
            if not any((folder / parent).iterdir()):
                (folder / parent).rmdir()


def check_target(target: Path, overwrite: bool) -> None:
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return
    if not overwrite:
        raise ProgdiffError(f"{target} already exists; choose another --out, or pass --overwrite")
    if record_in(target) is None:
        raise ProgdiffError(f"{target} exists and has no run.json of progdiff's, so progdiff will not write into it")


def _take_in(target: Path) -> None:
    """Each step can be repeated, and run.json moves last."""
    incoming = target / _INCOMING
    if (record := record_in(incoming)) is not None:
        _remove(target, _own_files(target) - {"run.json", *record["files"]})
        for name in sorted(_names_in(incoming), key=lambda name: name == "run.json"):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            (incoming / name).replace(target / name)
    shutil.rmtree(incoming)


def _step_aside(path: Path) -> None:
    """Rename a file of the user's whose name a new dump needs."""
    kept = path
    while os.path.lexists(kept):
        kept = kept.with_name(kept.name + ".kept")
    path.rename(kept)


def _would_lose_results(record: RunRecord, earlier: RunRecord | None) -> bool:
    if earlier is None or earlier["status"] in FAILURES or record["status"] not in FAILURES:
        return False
    # A run that failed in training has all that a mere build has.
    return earlier["status"] == "trained" or record["status"] in ("build failed", "interrupted")


def _a_key_to_a_line(record: dict[str, Any]) -> str:
    """Indented, but for the two long lists."""
    texts = (
        f"{json.dumps(key)}: {json.dumps(own, indent=None if key in ('values', 'ranks') else 1)}"
        for key, own in record.items()
    )
    return "{\n" + ",\n".join(texts) + "\n}\n"


class Claim:
    """The right to write some job folders of one parent folder."""

    def __init__(self, parent: Path, scratch: Path, file: IO[str]) -> None:
        self.parent, self.scratch, self._file = parent, scratch, file
        self._folders = 0
        #: The folders that are claimed. Scripts are not to find one variant's files while another runs.
        self.job_folders: list[str] = []

    def add(self, names: list[str]) -> None:
        with _in_turn(self.parent):
            for other in self.parent.iterdir():
                if _SCRATCH.fullmatch(other.name) and other.name != self.scratch.name and other.is_dir():
                    for name in set(names) & _live_claims(other):
                        raise ProgdiffError(f"another progdiff is writing {self.parent / name}; choose another --out")
            self._file.writelines(json.dumps(name) + "\n" for name in names)
            self._file.flush()
        for target in (self.parent / (name + suffix) for name in names for suffix in ("", FAILED_SUFFIX)):
            self.job_folders.append(os.path.realpath(target))
            if (target / _INCOMING).is_dir():
                _take_in(target)

    def new_folder(self) -> Path:
        self._folders += 1
        folder = self.scratch / str(self._folders)
        folder.mkdir()
        return folder

    def publish(self, finished: Path, name: str, record: RunRecord) -> Path:
        """Move a finished job folder to its place, and return that. A failure goes beside good results."""
        shutil.rmtree(finished / "work", ignore_errors=True)
        for partial in finished.glob(".*.partial"):
            partial.unlink()
        record["files"] = sorted(_names_in(finished))
        write_whole(finished / "run.json", _a_key_to_a_line(json_safe(record)))
        target, beside = self.parent / name, self.parent / (name + FAILED_SUFFIX)
        if _would_lose_results(record, record_in(target)):
            target = beside
        elif outdated := _own_files(beside):
            _remove(beside, outdated)
            if not any(beside.iterdir()):
                beside.rmdir()
        if not target.exists():
            finished.rename(target)
            return target
        own = _own_files(target)
        for file_name in {"run.json", *record["files"]} - own:
            folders = (target / parent for parent in reversed(Path(file_name).parents[:-1]))
            in_the_way = next((path for path in folders if path.is_symlink() or path.is_file()), target / file_name)
            is_folder = in_the_way.is_dir() and not in_the_way.is_symlink()
            held = {str(path.relative_to(target)) for path in (files_in(in_the_way) if is_folder else [in_the_way])}
            if os.path.lexists(in_the_way) and not (held and held <= own):
                _step_aside(in_the_way)
        shutil.move(finished, target / _INCOMING)
        _take_in(target)
        return target


@contextmanager
def _in_turn(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _live_claims(scratch: Path) -> set[str]:
    """The names that another run holds. If that run is dead, what it left is removed."""
    try:
        with (scratch / "claim").open("a+") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                file.seek(0)
                return set(map(json.loads, file))
    except OSError:
        return set()  # it has just ended, or is another user's
    clear_away(scratch)
    return set()


@contextmanager
def claim(parent: Path, names: list[str]) -> Iterator[Claim]:
    try:
        parent.mkdir(parents=True, exist_ok=True)
        with _in_turn(parent):
            scratch = Scratch(parent)
            file = (scratch.folder / "claim").open("w")
            fcntl.flock(file, fcntl.LOCK_EX)
    except OSError as error:
        raise ProgdiffError(f"{parent}: cannot be written: {(error.strerror or '').lower()}") from None
    try:
        claimed = Claim(parent, scratch.folder, file)
        claimed.add(names)
        yield claimed
    finally:
        file.close()
        scratch.close()
