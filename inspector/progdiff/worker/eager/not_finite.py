"""Looks at every result of the step that first had a NaN or an infinity, in a second run of the script."""

from collections.abc import Callable
from typing import Any

from progdiff.ir.kinds import COMMUNICATION
from progdiff.ir.program import FORWARD, Op
from progdiff.worker.eager.tracing.recording import Observer
from progdiff.worker.eager.tracing.tracer import StepTrace
from progdiff.worker.ops import tensors
from progdiff.worker.origins import Origins
from progdiff.worker.rank import Rank


class OriginSearch:
    def __init__(self, rank: Rank) -> None:
        self._rank, self._origins = rank, Origins()
        self._step_trace: StepTrace | None = None

    def trace_for(self, step: int, make: Callable[[Observer], StepTrace]) -> StepTrace | None:
        """One trace spans the last two steps, since a batch is prepared before its step begins."""
        self._origins.step = step
        if step >= self._rank.task.steps - 1:
            self._step_trace = self._step_trace or make(self._see)
            self._step_trace.recording.set_phase(FORWARD)
            self._step_trace.recording.cells.on_batch = self._see_batch
        return self._step_trace

    def _see_batch(self, name: str, tensor: Any) -> None:
        if tensors.has_values(tensor):
            self._origins.see_feed({name: tensors.read(tensor)}, "main")

    def _see(self, op: Op, made: dict[str, Any]) -> None:
        assert self._step_trace is not None
        values = {name: tensors.read(found) for name, found in made.items() if tensors.has_values(found)}
        values |= {
            member: found for name, found in values.items() for member in self._step_trace.cells.members_of(name)
        }
        inputs = [alias for name in op.input_names for alias in (name, *self._step_trace.cells.members_of(name))]
        if op.kind in COMMUNICATION:
            inputs += values
        self._origins.see_op("main", op, inputs, list(values), *values.values())

    def report(self, step_trace: StepTrace, parameters: list[Any]) -> None:
        names = [*step_trace.losses, *(step_trace.cells.find(parameter).name for parameter in parameters)]
        self._origins.report_first(self._rank, names, has_place=False)
