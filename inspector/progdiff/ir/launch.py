"""What the `workerlog` files of a launch say about how each rank ended."""

from dataclasses import dataclass, field
from enum import Enum


class Ending(Enum):
    #: The log shows no error, whether the rank finished or was killed outright.
    SILENT = "silent"
    OWN_ERROR = "own error"
    LOST_PEER = "lost peer"
    #: By SIGTERM or SIGINT, which is how the launcher stops the rest.
    STOPPED = "stopped"


@dataclass
class RankLog:
    rank: int
    ending: Ending = Ending.SILENT
    #: The error; for a silent rank, its last line.
    message: str = ""
    op: str | None = None
    #: As in `train.py:12`, and the code on that line.
    place: str | None = None
    code: str | None = None
    script: str | None = None
    #: Whether Fleet was still rewriting the program.
    was_building: bool = False
    #: The last time in the log, as month, day and time of day.
    time: str = ""
    #: The peer that a connection error names.
    peer: int | None = None


@dataclass
class Launch:
    logs: list[RankLog]
    world_size: int
    #: Fleet's degrees, by their prefix: `mp`, `pp`, `sharding`, `dp`.
    degrees: dict[str, int] = field(default_factory=dict)
    meta_optimizers: set[str] = field(default_factory=set)
    #: Whether the dumps beside the logs were written well after them, and so by a later launch.
    is_older_than_dumps: bool = False
