"""What ranks report, as lines of JSON in a file for each."""

import json
import os
import sys
import time
from array import array
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from progdiff.protocol.task import work_folder

Event = dict[str, Any]
#: A rank takes these back when it finds that it was following a reference model.
_OF_STEPS = ("ready", "step")


class EventWriter:
    def __init__(self, folder: str, rank: int) -> None:
        self._rank = rank
        self._file = os.open(work_folder(folder) / f"events.{rank}", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self.bytes_written = 0

    def write(self, kind: str, **details: Any) -> None:
        line = json.dumps({"kind": kind, "rank": self._rank, "time": time.time(), **details}).encode() + b"\n"
        self.bytes_written += len(line)
        while line:
            line = line[os.write(self._file, line) :]


class _Checksums(Mapping[str, int]):
    """Those of one step. All steps share the names, so a parameter costs four bytes a step and not a hundred."""

    def __init__(self, positions: dict[str, int], values: "array[int]") -> None:
        self._positions, self._values = positions, values

    def __getitem__(self, name: str) -> int:
        return self._values[self._positions[name]]

    def __iter__(self) -> Iterator[str]:
        return iter(self._positions)

    def __len__(self) -> int:
        return len(self._positions)


class EventReader:
    """Follows the events of all ranks as they are written."""

    def __init__(self, folder: str | Path) -> None:
        self.folder, self._work = Path(folder), work_folder(folder)
        self._offsets: dict[Path, int] = {}
        self._positions: dict[tuple[str, ...], dict[str, int]] = {}
        self.events: list[Event] = []

    def _parse(self, line: bytes) -> Event:
        event: Event = {sys.intern(key): value for key, value in json.loads(line).items()}
        if event["kind"] == "step":
            names = tuple(event["checksums"])
            if names not in self._positions:
                self._positions[names] = {name: at for at, name in enumerate(names)}
            event["checksums"] = _Checksums(self._positions[names], array("I", event["checksums"].values()))
        return event

    def poll(self) -> list[Event]:
        new: list[Event] = []
        for path in sorted(self._work.glob("events.*")):
            with path.open("rb") as file:
                file.seek(self._offsets.get(path, 0))
                whole, newline, _ = file.read().rpartition(b"\n")
            self._offsets[path] = self._offsets.get(path, 0) + len(whole) + len(newline)
            new += map(self._parse, whole.splitlines())
        for event in new:
            if event["kind"] == "restart":
                self.events = [
                    old for old in self.events if old["rank"] != event["rank"] or old["kind"] not in _OF_STEPS
                ]
            self.events.append(event)
        return new

    def of_kind(self, *kinds: str) -> list[Event]:
        return sorted((event for event in self.events if event["kind"] in kinds), key=lambda event: event["time"])
