"""Gradient merge: gradients add up over k steps, and the optimizer runs on the k-th."""

from collections.abc import Iterator
from math import prod
from typing import Any

from progdiff.ir.catalogue import is_namespaced
from progdiff.ir.flow import flow_of
from progdiff.ir.gradients import gradients_of, steps_of_kind
from progdiff.ir.kinds import SYNCS, Kind
from progdiff.ir.names import (
    Origin,
    has_origin,
)
from progdiff.ir.program import Op, Program, derived
from progdiff.ir.schedule import condition_ops, schedules
from progdiff.ir.traffic import is_pipeline_stage
from progdiff.strategies.base import Claim, Strategy
from progdiff.strategies.evidence import accumulation_ops


@derived
def merge_accumulators(program: Program) -> list[str]:
    """The accumulators, unless they are a pipeline's, which sums micro-batches inside one step."""
    flow, gradients = flow_of(program), gradients_of(program)
    if is_pipeline_stage(program) and not any(flow.ops[route.update].block for route in gradients.routes):
        return []
    return list(gradients.accumulators)


class GradientMerge(Strategy):
    name, order, aliases, meta_optimizer = "gradient_merge", 40, ("gm",), "GradientMergeOptimizer"
    state, modes = Origin.MERGE_STATE, {"static": (), "pir": ("k_steps", "avg")}

    def defaults(self, ranks: int) -> dict[str, Any]:
        return {"k_steps": 4}

    def claims(self, program: Program) -> Iterator[Claim]:
        yield from accumulation_ops(program, merge_accumulators(program))

    def also_claims(self, program: Program) -> Iterator[Claim]:
        flow = flow_of(program)
        guards = {guard for update in flow.of_kind(Kind.UPDATE) for guard in flow.guards_of(update)}
        for position in condition_ops(flow, guards):
            yield position, "the step counter and the branch for every k-th step"
        for position in flow.of_kind(*SYNCS):
            if guards.intersection(flow.guards_of(position)):
                yield position, "stream syncs"
        others = flow.persistent.difference(merge_accumulators(program))
        yield from accumulation_ops(program, [name for name in others if has_origin(name, Origin.MERGED)])

    def settings(self, main: Program, startup: Program | None) -> dict[str, Any]:
        flow, route = flow_of(main), gradients_of(main).routes[0]
        branch = gradients_of(main).accumulators[merge_accumulators(main)[0]]
        scales = steps_of_kind(flow, branch.steps, Kind.SCALE)
        if block := flow.ops[route.update].block:
            k_steps = schedules(main, startup)[block].period
        else:  # PIR splits each batch, and only the average tells into how many parts
            share = prod(flow.scale_factor(step) or 0 for step in scales)
            k_steps = round(1 / share) if 1e-9 < share < 1 else None
        return {"k_steps": k_steps, "avg": None if scales else False}

    def explains_change(self, aspect: str, subject: str, op: Op) -> bool:
        if subject == "shape":
            return is_namespaced(op.type)  # in PIR it splits each batch
        return aspect == "fusion" and op.kind is Kind.ALL_REDUCE and op.block != 0


STRATEGY = GradientMerge()
