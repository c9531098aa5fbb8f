"""Follows NaNs and infinities through a step, back to the op that made them."""

from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import numpy as np

from progdiff.ir import operands
from progdiff.ir.flow import flow_of
from progdiff.ir.kinds import COMMUNICATION, MARKERS, Kind
from progdiff.ir.program import Op, Program
from progdiff.runner.worker.source_lines import line_of_op
from progdiff.runner.worker.static.rewriting import Feed, Rewrite, python_op, tensor_type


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

    def see_feed(self, feed: Feed, program: str) -> None:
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
            verb, line = "receives" if op.kind in COMMUNICATION else "makes", line_of_op(op)
            description = f"{op.type} {verb} {_what(values)} in {name} in step {self.step}" + f", at {line}" * bool(
                line
            )
            is_deliberate = not np.isnan(values).any() and bool(earlier or op.kind in (Kind.CONSTANT, Kind.FILL))
            self.of[name] = inherited or Origin(next(self._order), description, program, op, is_deliberate)
        return (None,)


def _what(values: Any) -> str:
    return "a NaN" if np.isnan(values).any() else "an infinity"


class FollowOrigins(Rewrite):
    def __init__(self, origins: Origins, program: Program, name: str) -> None:
        self._origins, self._flow, self._name = origins, flow_of(program), name
        self._dense: set[str] = set()

    def begin(self, desc: Any) -> None:
        self._dense = {var.name for block in desc.blocks for var in block.vars if tensor_type(var) is not None}

    def op(self, op: Op, descs: list[Any], block: Any) -> list[Any]:
        flow = self._flow
        written = operands.filled_outputs(op)
        # A fused buffer's padding holds anything, so its members are looked at in its place.
        outputs = [
            name
            for name in flow.with_members(written)
            if name in self._dense and name not in flow.members and "float" in (flow.var(name).dtype or "")
        ]
        if op.sub_blocks or op.kind in MARKERS | {Kind.COALESCE} or not outputs:
            return descs
        inputs = flow.with_members(tuple(op.input_names))
        return [*descs, python_op(partial(self._origins.see_op, self._name, op, inputs, outputs), outputs, ())]
