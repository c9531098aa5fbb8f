"""Ranks meet before each collective, and at the end of a run.

Gloo aborts on a collective that its members call differently, and gives up on a late one after 30 s. Meeting first
avoids both, and shows the runner who waits for whom.
"""

import mmap
import os
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

from progdiff.ir.run import OpPlace
from progdiff.runner.protocol import digest, work_folder
from progdiff.runner.worker import exchange
from progdiff.runner.worker.rank import Rank, Wait

_SPIN_SECONDS, _LONGEST_NAP = 0.005, 0.01


@contextmanager
def waiting(rank: Rank, group: str, members: list[int], doing: str, op: OpPlace | None = None) -> Iterator[Wait]:
    rank.arrivals[group] += 1
    rank.wait = Wait(group, rank.arrivals[group], members, doing, op)
    yield rank.wait
    rank.wait = None


def wait_until(is_done: Callable[[], bool]) -> None:
    started = time.perf_counter()
    while not is_done():
        if (waited := time.perf_counter() - started) < _SPIN_SECONDS:
            os.sched_yield()
        else:
            time.sleep(min(waited / 50, _LONGEST_NAP))


def stay_mismatched(rank: Rank, wait: Wait) -> None:
    """Until the runner ends the job."""
    rank.wait = replace(wait, is_mismatched=True)
    threading.Event().wait()


def _through_store(rank: Rank, wait: Wait, note: Any) -> list[Any]:
    key = f"meetings/{wait.group}/{wait.number}"
    exchange.put(rank, f"{key}/{rank.number}", note)
    return [exchange.get(rank, f"{key}/{member}") for member in wait.members]


@cache
def _board(folder: str, group: str, members: int) -> memoryview:
    """Two slots for each member, since one can be a meeting ahead of another but never two."""
    with (work_folder(folder) / f"board.{digest(group.encode())}").open("a+b") as file:
        file.truncate(16 * members)
        return memoryview(mmap.mmap(file.fileno(), 0)).cast("Q")


def _through_memory(rank: Rank, wait: Wait, note: int) -> list[int]:
    """The store would cost as much again as the collective itself."""
    board, count = _board(rank.task.folder, wait.group, len(wait.members)), len(wait.members)
    slots = board[wait.number % 2 * count :][:count]
    slots[wait.members.index(rank.number)] = wait.number << 32 | note
    wait_until(lambda: all(slot >> 32 == wait.number for slot in slots))
    return [slot & 0xFFFFFFFF for slot in slots]


def agree(rank: Rank, group: str, members: list[int], call: str, doing: str, op: OpPlace | None = None) -> None:
    """Wait until all members are here. If they differ in `call`, stay until the runner ends the job."""
    meet = _through_memory if exchange.is_one_machine(rank) else _through_store
    with waiting(rank, group, members, doing, op) as wait:
        if len(set(meet(rank, wait, zlib.crc32(call.encode())))) > 1:
            stay_mismatched(rank, wait)


def meet_all(rank: Rank, doing: str, note: Any) -> list[Any]:
    """Every rank's note."""
    if not rank.has_peers:
        return [note]
    with waiting(rank, "all", list(range(rank.task.ranks)), doing) as wait:
        return _through_store(rank, wait, note)
