"""Recompute: forward segments run again during backward, in place of keeping their activations."""

from collections.abc import Iterator
from typing import Any

from progdiff.ir.flow import flow_of
from progdiff.ir.kinds import COLLECTIVES, Kind
from progdiff.ir.lineage import lineage_of
from progdiff.ir.names import (
    Origin,
    has_origin,
)
from progdiff.ir.program import Op, Program
from progdiff.strategies.base import Claim, Strategy

RUN_AGAIN = "forward ops run again during backward"


def segments(program: Program) -> list[list[int]]:
    """The recomputed ops, in runs that no gradient op interrupts."""
    flow, copies = flow_of(program), lineage_of(program).original
    runs: list[list[int]] = [[]]
    for position in sorted([*copies, *flow.of_kind(Kind.GRADIENT)] if copies else ()):
        if position not in copies:
            runs.append([])
        elif flow.ops[position].phase != "forward":
            runs[-1].append(position)
    return [run for run in runs if run]


def _repeated_collectives(program: Program) -> Iterator[int]:
    """One that works in place makes no value of its own, so it is known by the recomputed op whose result it takes."""
    flow, original = flow_of(program), lineage_of(program).original
    for position in flow.of_kind(*COLLECTIVES):
        firsts = [original[supplier] for supplier in flow.suppliers(position) if supplier in original]
        if any(flow.ops[user].type == flow.ops[position].type for first in firsts for user in flow.users(first)):
            yield position


class Recompute(Strategy):
    name, order, meta_optimizer = "recompute", 10, "RecomputeOptimizer"
    modes = {"static": (), "pir": (), "eager": ()}

    def claims(self, program: Program) -> Iterator[Claim]:
        flow = flow_of(program)
        for position in lineage_of(program).original:
            yield position, RUN_AGAIN
        for position in flow.of_kind(Kind.SEED):
            # Tensor parallelism seeds dropouts too, from a named generator.
            if not flow.ops[position].attrs.get("rng_name"):
                yield position, "seeds, so that a recomputed dropout draws the same mask"

    def also_claims(self, program: Program) -> Iterator[Claim]:
        flow = flow_of(program)
        for position in _repeated_collectives(program):
            yield position, RUN_AGAIN
        for position in flow.of_kind(Kind.COPY):
            if any(has_origin(name, Origin.OFFLOADED) for name in flow.ops[position].output_names):
                yield position, "checkpoints offloaded to host memory"

    def settings(self, main: Program, startup: Program | None) -> dict[str, Any]:
        return {"segments": len(segments(main)) or None}

    def explains_change(self, aspect: str, subject: str, op: Op) -> bool:
        return op.kind is Kind.DROPOUT and subject in ("seed", "fix_seed")


STRATEGY = Recompute()
