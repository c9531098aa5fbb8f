"""Ranks that hold the same parameter must combine its gradient before they apply it."""

from progdiff.checks import replicas
from progdiff.checks.context import Context, RankGroup
from progdiff.checks.findings import ERROR, WARNING
from progdiff.checks.rule import GRAPH_EXECUTOR, Fault, Reports, Rule, Skipped
from progdiff.ir import operands
from progdiff.ir.flow import flow_of
from progdiff.ir.gradients import Route
from progdiff.ir.run import RunRecord
from progdiff.ir.traffic import messages_of
from progdiff.strategies.fp16_allreduce import round_trips
from progdiff.strategies.localsgd import averaging_blocks

_DRIFT = "Each rank trains on its own gradient, so the replicas drift apart."
NEVER = Fault(
    ERROR,
    "Gradients are never synchronised across ranks",
    _DRIFT,
    "Fleet applied no strategy that all-reduces these gradients. Switch off the one that displaced data parallelism "
    "(`progdiff run` names it), or restore the all-reduce.",
)
UNUSED = Fault(
    ERROR,
    "The update does not use the synchronised gradient",
    _DRIFT,
    "Put the all-reduce before the update, and make the update read its result.",
)
SHARED_WEIGHT = Fault(
    ERROR,
    "A weight shared by pipeline stages has no gradient sync between them",
    "Each stage updates its copy with part of the gradient, so the copies drift apart.",
    "All-reduce this gradient over the stages that share the weight, or give each stage a weight of its own.",
)
POINTLESS_CAST = Fault(
    WARNING,
    "Gradients are cast for an fp16 all-reduce, but no all-reduce follows",
    "On more than one rank, the replicas drift apart.",
    "Switch fp16_allreduce off.",
)


def _broadcast_as_a_replica(context: Context, group: RankGroup, parameter: str) -> bool:
    if group.startup is None:
        return False
    ops = flow_of(group.startup).ops
    rings = {operands.ring_of(ops[at]) for at in replicas.broadcasts(group.startup).get(parameter, ())}
    return any((context.communicators.size(group.rank, ring) or 0) > 1 for ring in rings - group.split_rings)


def _lacks_sync(context: Context, group: RankGroup, route: Route, joined: dict[object, bool]) -> bool:
    own = replicas.synchronising_rings(group.main)[route.parameter]
    if len(own) < replicas.usual_reduction_count(group.main) and not (
        own == frozenset() and group.split_rings and group.main.dialect != "desc"
    ):
        return True
    rings = {
        holder: replicas.synchronising_rings(holder.main).get(route.parameter, frozenset()) | holder.split_rings
        for holder in context.holders[route.parameter]
    }
    key = tuple(rings.items())
    if key not in joined:
        joined[key] = replicas.are_joined(context, dict(rings))
    if not joined[key]:
        # Blame the ranks that lack a reduction which another has.
        return len(rings[group]) == min(map(len, rings.values()))
    return not own and _broadcast_as_a_replica(context, group, route.parameter)


def _not_checkable(context: Context, group: RankGroup) -> Skipped | None:
    silent = not any(messages_of(other.main) for other in context.groups)
    if group.uses_graph_executor or (silent and group.startup is None and group.main.legacy):
        return GRAPH_EXECUTOR
    if silent and group.startup is None and group.main.legacy is None:
        return Skipped("no startup program, and the dump does not say which Paddle wrote it")
    if silent and group.main.dialect == "pir" and len(context.mains) > 1:
        return Skipped("the PIR programs hold no communication, and do not say whether their data is sharded")
    return None


def check(context: Context) -> Reports:
    joined: dict[object, bool] = {}
    for group in context.groups:
        if not group.gradients.routes or averaging_blocks(group.main):
            continue
        if skipped := _not_checkable(context, group):
            yield skipped
            continue
        if len(context.mains) == 1 and not group.gradients.carried:
            yield Skipped("only one rank's dump is here, and one process needs no all-reduce")
        for route in group.gradients.routes:
            elsewhere = replicas.reductions_by_parameter(group.main).get(route.parameter, [])
            if not all(branch.understood for branch in route.branches):
                yield Skipped("some gradients pass through ops whose effect is unknown")
            elif _lacks_sync(context, group, route, joined):
                stages = {frozenset(holder.gradients.computed) for holder in context.holders[route.parameter]}
                if unused := [at for at in elsewhere if at not in route.steps]:
                    if unused[0] > min((branch.source for branch in route.branches), default=0):  # else: early-sync
                        yield UNUSED.at(group.at(route.update, unused[0]), route.parameter)
                else:
                    fault = SHARED_WEIGHT if group.is_stage and len(stages) > 1 else NEVER
                    yield fault.at(group.at(route.update), route.parameter)
            elif not elsewhere and not round_trips(group.main).isdisjoint(route.steps):
                yield POINTLESS_CAST.at(group.at(route.update), route.parameter)


def _stayed_equal(run: RunRecord, parameter: str | None) -> bool:
    """Copies that take different batches, move, and still stay equal are kept in step somehow."""
    measured, ranks = run.get("measured", {}), run.get("ranks", ())
    losses = {tuple(rank["loss"]) for rank in ranks if rank.get("loss")}
    return len(losses) > 1 and parameter in measured.get("equal_throughout", ())


RULE = Rule("gradient-not-synchronised", check, is_refuted=_stayed_equal)
