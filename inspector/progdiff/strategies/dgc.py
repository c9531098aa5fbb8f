"""Deep gradient compression: only the largest entries of each large gradient are exchanged."""

from collections.abc import Iterator
from typing import Any

from progdiff.ir.flow import flow_of
from progdiff.ir.kinds import Kind
from progdiff.ir.names import (
    DGC_COUNTER,
    Origin,
    has_origin,
)
from progdiff.ir.program import Op, Program
from progdiff.strategies.base import Claim, Strategy
from progdiff.strategies.evidence import updates_of, users_of_state


class Dgc(Strategy):
    name, order, meta_optimizer, optimizer = "dgc", 55, "DGCOptimizer", "momentum"
    preserves_training = False
    state = Origin.DGC_STATE

    def defaults(self, ranks: int) -> dict[str, Any]:
        return {"sparsity": [0.999]}

    def claims(self, program: Program) -> Iterator[Claim]:
        flow = flow_of(program)
        for position in (*flow.of_kind(Kind.COMPRESS), *updates_of(program, self.name)):
            yield position, "gradients compressed"
        for position in users_of_state(flow, [DGC_COUNTER]):
            yield position, "its step counter"

    def explains_change(self, aspect: str, subject: str, op: Op) -> bool:
        return op.kind is Kind.UPDATE and any(has_origin(name, Origin.DGC_STATE) for name in op.input_names)

    def explains_absence(self, op: Op) -> bool:
        return op.kind is Kind.UPDATE


STRATEGY = Dgc()
