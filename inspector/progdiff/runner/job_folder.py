"""Writing job folders without losing anything: only progdiff's own files are replaced, and by one run at a time.

A run works in a hidden folder beside its results, and holds a lock on the claim in it for as long as it lives.
"""

import fcntl
import json
import math
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from progdiff.errors import ProgdiffError
from progdiff.ir.run import FAILURES, RunRecord
from progdiff.readers.folder import FAILED_SUFFIX
from progdiff.readers.records import read_run
from progdiff.runner.protocol import write_whole

_SCRATCH = re.compile(r"\.progdiff-\w{8}")
#: Finished results, on their way into a folder that exists. Whoever finds them there completes the move.
_INCOMING = ".progdiff-incoming"
#: What a release wrote that did not yet list its files in run.json.
_UNLISTED = re.compile(r"(\w*(main|startup)_program|job_\w+)\.(txt|pb|trace)\.\d+|workerlog\.\d+")
_SIGNATURE = {"schema", "paddle", "mode", "world_size", "status", "strategies", "ranks"}


def record_in(folder: Path) -> RunRecord | None:
    """The folder's run.json, if progdiff wrote it."""
    try:
        record = read_run(folder / "run.json")
    except ProgdiffError:
        return None
    return record if record.keys() >= _SIGNATURE else None


def _own_files(folder: Path) -> set[str]:
    record = record_in(folder)
    if record is None:
        return set()
    present = {path.name for path in folder.iterdir() if not path.is_dir()}
    listed = record.get("files", [name for name in present if _UNLISTED.fullmatch(name)])
    return {"run.json"} | present.intersection(listed)


def check_target(target: Path, overwrite: bool) -> None:
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return
    if not overwrite:
        raise ProgdiffError(f"{target} already exists; choose another --out, or pass --overwrite")
    if record_in(target) is None:
        raise ProgdiffError(f"{target} exists and has no run.json of progdiff's, so progdiff will not write into it")


def json_safe(value: Any) -> Any:
    """JSON has no NaN or infinity: they become null."""
    if isinstance(value, dict):
        return {key: json_safe(item) for key, item in value.items()}
    if isinstance(value, list):
        return [json_safe(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _take_in(target: Path) -> None:
    """Each step can be repeated, and run.json moves last."""
    incoming = target / _INCOMING
    if (record := record_in(incoming)) is not None:
        for name in _own_files(target) - {"run.json", *record["files"]}:
            (target / name).unlink()
        for path in sorted(incoming.iterdir(), key=lambda path: path.name == "run.json"):
            path.replace(target / path.name)
    incoming.rmdir()


def _step_aside(path: Path) -> None:
    """Rename a file of the user's whose name a new dump needs."""
    kept = path
    while kept.exists():
        kept = kept.with_name(kept.name + ".kept")
    path.rename(kept)


def _would_lose_results(record: RunRecord, earlier: RunRecord | None) -> bool:
    if earlier is None or earlier["status"] in FAILURES or record["status"] not in FAILURES:
        return False
    # A run that failed in training has all that a mere build has.
    return earlier["status"] == "trained" or record["status"] in ("build failed", "interrupted")


class Claim:
    """The right to write some job folders of one parent folder."""

    def __init__(self, parent: Path, scratch: Path, file: IO[str]) -> None:
        self.parent, self.scratch, self._file = parent, scratch, file
        self._folders = 0

    def add(self, names: list[str]) -> None:
        with _in_turn(self.parent):
            for other in self.parent.iterdir():
                if _SCRATCH.fullmatch(other.name) and other.name != self.scratch.name and other.is_dir():
                    for name in set(names) & _live_claims(other):
                        raise ProgdiffError(f"another progdiff is writing {self.parent / name}; choose another --out")
            self._file.writelines(json.dumps(name) + "\n" for name in names)
            self._file.flush()
        for target in (self.parent / (name + suffix) for name in names for suffix in ("", FAILED_SUFFIX)):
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
        record["files"] = sorted(path.name for path in finished.iterdir())
        write_whole(finished / "run.json", json.dumps(json_safe(record), indent=1) + "\n")
        target, beside = self.parent / name, self.parent / (name + FAILED_SUFFIX)
        if _would_lose_results(record, record_in(target)):
            target = beside
        elif outdated := _own_files(beside):
            for file_name in outdated:
                (beside / file_name).unlink()
            if not any(beside.iterdir()):
                beside.rmdir()
        if not target.exists():
            finished.rename(target)
            return target
        for file_name in {"run.json", *record["files"]} - _own_files(target):
            if (target / file_name).exists():
                _step_aside(target / file_name)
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
    shutil.rmtree(scratch, ignore_errors=True)
    return set()


@contextmanager
def claim(parent: Path, names: list[str]) -> Iterator[Claim]:
    try:
        parent.mkdir(parents=True, exist_ok=True)
        with _in_turn(parent):
            scratch = Path(tempfile.mkdtemp(prefix=".progdiff-", dir=parent)).absolute()
            file = (scratch / "claim").open("w")
            fcntl.flock(file, fcntl.LOCK_EX)
    except OSError as error:
        raise ProgdiffError(f"{parent}: cannot be written: {(error.strerror or '').lower()}") from None
    try:
        claimed = Claim(parent, scratch, file)
        claimed.add(names)
        yield claimed
    finally:
        file.close()
        shutil.rmtree(scratch, ignore_errors=True)
