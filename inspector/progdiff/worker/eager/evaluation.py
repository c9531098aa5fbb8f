"""Follows a script's first evaluation: which samples it takes, and which numbers it reads off their results."""

import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle

from progdiff.recording.records import Evaluated, Reading
from progdiff.worker.eager.listener import Listener
from progdiff.worker.ops import tensors
from progdiff.worker.ops.dispatch import Arguments, Dispatch, Entry, Options
from progdiff.worker.ops.group_calls import Exchange
from progdiff.worker.patches import wrap
from progdiff.worker.rank import Rank
from progdiff.worker.source_lines import line_of_frame
from progdiff.worker.steps import Position

_MOST_SAMPLES, _MOST_READINGS = 100_000, 1_000


class Evaluation(Listener):
    def __init__(self, rank: Rank, dispatch: Dispatch, position: Position, start: Callable[[], int]) -> None:
        """`start` hands the state over, and returns a checksum of its buffers."""
        self._rank, self._dispatch, self._position, self._start = rank, dispatch, position, start
        self._record: Evaluated | None = None
        self._is_over = False
        #: What comes from the model's outputs; or with False, from Python's numbers, which may come from them.
        self._results: tensors.ByTensor[bool] = tensors.ByTensor()
        wrap(paddle, "to_tensor", self._to_tensor)
        wrap(tensors.Tensor, "detach", self._detach)

    def _detach(self, detach: Any, tensor: Any) -> Any:
        result = detach(tensor)
        if self._record:
            self._derive([tensor], [result])
        return result

    def _to_tensor(self, make: Any, *arguments: Any, **options: Any) -> Any:
        tensor = make(*arguments, **options)
        if self._record and self._results.get(tensor) is None:
            self._results[tensor] = False
        return tensor

    def _derive(self, given: list[Any], results: list[Any]) -> None:
        marks = [mark for mark in map(self._results.get, given) if mark is not None]
        for tensor in results if marks else ():
            self._results[tensor] = any(marks)

    def _observe(self, entry: Entry, arguments: Arguments, options: Options, result: Any) -> None:
        self._derive(tensors.tensors_in([arguments, options]), tensors.tensors_in([result]))

    def exchanges(self, exchange: Exchange) -> None:
        if self._record:
            self._derive(exchange.given, exchange.result)

    def evaluates(self, batch: Any) -> None:
        if self._is_over:
            return
        if self._record is None:
            self._record = Evaluated(self._position.cycle, self._start())
            self._dispatch.observers[self] = self._observe
        given = [tensor for tensor in tensors.tensors_in(batch) if tensor.ndim and tensors.has_values(tensor)]
        for sample in tensors.read(given[0]) if given and len(self._record.samples) < _MOST_SAMPLES else ():
            self._record.samples.append(zlib.crc32(np.ascontiguousarray(sample)))

    def has_output(self, output: Any) -> None:
        for tensor in tensors.tensors_in([output]) if self._record else ():
            self._results[tensor] = True

    def reads(self, tensor: Any, value: Any, frame: Any) -> Any:
        mark = self._results.get(tensor)
        if self._record and mark is not None and len(self._record.readings) < _MOST_READINGS:
            self._record.readings.append(Reading(line_of_frame(frame) or "?", float(np.sum(value)), mark))
        return value

    def begins_cycle(self) -> None:
        if self._record:
            record, self._record, self._is_over = self._record, None, True
            del self._dispatch.observers[self]
            if len(record.samples) < _MOST_SAMPLES:
                self._rank.record(record)
            if self._rank.task.experiment.evaluates_within:
                self._rank.leave("finished")

    def ends(self) -> None:
        self.begins_cycle()
