"""LAMB: Adam's update is replaced by one with a trust ratio for each layer."""

from collections.abc import Iterator

from progdiff.ir.kinds import Kind
from progdiff.ir.program import Op, Program
from progdiff.strategies.base import Claim, Strategy
from progdiff.strategies.evidence import updates_named


class Lamb(Strategy):
    name, order, meta_optimizer, optimizer = "lamb", 56, "LambOptimizer", "adam"
    preserves_training = False
    update = "lamb"

    def claims(self, program: Program) -> Iterator[Claim]:
        for position in updates_named(program, self.update):
            yield position, "updates with a trust ratio for each layer"

    def explains_absence(self, op: Op) -> bool:
        return op.kind is Kind.UPDATE


STRATEGY = Lamb()
