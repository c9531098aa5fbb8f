"""Data parallelism: every rank holds the model, and gradients are averaged over ranks."""

from collections.abc import Iterator
from typing import Any

from progdiff.ir.flow import flow_of
from progdiff.ir.gradients import gradients_of, steps_of_kind
from progdiff.ir.kinds import Kind
from progdiff.ir.operands import ring_of
from progdiff.ir.program import Program
from progdiff.ir.traffic import model_parallel_rings
from progdiff.strategies.base import Claim, Strategy
from progdiff.strategies.evidence import ring_size


def gradient_all_reduces(program: Program) -> list[int]:
    flow, carried = flow_of(program), gradients_of(program).carried
    # Peers that divide a sequence sum their gradients too.
    peers = model_parallel_rings(program) if program.traits.is_recorded else set()
    sums = (at for at in flow.of_kind(Kind.ALL_REDUCE) if at in carried and ring_of(flow.ops[at]) not in peers)
    return [at for at in sums if not any(map(flow.ops[at].attrs.get, ("shared_weight", "sep")))]


class DataParallel(Strategy):
    name, order, meta_optimizer, requestable = "data_parallel", 90, "RawProgramOptimizer", False
    ring_order = 6

    def claims(self, program: Program) -> Iterator[Claim]:
        for position in gradient_all_reduces(program):
            yield position, "gradients summed over ranks"

    def also_claims(self, program: Program) -> Iterator[Claim]:
        flow, gradients = flow_of(program), gradients_of(program)
        for position in gradients.seed_steps[1:]:
            yield position, "the loss gradient divided by the number of ranks"
        if program.traits.is_recorded:
            for route in gradients.routes:
                for position in steps_of_kind(flow, route.steps, Kind.SCALE):
                    yield position, "gradients divided by the number of ranks"
        for position in flow.of_kind(Kind.COALESCE, Kind.DEPEND):
            yield position, "buffers for fused all-reduce"

    def settings(self, main: Program, startup: Program | None) -> dict[str, Any]:
        return {"ranks": ring_size(main, startup, gradient_all_reduces(main))}


STRATEGY = DataParallel()
