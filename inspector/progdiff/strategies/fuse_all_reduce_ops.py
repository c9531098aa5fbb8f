"""Fused all-reduce: gradients share buffers, and each buffer is all-reduced at once."""

from collections.abc import Iterator
from typing import Any

from progdiff.ir import operands
from progdiff.ir.flow import flow_of
from progdiff.ir.kinds import REDUCTIONS, Kind
from progdiff.ir.program import Op, Program
from progdiff.strategies.base import Claim, Strategy


def _reduced_buffers(program: Program) -> set[str]:
    flow = flow_of(program)
    return {
        name for at in flow.of_kind(*REDUCTIONS) for name in operands.data_inputs(flow.ops[at])
    } & flow.members.keys()


class FuseAllReduce(Strategy):
    name, order = "fuse_all_reduce_ops", 80

    def claims(self, program: Program) -> Iterator[Claim]:
        flow = flow_of(program)
        for buffer in _reduced_buffers(program) if program.traits.has_stable_names else ():
            yield flow.writers[buffer][0], "buffers for fused all-reduce"

    def also_claims(self, program: Program) -> Iterator[Claim]:
        for position in flow_of(program).of_kind(Kind.DEPEND):
            yield position, "gradients made to wait for their buffer"

    def settings(self, main: Program, startup: Program | None) -> dict[str, Any]:
        return {"buffers": len(_reduced_buffers(main))}

    def explains_change(self, aspect: str, subject: str, op: Op) -> bool:
        return aspect == "fusion" and op.kind in REDUCTIONS


STRATEGY = FuseAllReduce()
