"""Context parallelism: each peer has the whole model and a stretch of the sequence, and attention joins them."""

from collections.abc import Iterator
from typing import Any

from progdiff.ir.flow import flow_of
from progdiff.ir.gradients import gradients_of
from progdiff.ir.kinds import TRANSFERS, Kind
from progdiff.ir.program import Op, Program
from progdiff.ir.traffic import context_exchanges
from progdiff.strategies.base import Claim, Strategy


class ContextParallel(Strategy):
    name, order, aliases, requestable, modes = "context_parallel", 44, ("sep",), False, {"eager": ()}

    def claims(self, program: Program) -> Iterator[Claim]:
        carried = gradients_of(program).carried
        for position in context_exchanges(program):
            if position in carried:
                yield position, "gradients summed over the stretches of the sequence"
            else:
                yield position, "attention's operands exchanged between the stretches of the sequence"

    def settings(self, main: Program, startup: Program | None) -> dict[str, Any]:
        ops = [flow_of(main).ops[at] for at in context_exchanges(main)]
        forward = {op.kind for op in ops if op.phase == "forward"}
        by = (("ring", TRANSFERS), ("all-to-all", {Kind.ALL_TO_ALL}), ("gathering", {Kind.ALL_GATHER}))
        return {"by": next((name for name, kinds in by if not forward.isdisjoint(kinds)), None)}

    def explains_change(self, aspect: str, subject: str, op: Op) -> bool:
        return subject == "shape"


STRATEGY = ContextParallel()
