"""LAMB: Adam's update is replaced by one with a trust ratio for each layer."""

from collections.abc import Iterator

from progdiff.ir.kinds import Kind
from progdiff.ir.program import Op, Program
from progdiff.strategies.base import Claim, Strategy
from progdiff.strategies.evidence import updates_of


class Lamb(Strategy):
    name, order, meta_optimizer, optimizer = "lamb", 56, "LambOptimizer", "adam"
    preserves_training = False

    def claims(self, program: Program) -> Iterator[Claim]:
        for position in updates_of(program, self.name):
            yield position, "updates with a trust ratio for each layer"

    def explains_absence(self, op: Op) -> bool:
        return op.kind is Kind.UPDATE


STRATEGY = Lamb()
