"""Tensor parallelism: layers are split over ranks, which combine their partial results."""

from collections.abc import Iterator
from typing import Any

from progdiff.ir import operands
from progdiff.ir.catalogue import Transfer
from progdiff.ir.flow import Flow, flow_of
from progdiff.ir.gradients import gradients_of
from progdiff.ir.kinds import COLLECTIVES, Kind
from progdiff.ir.program import Op, Program
from progdiff.ir.traffic import model_parallel_rings
from progdiff.strategies.base import Claim, Strategy
from progdiff.strategies.evidence import ring_size, scalar_reductions


def _split_ops(program: Program) -> list[int]:
    flow, rings, carried = flow_of(program), model_parallel_rings(program), gradients_of(program).carried
    return [
        position
        for position in flow.of_kind(Kind.SPLIT_INPUT, Kind.SPLIT_LAYER, *COLLECTIVES)
        if operands.ring_of(flow.ops[position]) in rings and position not in carried
    ]


def _sums_into(flow: Flow, position: int) -> Iterator[int]:
    """The additions and zeros behind a reduced norm, and behind what it is added to."""
    pending = [*flow.suppliers(position), *(at for user in flow.users(position) for at in flow.suppliers(user))]
    seen = {position}
    while pending:
        if (at := pending.pop()) not in seen and flow.ops[at].kind in (Kind.ADD, Kind.CONSTANT):
            seen.add(at)
            pending += flow.suppliers(at)
            yield at


class TensorParallel(Strategy):
    name, order, aliases, meta_optimizer = "tensor_parallel", 46, ("tp",), "TensorParallelOptimizer"
    ring_order, modes = 3, {"static": (), "pir": ("tensor_parallel_degree",)}

    def defaults(self, ranks: int) -> dict[str, Any]:
        return {"tensor_parallel_degree": ranks}

    def claims(self, program: Program) -> Iterator[Claim]:
        for position in _split_ops(program):
            yield position, "split layers' inputs shared and outputs combined"

    def also_claims(self, program: Program) -> Iterator[Claim]:
        flow = flow_of(program)
        if not program.traits.is_recorded:
            return
        for position, op in enumerate(flow.ops):
            if (op.spec.forward or op.spec).kind in (Kind.SPLIT_LAYER, Kind.SPLIT_LOSS):
                yield position, "the split forms of the embedding and the loss"
        for position in scalar_reductions(program):
            for step in (position, *_sums_into(flow, position), *flow.users(position)):
                yield step, "the global norm combined over split weights"

    def explains_absence(self, op: Op) -> bool:
        whole = op.spec.forward or op.spec
        return whole.transfer is Transfer.LOOKUP or whole.is_softmax_loss

    def settings(self, main: Program, startup: Program | None) -> dict[str, Any]:
        return {"tensor_parallel_degree": ring_size(main, startup, _split_ops(main))}

    def explains_change(self, aspect: str, subject: str, op: Op) -> bool:
        return subject == "shape"


STRATEGY = TensorParallel()
