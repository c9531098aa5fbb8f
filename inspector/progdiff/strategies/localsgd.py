"""LocalSGD: each rank updates alone, and every k steps the ranks average their parameters."""

from collections.abc import Iterator
from typing import Any

from progdiff.ir.flow import flow_of
from progdiff.ir.gradients import averaging_blocks
from progdiff.ir.kinds import Kind
from progdiff.ir.names import (
    Origin,
)
from progdiff.ir.program import Program, derived
from progdiff.ir.schedule import condition_ops, initial_values, schedules
from progdiff.strategies.base import Claim, Strategy


@derived
def _control_ops(program: Program) -> list[int]:
    flow = flow_of(program)
    return condition_ops(flow, {guard for block in averaging_blocks(program) for guard in flow.guards[block]})


def adapts_its_period(program: Program) -> bool:
    """Adaptive LocalSGD computes k from the all-reduced loss."""
    return any(flow_of(program).ops[position].kind is Kind.ALL_REDUCE for position in _control_ops(program))


def averaging_claims(program: Program) -> Iterator[Claim]:
    flow = flow_of(program)
    for position in _control_ops(program):
        yield position, "the step counter and the branches that decide when to average"
    for block, parameters in averaging_blocks(program).items():
        for op in program.blocks[block].ops:
            if block or (op.kind is not Kind.UPDATE and op.phase == "optimize" and parameters & set(op.input_names)):
                yield flow.position[op], "parameters averaged over ranks"


class LocalSgd(Strategy):
    name, order, meta_optimizer, optimizer = "localsgd", 21, "LocalSGDOptimizer", "momentum"
    preserves_training = False
    state, ring_order = Origin.LOCALSGD_STATE, 5

    def defaults(self, ranks: int) -> dict[str, Any]:
        return {"k_steps": 4}

    def claims(self, program: Program) -> Iterator[Claim]:
        if not adapts_its_period(program):
            yield from averaging_claims(program)

    def settings(self, main: Program, startup: Program | None) -> dict[str, Any]:
        periods = [schedules(main, startup)[block].period for block in averaging_blocks(main)]
        begin = initial_values(startup).get("begin_step") if startup else None
        return {"k_steps": next(filter(None, periods), None), "begin_step": begin}


STRATEGY = LocalSgd()
