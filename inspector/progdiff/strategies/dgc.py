"""Deep gradient compression: only the largest entries of each large gradient are exchanged."""

from collections.abc import Iterator
from typing import Any

from progdiff.ir.flow import flow_of
from progdiff.ir.kinds import Kind
from progdiff.ir.program import Op, Program
from progdiff.strategies.base import Claim, Strategy
from progdiff.strategies.evidence import updates_named, users_of_state


class Dgc(Strategy):
    name, order, meta_optimizer, optimizer = "dgc", 55, "DGCOptimizer", "momentum"
    preserves_training = False
    state = r"__g_\w+__|__dgc_"

    def defaults(self, ranks: int) -> dict[str, Any]:
        return {"sparsity": [0.999]}

    def claims(self, program: Program) -> Iterator[Claim]:
        flow = flow_of(program)
        for position in (*flow.of_kind(Kind.COMPRESS), *updates_named(program, "dgc_momentum")):
            yield position, "gradients compressed"
        for position in users_of_state(flow, ["__g_dgc_counter__"]):
            yield position, "its step counter"

    def explains_change(self, aspect: str, subject: str, op: Op) -> bool:
        return op.kind is Kind.UPDATE and any("__dgc_" in name for name in op.input_names)

    def explains_absence(self, op: Op) -> bool:
        return op.kind is Kind.UPDATE


STRATEGY = Dgc()
