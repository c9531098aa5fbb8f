"""Shows every result of a static program to the search for the first NaN."""

from functools import partial
from typing import Any

from progdiff.ir import operands
from progdiff.ir.flow import flow_of
from progdiff.ir.kinds import MARKERS, Kind
from progdiff.ir.program import Op, Program
from progdiff.worker.origins import Origins
from progdiff.worker.static.rewriting import Rewrite, python_op, tensor_type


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
