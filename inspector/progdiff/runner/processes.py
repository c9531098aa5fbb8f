"""How workers ended, and leaving none behind."""

import contextlib
import re
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

from progdiff.errors import ProgdiffError
from progdiff.runner.protocol import Event, EventReader

POLL_SECONDS = 0.05
#: Importing Paddle on a busy machine, or waiting for the other nodes, can take this long.
START_SECONDS = 300

#: Called often while waiting, with any new events. It may raise KeyboardInterrupt to stop the run.
Watcher = Callable[[list[Event]], None]


@dataclass
class Outcome:
    """How a set of ranks ended. `status` is None if all of them finished."""

    reader: EventReader
    status: str | None = None
    reason: str | None = None


def end_tree(process: "subprocess.Popen[bytes]", known: set[psutil.Process]) -> None:
    """Kill a process that we started and its descendants. psutil never signals a reused id."""
    with contextlib.suppress(psutil.Error):
        if process.poll() is None:
            known.update(psutil.Process(process.pid).children(recursive=True))
    process.kill()
    for child in known:
        with contextlib.suppress(psutil.Error):
            child.kill()
    process.wait()
    deadline = time.monotonic() + 5
    while any(map(is_alive, known)) and time.monotonic() < deadline:
        time.sleep(0.01)


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def last_words(log: Path) -> str:
    lines = [line.strip() for line in log.read_text(errors="replace").splitlines()] if log.is_file() else []
    telling = [line for line in lines[-40:] if re.search(r"Error|FATAL|Segmentation", line)]
    return telling[-1][:400] if telling else "its log names no error"


def failure_of(reader: EventReader) -> tuple[str, str] | None:
    """The status and reason of the first failure that a rank reported."""
    for event in reader.of_kind("failed")[:1]:
        if event["outcome"] == "bad input":
            raise ProgdiffError(event["message"])
        where = f" in {event['raised_in']}" if event["raised_in"] and event["outcome"] != "built, not run" else ""
        prefix = "" if event["outcome"] == "built, not run" else f"rank {event['rank']} raised{where}: "
        return event["outcome"], prefix + event["message"]
    return None
