"""Sends and receives as NCCL has them: each is over only when its counterpart has started too.

A stream runs its transfers in order, so a send holds up the receive behind it. Those of one batch start together.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from progdiff.ir.run import OpPlace
from progdiff.worker.rank import Rank


@dataclass(eq=False)
class Transfer:
    #: Only transfers of one communicator meet.
    communicator: str
    peer: int
    #: What both ends must agree on, as in `64 float32`.
    load: str
    doing: str
    op: OpPlace | None
    #: None for a receive, whose values are given to `deliver`.
    values: Any
    deliver: Callable[[Any], None]
    is_done: bool = False

    def topic(self, of_own_end: bool) -> str:
        return f"{self.communicator} {'send' if (self.values is not None) == of_own_end else 'receive'}"


class Transfers:
    def __init__(self, rank: Rank) -> None:
        self._channel = rank.channel
        self._channel.on_news = self._advance
        #: The batches of each stream. The first has started.
        self._streams: dict[str, deque[list[Transfer]]] = {}
        #: The transfers that have started and are not over, oldest first.
        self._running: list[Transfer] = []

    def _announce(self, batch: list[Transfer]) -> None:
        for transfer in batch:
            arrays = [] if transfer.values is None else [transfer.values]
            self._channel.post(transfer.peer, transfer.topic(of_own_end=True), transfer.load, arrays)
        self._running += batch

    def start(self, batch: list[Transfer], stream: str) -> None:
        queued = self._streams.setdefault(stream, deque())
        queued.append(batch)
        if len(queued) == 1:
            self._announce(batch)

    def _finish(self, transfer: Transfer) -> None:
        load, arrays = self._channel.take(transfer.peer, transfer.topic(of_own_end=False))
        if load != transfer.load:
            other_end = "is sent" if arrays else "its peer expects"
            self._channel.stay_mismatched(f"{transfer.doing}, and {other_end} {load}", transfer.op)
        for values in arrays:
            transfer.deliver(values)
        transfer.is_done = True
        self._running.remove(transfer)

    def _advance(self) -> None:
        channel = self._channel
        while ready := next((found for found in self._running if channel.has(found.peer, found.topic(False))), None):
            self._finish(ready)
            for queued in self._streams.values():
                if queued and all(transfer.is_done for transfer in queued[0]):
                    queued.popleft()
                    self._announce(queued[0] if queued else [])

    def wait(self, transfers: list[Transfer]) -> None:
        for transfer in transfers:
            first = next(iter(self._running), transfer)
            held_up = "" if transfer in self._running or transfer.is_done else f", behind one that {first.doing}"
            self._channel.wait_until(lambda own=transfer: own.is_done, transfer.doing + held_up, transfer.op)  # type: ignore[misc]

    def wait_for_all(self) -> None:
        """As a synchronisation of the device does."""
        while self._running:
            self.wait(self._running[:1])


@cache
def transfers_of(rank: Rank) -> Transfers:
    return Transfers(rank)


def synchronise(rank: Rank) -> None:
    if rank.has_peers and rank.task.device == "cpu" and not rank.task.hollow_kernels:
        transfers_of(rank).wait_for_all()
