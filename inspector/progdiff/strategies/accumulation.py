"""Accumulation: an eager step runs several forward and backward passes before its one update."""

from collections.abc import Iterator
from typing import Any

from progdiff.ir.flow import flow_of
from progdiff.ir.kinds import Kind
from progdiff.ir.program import BACKWARD, LOSS, Op, Program
from progdiff.ir.traffic import is_pipeline_stage
from progdiff.strategies.base import Claim, Strategy


def _passes(program: Program) -> list[int]:
    """Where each backward pass before the first update begins. A pipeline's micro-batches are the pipeline's."""
    flow = flow_of(program)
    if not program.traits.is_recorded or is_pipeline_stage(program):
        return []
    end = next(iter(flow.of_kind(Kind.UPDATE)), 0)
    return [at for at in range(end) if flow.ops[at].role == BACKWARD | LOSS]


class Accumulation(Strategy):
    name, order, requestable, modes = "accumulation", 41, False, {"eager": ()}

    def claims(self, program: Program) -> Iterator[Claim]:
        flow, passes = flow_of(program), _passes(program)
        if len(passes) < 2:
            return
        # Passes are alike, so the diff may take any of them for the other side's one.
        for position in range(flow.of_kind(Kind.UPDATE)[0]):
            if flow.ops[position].phase in ("forward", "backward"):
                yield position, "the forward and backward passes of further micro-batches"

    def settings(self, main: Program, startup: Program | None) -> dict[str, Any]:
        return {"passes": len(_passes(main))}

    def explains_change(self, aspect: str, subject: str, op: Op) -> bool:
        return subject == "shape" or aspect == "input"


STRATEGY = Accumulation()
