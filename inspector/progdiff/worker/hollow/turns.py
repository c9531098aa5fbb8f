"""Which rank runs next. As many are at work as there are cores, and those that others wait for go first."""

import contextlib
import gc
import importlib
import os
import time
from collections.abc import Callable

from progdiff.protocol.mail import Mail
from progdiff.protocol.task import Task

#: Most scripts import these by way of their trainer. Importing them once saves seconds on every rank.
_SLOW_LIBRARIES = ("scipy.stats", "scipy.special", "pandas", "sklearn.metrics", "datasets", "fastapi", "omegaconf")
_LOOK_SECONDS = 0.02
#: Beyond so many ranks for each core, one is started only if another waits for it.
_ALIVE_PER_CORE, _FEW_RANKS = 4, 4


def run_in_turns(tasks: list[Task], fork: Callable[[Task], int]) -> list[int | None]:
    """The exit statuses. No rank is started once one has failed."""
    for name in _SLOW_LIBRARIES if len(tasks) > _FEW_RANKS else ():
        with contextlib.suppress(Exception):  # it is not installed, or the ranks will say what is wrong with it
            importlib.import_module(name)
    gc.freeze()
    mail, cores = Mail(tasks[0].folder), min(len(os.sched_getaffinity(0)), 16)
    waiting, running = list(range(len(tasks))), dict[int, int]()
    statuses: list[int | None] = [None] * len(tasks)
    while waiting or running:
        awaited = [mail.awaited_by(rank) for rank in running.values()]
        needed = [peer for peer in awaited if peer in waiting]
        has_room = awaited.count(None) < cores and len(running) < _ALIVE_PER_CORE * cores
        if needed or (waiting and has_room):
            waiting.remove(rank := needed[0] or 0 if needed else waiting[0])
            running[fork(tasks[rank])] = rank
            continue
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid not in running:
            time.sleep(_LOOK_SECONDS)
            continue
        statuses[running[pid]] = os.waitstatus_to_exitcode(status)
        for rank in (running.pop(pid), *(waiting if status else ())):
            mail.note_end(rank)
        waiting = [] if status else waiting
    return statuses
