"""Follows NaNs and infinities through a step, back to the op that made them."""

from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np

from progdiff.ir.catalogue import is_namespaced
from progdiff.ir.kinds import COMMUNICATION, Kind
from progdiff.ir.program import Op
from progdiff.ir.run import OpPlace
from progdiff.recording.records import NotFiniteOrigin
from progdiff.worker.rank import Rank
from progdiff.worker.source_lines import line_of_op


@dataclass
class Origin:
    order: int
    description: str
    program: str
    op: Op | None = None
    #: A mask's infinity is written on purpose. It is no fault until an op turns it into a NaN.
    is_deliberate: bool = False


class Origins:
    """For each variable that is not finite now, where that began."""

    def __init__(self) -> None:
        self.of: dict[str, Origin] = {}
        self.step = 0
        self._order = count()

    def see_feed(self, feed: dict[str, Any], program: str) -> None:
        for name, values in feed.items():
            self.of.pop(name, None)
            if values.dtype.kind == "f" and not np.isfinite(values).all():
                description = f"the batch of step {self.step} has {_what(values)} in {name}"
                is_mask = not np.isnan(values).any() and values.max() < np.inf
                self.of[name] = Origin(next(self._order), description, program, is_deliberate=is_mask)

    def see_op(self, program: str, op: Op, inputs: list[str], outputs: list[str], *tensors: Any) -> tuple[None]:
        earlier = sorted((self.of[name] for name in inputs if name in self.of), key=lambda origin: origin.order)
        inherited = next((origin for origin in earlier if not origin.is_deliberate), None)
        for name, tensor in zip(outputs, tensors):
            values = np.zeros(0) if tensor is None else np.array(tensor)
            if np.isfinite(values).all():
                self.of.pop(name, None)
                continue
            is_eager = is_namespaced(op.type)
            verb, line = "receives" if op.kind in COMMUNICATION else "makes", line_of_op(op)
            description = f"{op.spec.name if is_eager else op.type} {verb} {_what(values)}"
            description += f" in {name}" * (not is_eager) + f" in step {self.step}" + f", at {line}" * bool(line)
            is_deliberate = not np.isnan(values).any() and bool(earlier or op.kind in (Kind.CONSTANT, Kind.FILL))
            self.of[name] = inherited or Origin(next(self._order), description, program, op, is_deliberate)
        return (None,)

    def report_first(self, rank: Rank, names: list[str], has_place: bool = True) -> None:
        """Of the origins of these variables."""
        found = [self.of[name] for name in names if name in self.of]
        for origin in sorted(found, key=lambda origin: origin.order)[:1]:
            op = origin.op
            place = OpPlace(rank=rank.number, program=origin.program, block=op.block, index=op.index) if op else None
            is_received = op is not None and op.kind in COMMUNICATION
            told = f"on rank {rank.number}, {origin.description}"
            rank.record(NotFiniteOrigin(told, place if has_place else None, is_received))


def _what(values: Any) -> str:
    return "a NaN" if np.isnan(values).any() else "an infinity"
