"""Finds branches on a value that is each rank's own, and in a further start sends one rank the other way."""

import ast
import warnings
from math import inf, nan
from typing import Any

import numpy as np

from progdiff.ir.kinds import Kind
from progdiff.ir.operands import result
from progdiff.worker.eager.listener import Listener
from progdiff.worker.eager.tracing.tape import Tape
from progdiff.worker.eager.tracing.tracer import Tracer
from progdiff.worker.rank import Rank
from progdiff.worker.source_lines import innermost
from progdiff.worker.steps import Position
from progdiff.worker.syntax import Branch, branch_fed_by

#: The first step also sets things up.
PROVOKED_STEP = 2
_MAKE_EQUAL = (Kind.ALL_REDUCE, Kind.BROADCAST, Kind.ALL_GATHER)


def _comes_from_own_batch(tape: Tape, name: str) -> bool:
    fusions = (op for op in tape.ops if op.kind is Kind.COALESCE)
    members = {buffer: result(op, "members") for op in fusions for buffer in result(op, "buffer")}
    pending = {name}
    for op in reversed(tape.ops):
        # DataParallel reduces its gradients in the buffers that hold them.
        written = [alias for output in op.output_names for alias in (output, *members.get(output, ()))]
        if not pending.isdisjoint(written):
            pending.difference_update(written)
            pending.update(() if op.kind in _MAKE_EQUAL else op.input_names)
    return any(tape.vars[own].fed for own in pending if own in tape.vars)


class _Contrary(float):
    """It is not finite, and compares the other way than the true value."""

    def __new__(cls, shown: float, true: float) -> "_Contrary":
        made = super().__new__(cls, shown)
        vars(made)["true"] = true
        return made


for _name in ("__lt__", "__le__", "__gt__", "__ge__"):
    setattr(_Contrary, _name, lambda own, other, name=_name: not getattr(float(vars(own)["true"]), name)(float(other)))


class Branches(Listener):
    def __init__(self, rank: Rank, tracer: Tracer, position: Position) -> None:
        self._rank, self._tracer, self._position = rank, tracer, position
        self._seen: set[str | None] = set()

    @staticmethod
    def _provoked(value: Any, branch: Branch, frame: Any) -> Any:
        """`float()` and numpy keep only the number, so that has to lie on the threshold's other side."""
        threshold = branch.threshold(frame)
        is_above = threshold is not None and bool(np.all(value > threshold))
        extreme = nan if "isnan" in ast.unparse(branch.test) else -inf if is_above else inf
        if isinstance(value, np.ndarray):
            return np.full_like(value, extreme) if value.dtype.kind == "f" else np.logical_not(value)
        if isinstance(value, float):
            return _Contrary(extreme, value)
        return type(value)(not value)

    def reads(self, tensor: Any, value: Any, frame: Any) -> Any:
        path, task = frame.f_code.co_filename, self._rank.task
        if not self._rank.has_peers or (branch := branch_fed_by(path, frame.f_lineno)) is None:
            return value
        place, step_trace = innermost([(path, branch.line)]), self._tracer.step_trace
        if place == task.experiment.branch and self._position.cycle == PROVOKED_STEP:
            if self._rank.number != task.ranks - 1 or place in self._seen:
                return value
            self._seen.add(place)
            warnings.filterwarnings("ignore", "Tensor.__float__ returned non-float")
            return self._provoked(value, branch, frame)
        is_new = place not in self._seen and not task.experiment.branch
        if (
            step_trace
            and place
            and is_new
            and _comes_from_own_batch(step_trace.tape, step_trace.cells.find(tensor).name)
        ):
            self._seen.add(place)
            self._rank.tell(own_branches=[place])
        return value
