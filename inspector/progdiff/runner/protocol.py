"""What the runner and its workers tell each other. A task goes in as JSON; events come out as JSON lines."""

import json
import os
import socket
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

Event = dict[str, Any]
#: Settings by strategy. Those of DistributedStrategy that belong to no strategy are under GENERAL.
Settings = dict[str, dict[str, Any]]
GENERAL = "fleet"
BACKENDS = {"gpu": "nccl", "cpu": "gloo"}


@dataclass
class Task:
    #: resolve, build, train, reference or capture
    action: str
    #: Where dumps go. Events and Paddle's own files go in its `work` subfolder.
    folder: str
    mode: str = "static"
    model: str = "mlp"
    strategies: list[str] = field(default_factory=list)
    settings: Settings = field(default_factory=dict)
    optimizer: str = "adam"
    ranks: int = 2
    #: None under paddle.distributed.launch, which says it in the environment.
    rank: int | None = None
    steps: int = 0
    batch_size: int = 8
    dropout: float | None = None
    seed: int = 0
    device: str = "cpu"
    timeout: float = 180
    profile: bool = True
    #: What only one action needs.
    extra: dict[str, Any] = field(default_factory=dict)

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    def setting(self, strategy: str, name: str, default: Any = None) -> Any:
        return self.settings.get(strategy, {}).get(name, default)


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
        self._work = work_folder(folder)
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
        self.events += new
        return new

    def of_kind(self, *kinds: str) -> list[Event]:
        return sorted((event for event in self.events if event["kind"] in kinds), key=lambda event: event["time"])
