"""What ranks report, as lines of JSON in a file for each: their records, and signals for the runner."""

import json
import os
import time
from pathlib import Path
from typing import Any

from progdiff.protocol.task import work_folder
from progdiff.recording.recording import KINDS, Recording, from_plain, plain_fields

#: One line. Those that are no record say how a process is doing, and are not kept.
Event = dict[str, Any]


class EventWriter:
    def __init__(self, folder: str, rank: int) -> None:
        self._rank = rank
        self._file = os.open(work_folder(folder) / f"events.{rank}", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self.bytes_written = 0

    def write(self, kind: str, **details: Any) -> None:
        event = {"kind": kind, **details, "rank": self._rank, "time": time.time()}
        line = json.dumps(event, default=plain_fields).encode() + b"\n"
        self.bytes_written += len(line)
        while line:
            line = line[os.write(self._file, line) :]


class EventReader:
    """Follows the events of all ranks as they are written."""

    def __init__(self, folder: str | Path) -> None:
        self.folder, self._work = Path(folder), work_folder(folder)
        self._offsets: dict[Path, int] = {}
        self._signals: list[Event] = []
        self.recording = Recording()

    def poll(self) -> list[Event]:
        new: list[Event] = []
        for path in sorted(self._work.glob("events.*")):
            with path.open("rb") as file:
                file.seek(self._offsets.get(path, 0))
                whole, newline, _ = file.read().rpartition(b"\n")
            self._offsets[path] = self._offsets.get(path, 0) + len(whole) + len(newline)
            new += map(json.loads, whole.splitlines())
        for event in new:
            if event["kind"] in KINDS:
                self.recording.add(from_plain(event))
            else:
                self._signals.append(event)
        return new

    def of_kind(self, *kinds: str) -> list[Event]:
        """Of the signals."""
        return sorted((event for event in self._signals if event["kind"] in kinds), key=lambda event: event["time"])
