"""What the runner and its workers tell each other. A task goes in as JSON; events come out as JSON lines."""

import hashlib
import json
import os
import socket
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from progdiff.ir.run import Settings

Event = dict[str, Any]
#: The settings of DistributedStrategy that belong to no strategy are under this name.
GENERAL = "fleet"
#: Parameters are compared with the reference after each of this many updates.
COMPARED_UPDATES = 16
#: A rank takes these back when it finds that it was following a reference model.
_OF_STEPS = ("ready", "step", "sampled")
_HASHED_BYTES = 16 * 2**20


@dataclass
class Task:
    #: resolve, survey, build, train, reference or try_devices
    action: str
    #: Where dumps go. Events and Paddle's own files go in its `work` subfolder.
    folder: str
    #: The script and its arguments, and the folder that it runs in if that is not the work folder.
    script: list[str] = field(default_factory=list)
    directory: str | None = None
    #: `auto` lets the script's first step decide.
    mode: str = "auto"
    #: These are switched on, and unless the script's own are kept, the rest are switched off.
    strategies: list[str] = field(default_factory=list)
    keeps_written: bool = False
    settings: Settings = field(default_factory=dict)
    ranks: int = 2
    #: None under paddle.distributed.launch, which says it in the environment.
    rank: int | None = None
    #: Whether the rank only pretends to have peers.
    is_alone: bool = False
    steps: int = 0
    device: str = "cpu"
    timeout: float = 180
    profile: bool = True
    equivalence: bool = True
    #: What only one action needs.
    extra: dict[str, Any] = field(default_factory=dict)

    @property
    def trains(self) -> bool:
        return self.action in ("train", "reference")

    def to_json(self) -> str:
        return json.dumps(asdict(self))


def backend_of(device: str, mode: str) -> str:
    return "nccl" if device == "gpu" else "gloo" if mode == "static" else "stand-in"


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def file_digest(path: str) -> str:
    """Of the contents; for a file too large to read each time, of its size and time."""
    try:
        status = os.stat(path)
        is_small = status.st_size <= _HASHED_BYTES
        return digest(Path(path).read_bytes() if is_small else f"{status.st_size} {status.st_mtime_ns}".encode())
    except OSError:
        return "absent"


def variable_digest(value: str | None) -> str:
    return "absent" if value is None else digest(os.fsencode(value))


def free_port(host: str) -> int:
    with socket.socket() as probe:
        probe.bind((host, 0))
        return int(probe.getsockname()[1])


def work_folder(folder: str | Path) -> Path:
    path = Path(folder) / "work"
    path.mkdir(parents=True, exist_ok=True)
    return path


def write_whole(path: Path, content: str | bytes) -> None:
    """Write a file so that it is either absent or complete."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    partial.write_bytes(content.encode() if isinstance(content, str) else content)
    partial.replace(path)


def append_event(folder: str, rank: int, kind: str, **details: Any) -> None:
    with (work_folder(folder) / f"events.{rank}").open("a") as file:
        file.write(json.dumps({"kind": kind, "rank": rank, "time": time.time(), **details}) + "\n")


class EventReader:
    """Follows the events of all ranks as they are written."""

    def __init__(self, folder: str | Path) -> None:
        self.folder, self._work = Path(folder), work_folder(folder)
        self._offsets: dict[Path, int] = {}
        self.events: list[Event] = []

    def poll(self) -> list[Event]:
        new: list[Event] = []
        for path in sorted(self._work.glob("events.*")):
            with path.open("rb") as file:
                file.seek(self._offsets.get(path, 0))
                whole, newline, _ = file.read().rpartition(b"\n")
            self._offsets[path] = self._offsets.get(path, 0) + len(whole) + len(newline)
            new += map(json.loads, whole.splitlines())
        for event in new:
            if event["kind"] == "restart":
                self.events = [
                    old for old in self.events if old["rank"] != event["rank"] or old["kind"] not in _OF_STEPS
                ]
            self.events.append(event)
        return new

    def of_kind(self, *kinds: str) -> list[Event]:
        return sorted((event for event in self.events if event["kind"] in kinds), key=lambda event: event["time"])
