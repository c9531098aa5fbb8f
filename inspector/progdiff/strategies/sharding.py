"""Sharding: each rank keeps and updates a share of the parameters, and borrows the rest."""

from collections.abc import Iterator
from typing import Any

from progdiff.ir.catalogue import Transfer
from progdiff.ir.flow import flow_of
from progdiff.ir.gradients import gradients_of
from progdiff.ir.kinds import Kind
from progdiff.ir.names import (
    is_borrowed,
)
from progdiff.ir.program import BACKWARD, LOSS, Op, Program
from progdiff.strategies.base import Claim, Strategy
from progdiff.strategies.evidence import ring_size, scalar_reductions


def _reductions(program: Program) -> list[int]:
    flow, carried = flow_of(program), gradients_of(program).carried
    return [at for at in flow.of_kind(Kind.REDUCE, Kind.REDUCE_SCATTER) if at in carried]


def _gathers(program: Program) -> Iterator[int]:
    """Where every parameter is sliced, a layer's are gathered just before it runs."""
    flow = flow_of(program)
    for gather in flow.of_kind(Kind.ALL_GATHER):
        slices = [at for at in flow.users(gather) if flow.ops[at].spec.transfer is Transfer.SLICE]
        filled = [name for at in slices for copy in flow.users(at) for name in flow.ops[copy].output_names]
        if flow.ops[gather].phase != "optimize" and any(flow.var(name).parameter for name in filled):
            yield gather


class Sharding(Strategy):
    name, order, meta_optimizer = "sharding", 35, "ShardingOptimizer"
    ring_order, modes = 2, {"static": (), "pir": ("sharding_degree", "stage")}

    def defaults(self, ranks: int) -> dict[str, Any]:
        return {"sharding_degree": ranks}

    def claims(self, program: Program) -> Iterator[Claim]:
        flow = flow_of(program)
        for position in _reductions(program):
            yield position, "gradients reduced to the rank that owns the parameter"
        for position in _gathers(program):
            yield position, "parameters gathered from their slices"
        for name, writers in flow.writers.items():
            if is_borrowed(name) and flow.ops[writers[0]].kind is Kind.CONSTANT:
                yield writers[0], "room for other ranks' parameters"

    def also_claims(self, program: Program) -> Iterator[Claim]:
        flow = flow_of(program)
        for position in flow.of_kind(Kind.BROADCAST, Kind.ALL_GATHER):
            if flow.ops[position].kind is Kind.BROADCAST or flow.ops[position].phase == "optimize":
                yield position, "parameters sent from the rank that owns them"
        for position in scalar_reductions(program):
            yield position, "the overflow flag or global norm combined over shards"

    def settings(self, main: Program, startup: Program | None) -> dict[str, Any]:
        return {"sharding_degree": ring_size(main, startup, _reductions(main))}

    def explains_change(self, aspect: str, subject: str, op: Op) -> bool:
        return op.role == BACKWARD | LOSS or (
            aspect == "input" and op.kind in (Kind.UNSCALE, Kind.LOSS_SCALE_UPDATE, Kind.ADD)
        )

    def explains_absence(self, op: Op) -> bool:
        return op.phase == "optimize" or op.kind is Kind.CAST

    def is_expected(self, settings: dict[str, Any]) -> bool:
        # With one shard, the switch only carries pipeline, tensor or data parallelism.
        return bool(settings.get("sharding_degree") != 1)


STRATEGY = Sharding()
