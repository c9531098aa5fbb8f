"""What the `workerlog` files of a launch say about how each rank ended."""

from dataclasses import dataclass, field
from enum import Enum


class Ending(Enum):
    #: The log shows no error, whether the rank finished or was killed outright.
    SILENT = "silent"
    OWN_ERROR = "own error"
    LOST_PEER = "lost peer"
    #: It ended, or still hangs, in a wait for other ranks.
    WAITING = "waiting"
    #: It aborted in a thread's teardown, as Paddle may once a script is over.
    AT_EXIT = "at exit"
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
    #: What to try, if the error is of a known form.
    advice: str | None = None
    #: The members of the collective that it timed out in.
    awaited: list[int] = field(default_factory=list)
    #: When a signal reached it, in seconds since 1970.
    signalled_at: int | None = None


@dataclass
class Launch:
    logs: list[RankLog]
    world_size: int
    #: Fleet's degrees, by their prefix: `mp`, `pp`, `sharding`, `dp`.
    degrees: dict[str, int] = field(default_factory=dict)
    meta_optimizers: set[str] = field(default_factory=set)
    #: At least so many launches wrote to these logs. Only the last is described.
    launches: int = 1
    #: The ranks of earlier launches that the last did not have.
    older_logs: list[int] = field(default_factory=list)
    #: Whether the dumps beside the logs were written well after them, and so by a later launch.
    is_older_than_dumps: bool = False
