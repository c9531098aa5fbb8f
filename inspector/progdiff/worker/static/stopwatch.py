"""Times ops where Paddle's profiler cannot start, by reading a clock between the ops of a copy."""

import time
from collections import Counter
from itertools import pairwise
from statistics import median
from typing import Any

from progdiff.ir.program import Op
from progdiff.ir.run import OpTime
from progdiff.worker.profiling import per_step
from progdiff.worker.static.rewriting import Rewrite, python_op

Place = tuple[int, int]


class Stopwatch(Rewrite):
    def __init__(self) -> None:
        self.readings: list[tuple[Place | None, int]] = []

    def op(self, op: Op, descs: list[Any], block: Any) -> list[Any]:
        return descs if op.sub_blocks else [self._mark(None), *descs, self._mark((op.block, op.index))]

    def _mark(self, finished: Place | None) -> Any:
        """An op that reads the clock. The time since the reading before belongs to `finished`, or to nothing."""

        def read_clock() -> tuple[None]:
            self.readings.append((finished, time.perf_counter_ns()))
            return (None,)

        return python_op(read_clock, (), ())

    def op_times(self, steps: int) -> list[OpTime]:
        gaps = [(place, now - before) for (_, before), (place, now) in pairwise(self.readings)]
        # Most gaps that belong to nothing lie between two marks in a row, so they show what a mark costs.
        cost = median(gap for place, gap in gaps if place is None)
        totals: Counter[Place] = Counter()
        for place, gap in gaps:
            if place is not None:
                totals[place] += max(int(gap - cost), 0)
        return per_step(totals, steps)
