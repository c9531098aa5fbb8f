"""Measures the live memory after each step. Once it keeps growing, this looks for the line that keeps it."""

import sys
from collections import Counter
from itertools import pairwise
from typing import Any

import paddle

from progdiff.worker.compat import core
from progdiff.worker.eager.listener import Listener
from progdiff.worker.ops import tensors
from progdiff.worker.ops.dispatch import Arguments, Dispatch, Entry, Options
from progdiff.worker.source_lines import line_of_frame
from progdiff.worker.steps import Position
from progdiff.worker.watch import Watch

_GROWING_STEPS, _FOLLOWED_STEPS = 3, 3


def live_bytes(watch: Watch) -> int:
    if watch.task.device == "gpu":
        return int(paddle.device.cuda.memory_allocated(watch.place))
    return int(core.host_memory_stat_current_value("Allocated", 0))


class Growth(Listener):
    def __init__(self, watch: Watch, dispatch: Dispatch, position: Position) -> None:
        self._watch, self._dispatch, self._position = watch, dispatch, position
        self._sizes: list[int] = []
        self._followed_from: int | None = None
        #: The step and the line in which each was made.
        self._made: tensors.ByTensor[tuple[int, str | None]] = tensors.ByTensor()
        self._joins_graphs_at: str | None = None

    def _observe(self, entry: Entry, arguments: Arguments, options: Options, result: Any) -> None:
        step, line = self._position.cycle, line_of_frame(sys._getframe())
        for given in tensors.tensors_in([arguments, options]) if paddle.is_grad_enabled() else ():
            if (made := self._made.get(given)) and made[0] < step and not given.is_leaf:
                self._joins_graphs_at = line
        for tensor in tensors.tensors_in([result]):
            self._made[tensor] = self._made.get(tensor) or (step, line)

    def _conclude(self) -> None:
        kept = Counter[str | None]()
        for tensor, (step, line) in self._made.items():
            if step == self._followed_from and not tensor.persistable:
                kept[line] += tensors.size_in_bytes(tensor) + (0 if tensor.is_leaf else 2**40)
        if self._joins_graphs_at:
            self._watch.rank.tell(memory_kept_by=f"{self._joins_graphs_at} adds to a graph of the step before")
        elif kept:
            self._watch.rank.tell(memory_kept_by=f"a result of {kept.most_common(1)[0][0]} is kept")
        del self._dispatch.observers[self]

    def begins_cycle(self) -> None:
        self._sizes = [*self._sizes[-_GROWING_STEPS:], live_bytes(self._watch)]
        is_growing = len(self._sizes) > _GROWING_STEPS and all(old < new for old, new in pairwise(self._sizes))
        if self._followed_from is None and is_growing and self._position.cycle > _GROWING_STEPS + 1:
            self._followed_from, self._dispatch.observers[self] = self._position.cycle, self._observe
        elif self._followed_from == self._position.cycle - _FOLLOWED_STEPS:
            self._conclude()
