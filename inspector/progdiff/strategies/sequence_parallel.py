"""Sequence parallelism: between split layers, each tensor-parallel peer keeps its own stretch of the sequence."""

from collections.abc import Iterator

from progdiff.ir import operands
from progdiff.ir.flow import flow_of
from progdiff.ir.gradients import gradients_of
from progdiff.ir.kinds import Kind
from progdiff.ir.program import Op, Program
from progdiff.ir.traffic import model_parallel_rings
from progdiff.strategies.base import Claim, Strategy


class SequenceParallel(Strategy):
    name, order, requestable, modes = "sequence_parallel", 45, False, {"eager": ()}

    def claims(self, program: Program) -> Iterator[Claim]:
        flow = flow_of(program)
        scatters = [at for at in flow.of_kind(Kind.REDUCE_SCATTER) if flow.ops[at].phase == "forward"]
        rings = {operands.ring_of(flow.ops[at]) for at in scatters} if program.traits.is_recorded else set()
        for position in flow.of_kind(Kind.REDUCE_SCATTER, Kind.ALL_GATHER):
            if operands.ring_of(flow.ops[position]) in rings:
                yield position, "the sequence gathered before split layers and scattered after them"

    def also_claims(self, program: Program) -> Iterator[Claim]:
        flow, rings = flow_of(program), model_parallel_rings(program)
        for position in gradients_of(program).carried.keys() & flow.of_kind(Kind.ALL_REDUCE):
            if operands.ring_of(flow.ops[position]) in rings:
                yield position, "gradients summed over the stretches of the sequence"

    def explains_change(self, aspect: str, subject: str, op: Op) -> bool:
        return subject == "shape"


STRATEGY = SequenceParallel()
