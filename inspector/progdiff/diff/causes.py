"""Which strategy a difference is due to. Where nothing shows it, the answer is None."""

from collections.abc import Iterable

from progdiff.diff.fingerprint import Side
from progdiff.diff.result import Change
from progdiff.ir.kinds import Kind
from progdiff.ir.program import Op
from progdiff.strategies.base import Strategy
from progdiff.strategies.registry import all_strategies


class Causes:
    def __init__(self, a: Side, b: Side, only_a: set[str], only_b: set[str], alike: set[str]) -> None:
        """`only_a` and `only_b` are the strategies that one side has and the other lacks or sets differently.

        Those that are `alike` on both sides are never a cause.
        """
        self.a, self.b, self._alike = a, b, alike
        self._differing = only_a | only_b
        self._only: dict[Side, list[Strategy]] = {
            side: [strategy for name, strategy in all_strategies().items() if name in names]
            for side, names in ((a, only_a), (b, only_b))
        }

    def _best_claim(self, side: Side, position: int) -> tuple[str, str] | None:
        claims = {name: why for name, why in side.marks.claims.get(position, {}).items() if name not in self._alike}
        name = next((name for name in claims if name in self._differing), next(iter(claims), None))
        return None if name is None else (name, claims[name])

    def of_inserted(self, side: Side, positions: Iterable[int]) -> str | None:
        names = [claim[0] for position in positions if (claim := self._best_claim(side, position))]
        return next((name for name in names if name in self._differing), next(iter(names), None))

    def of_lone_op(self, side: Side, position: int) -> tuple[str | None, str]:
        """The cause and purpose of an op that only `side` has."""
        claim = self._best_claim(side, position)
        if claim is not None and claim[0] in self._differing:
            return claim
        op, other = side.flow.ops[position], self.b if side is self.a else self.a
        for strategy in self._only[other]:
            if strategy.name not in side.marks.strategies and self._would_remove(strategy, side, op):
                return strategy.name, "ops that it replaces, or leaves to another rank"
        return claim or (None, "")

    @staticmethod
    def _would_remove(strategy: Strategy, side: Side, op: Op) -> bool:
        if side.program.name == "startup":
            return strategy.name in ("sharding", "pipeline") and op.kind in (Kind.CONSTANT, Kind.RANDOM, Kind.PUBLISH)
        users = side.flow.users(side.flow.position[op]) if op.kind is Kind.CONSTANT else []
        return strategy.explains_absence(side.flow.ops[users[0]] if users else op)

    def _explaining(self, aspect: str, subject: str, op_a: Op, op_b: Op) -> str | None:
        candidates = [
            strategy
            for side, other, op in ((self.b, self.a, op_b), (self.a, self.b, op_a))
            for strategy in self._only[side]
            if strategy.explains_change(aspect, subject, op)
            and (aspect == "fusion" or strategy.name not in other.marks.strategies)
        ]
        return min(candidates, key=lambda strategy: strategy.order).name if candidates else None

    def of_fusion(self, op_a: Op, op_b: Op) -> str | None:
        return self._explaining("fusion", "", op_a, op_b)

    def explain(self, change: Change, in_a: int, in_b: int) -> Change:
        if change.cause is not None:
            return change
        cause = self._explaining(change.aspect, change.subject, self.a.flow.ops[in_a], self.b.flow.ops[in_b])
        if cause is None and in_a in self.a.marks.claims:
            cause = self.of_inserted(self.b, [in_b])  # a strategy's own op, set differently
        return change._replace(cause=cause)
