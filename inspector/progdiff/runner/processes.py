"""How workers ended, and leaving none behind."""

import contextlib
import re
import shutil
import subprocess
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import psutil

from progdiff.errors import OwnFailure
from progdiff.ir.run import Hang
from progdiff.protocol.events import Event, EventReader
from progdiff.protocol.task import Task
from progdiff.recording.recording import Recording

POLL_SECONDS = 0.05
#: Importing Paddle on a busy machine, or waiting for the other nodes, can take this long.
START_SECONDS = 300
_FULL_DISK_BYTES = 2**20
_GLOO_MISMATCH = re.compile(r"op\.preamble\.length <= op\.nbytes\. (\d+) vs (\d+)")

#: Called often while waiting, with any new events. It may raise KeyboardInterrupt to stop the run.
Watcher = Callable[[list[Event]], None]


@dataclass
class Outcome:
    """How a set of ranks ended. `status` is None if nothing went wrong."""

    reader: EventReader
    status: str | None = None
    reason: str | None = None
    hang: Hang | None = None
    notes: list[str] = field(default_factory=list)
    #: The guard's entries of each kind.
    journal: Mapping[str, list[Any]] = field(default_factory=dict)

    def recording_of(self, task: Task) -> Recording:
        return replace(self.reader.recording, experiment=task.experiment, status=self.status, reason=self.reason)


def remedy_for_denials(journal: Mapping[str, list[Any]]) -> str:
    """To follow the reason of a failure that the guard may have caused."""
    if denied := journal.get("denied_outside"):
        return f". Before that, {denied[-1]} was denied, as it could change a server; --network allows it"
    if denied := journal.get("denied_files"):
        return f". Before that, {denied[-1]} was denied, to keep your files as they are; --in-place allows it"
    if answered := journal.get("answered"):
        return f". Before that, progdiff answered {answered[-1]} in the server's place; --network sends it"
    return ""


def check_disk(folder: str | Path) -> None:
    """On a full disk ranks fail in many ways, and cannot always say why."""
    if shutil.disk_usage(folder).free < _FULL_DISK_BYTES:
        raise OwnFailure("the disk is full; free some of it, or give --out a folder on another")


def descendants(pid: int) -> set[psutil.Process]:
    try:
        return set(psutil.Process(pid).children(recursive=True))
    except psutil.Error:
        return set()


def end_all(processes: Collection[psutil.Process]) -> None:
    """Kill processes that we started. psutil never signals a reused id."""
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + 5
    while any(map(is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.01)


def end_tree(process: "subprocess.Popen[bytes]", known: Collection[psutil.Process] = ()) -> None:
    children = descendants(process.pid) if process.poll() is None else set()
    process.kill()
    process.wait()
    end_all(children.union(known))


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def last_words(log: Path) -> str:
    lines = [line.strip() for line in log.read_text(errors="replace").splitlines()] if log.is_file() else []
    # After an uncaught C++ exception, Paddle adds only that the process aborted.
    thrown = [line.removeprefix("what():").strip() for line in lines[-100:] if line.startswith("what():")]
    if sizes := thrown and _GLOO_MISMATCH.search(thrown[-1]):
        return (
            f"the ranks met in different collectives, and Gloo was sent {sizes[1]} bytes where it expected {sizes[2]}. "
            "Reading a semi-automatic tensor's value may be a collective too"
        )
    telling = thrown or [line for line in lines[-40:] if re.search(r"Error|error:|FATAL|Segmentation", line)]
    return telling[-1][:400] if telling else "its log names no error"
