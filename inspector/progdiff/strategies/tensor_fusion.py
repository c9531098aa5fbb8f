"""Tensor fusion: parameters live in a few aligned buffers, which the optimizer updates whole."""

from collections.abc import Iterator
from typing import Any

from progdiff.ir import operands
from progdiff.ir.flow import flow_of
from progdiff.ir.kinds import Kind
from progdiff.ir.program import Op, Program
from progdiff.strategies.base import Claim, Strategy


def _updated_buffers(program: Program) -> set[str]:
    flow = flow_of(program)
    updated = {name for at in flow.of_kind(Kind.UPDATE) for name in operands.updated_parameters(flow.ops[at])}
    return updated & flow.members.keys()


class TensorFusion(Strategy):
    name, order = "tensor_fusion", 60
    modes = {"eager": ("fuse_before_cast",)}

    def claims(self, program: Program) -> Iterator[Claim]:
        for buffer in _updated_buffers(program):
            yield flow_of(program).writers[buffer][0], "buffers that hold parameters or their gradients"

    def also_claims(self, program: Program) -> Iterator[Claim]:
        flow = flow_of(program)
        for position in flow.of_kind(Kind.COALESCE):
            yield position, "buffers that hold parameters or their gradients"
        for name in flow.buffer_of:
            for position in flow.writers[name]:
                if flow.ops[position].kind is Kind.ADD and flow.works_in_place(position):
                    yield position, "gradients added into their buffer"

    def settings(self, main: Program, startup: Program | None) -> dict[str, Any]:
        return {"buffers": len(_updated_buffers(main))}

    def explains_change(self, aspect: str, subject: str, op: Op) -> bool:
        return aspect == "fusion" or op.phase == "optimize"

    def explains_absence(self, op: Op) -> bool:
        return op.phase == "optimize"


STRATEGY = TensorFusion()
