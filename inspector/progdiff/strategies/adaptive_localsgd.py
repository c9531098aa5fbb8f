"""Adaptive LocalSGD: LocalSGD whose period follows the loss and the learning rate."""

from collections.abc import Iterator
from typing import Any

from progdiff.ir.names import (
    Origin,
)
from progdiff.ir.program import Program
from progdiff.ir.schedule import initial_values
from progdiff.strategies.base import Claim, Strategy
from progdiff.strategies.localsgd import adapts_its_period, averaging_claims


class AdaptiveLocalSgd(Strategy):
    name, order, meta_optimizer, optimizer = "adaptive_localsgd", 20, "AdaptiveLocalSGDOptimizer", "momentum"
    preserves_training = False
    state, ring_order = Origin.LOCALSGD_STATE | Origin.ADAPTIVE_STATE, 4

    def defaults(self, ranks: int) -> dict[str, Any]:
        return {"init_k_steps": 4}

    def claims(self, program: Program) -> Iterator[Claim]:
        if adapts_its_period(program):
            yield from averaging_claims(program)

    def settings(self, main: Program, startup: Program | None) -> dict[str, Any]:
        initial = initial_values(startup) if startup else {}
        return {"init_k_steps": initial.get("k_steps"), "begin_step": initial.get("begin_step")}


STRATEGY = AdaptiveLocalSgd()
