"""Pipeline: each rank runs one stage of the model on micro-batches, and hands activations on."""

from collections.abc import Iterator

from progdiff.ir.flow import flow_of
from progdiff.ir.gradients import gradients_of, steps_of_kind
from progdiff.ir.kinds import TRANSFERS, Kind
from progdiff.ir.names import (
    Origin,
)
from progdiff.ir.program import BACKWARD, LOSS, Op, Program
from progdiff.ir.traffic import is_pipeline_stage
from progdiff.strategies.base import Claim, Strategy
from progdiff.strategies.evidence import accumulation_ops, scalar_reductions


class Pipeline(Strategy):
    name, order, aliases, meta_optimizer = "pipeline", 45, ("pp",), "PipelineOptimizer"
    state, ring_order = Origin.PIPELINE_STATE, 1
    modes = {
        "static": ("stages",),
        "pir": ("stages", "accumulate_steps", "schedule_mode"),
        "eager": ("stages", "accumulate_steps", "sync_param", "sync_moment"),
    }

    def claims(self, program: Program) -> Iterator[Claim]:
        for position in flow_of(program).of_kind(*TRANSFERS) if is_pipeline_stage(program) else ():
            yield position, "activations and gradients passed between stages"

    def also_claims(self, program: Program) -> Iterator[Claim]:
        flow, gradients = flow_of(program), gradients_of(program)
        yield from accumulation_ops(program, gradients.accumulators)
        for branch in gradients.accumulators.values():
            for position in steps_of_kind(flow, branch.steps, Kind.CAST):
                yield position, "gradients added to accumulators"
        for position in flow.of_kind(Kind.FEED):
            yield position, "micro-batches read"
        for position in flow.of_kind(Kind.KEEP_ALIVE):
            yield position, "sent tensors kept alive"
        for position in scalar_reductions(program):
            yield position, "the overflow flag or global norm combined over stages"
        for position in flow.of_kind(Kind.ALL_REDUCE, Kind.BROADCAST):
            if flow.ops[position].attrs.get("shared_weight"):
                yield position, "a weight shared by stages kept in step"

    def explains_change(self, aspect: str, subject: str, op: Op) -> bool:
        # Micro-batches change every activation's shape, and the loss gradient's constant.
        return subject in ("op_device", "shape", "chunk_id") or op.role == BACKWARD | LOSS

    def explains_absence(self, op: Op) -> bool:
        return True


STRATEGY = Pipeline()
