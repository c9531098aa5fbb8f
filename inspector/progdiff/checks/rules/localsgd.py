"""LocalSGD replaces the per-step all-reduce with an average of every parameter."""

from collections import Counter
from math import isclose

from progdiff.checks.context import Context, RankGroup
from progdiff.checks.findings import ERROR, WARNING
from progdiff.checks.rule import NO_STARTUP, Fault, Reports, Rule
from progdiff.ir import operands
from progdiff.ir.flow import flow_of
from progdiff.ir.kinds import MARKERS, Kind
from progdiff.strategies.localsgd import averaging_blocks

PER_STEP = Fault(
    WARNING,
    "LocalSGD is on, but gradients are still all-reduced on every step",
    "No communication is saved: the averaging only adds to it.",
    "Set strategy.without_graph_optimization = False, which leaves the all-reduce out; or use adaptive_localsgd.",
)
NEVER_AVERAGED = Fault(
    ERROR,
    "A parameter is never averaged over the ranks",
    "Its copies are never brought together again.",
    "Average every parameter.",
)
NOT_THE_MEAN = Fault(
    ERROR,
    "Averaging does not leave a parameter at the mean over ranks",
    "The parameter jumps, or the replicas stay apart, at every averaging.",
    "Compute snapshot - all_reduce(snapshot - parameter) / N.",
)
STALE_SNAPSHOT = Fault(
    WARNING,
    "A snapshot is not refreshed after averaging",
    "The ranks exchange ever larger differences, which costs precision.",
    "Assign the averaged parameter to its snapshot.",
)
NO_SNAPSHOT = Fault(
    ERROR,
    "A parameter's snapshot is {problem} at startup",
    "The first averaging starts from a missing or different snapshot on each rank.",
    "Assign each parameter to its snapshot after the startup broadcast.",
)

#: A tensor as weights on (this rank's parameter, the mean parameter, the snapshot).
_Mix = tuple[float, float, float]
_LOCAL, _MEAN, _SNAPSHOT = (1.0, 0.0, 0.0), (0.0, 1.0, 0.0), (0.0, 0.0, 1.0)


def _evaluate(group: RankGroup, position: int, given: list[_Mix], ranks: float) -> _Mix | None:
    op = group.flow.ops[position]
    (a, b, c), factor = given[0], group.flow.scale_factor(position) if op.kind is Kind.SCALE else None
    if op.kind is Kind.COPY:
        return given[0]
    if factor is not None:
        return a * factor, b * factor, c * factor
    if op.kind in (Kind.ADD, Kind.SUBTRACT) and len(given) == 2:
        sign = 1 if op.kind is Kind.ADD else -1
        return a + sign * given[1][0], b + sign * given[1][1], c + sign * given[1][2]
    if op.kind is Kind.ALL_REDUCE:
        count = {"sum": ranks, "avg": 1}.get(operands.reduction_of(op) or "", 0)
        return 0, (a + b) * count, c * count
    return None


def _ring_size(context: Context, group: RankGroup, positions: list[int]) -> float:
    """As the startup program states it, else as most of the block's 1/N factors do."""
    flow = group.flow
    rings = (operands.ring_of(flow.ops[at]) for at in positions if flow.ops[at].kind is Kind.ALL_REDUCE)
    factors = Counter(flow.scale_factor(at) for at in positions if flow.ops[at].kind is Kind.SCALE)
    usual = next((factor for factor, _ in factors.most_common(1)), None)
    return context.communicators.size(group.rank, next(rings, -1)) or 1 / (usual or 1)


def _is(mix: _Mix | None, wanted: _Mix) -> bool:
    return mix is not None and all(isclose(own, other, abs_tol=1e-4) for own, other in zip(mix, wanted))


def _check_block(context: Context, group: RankGroup, block: int, snapshots: dict[str, str]) -> Reports:
    flow = group.flow
    positions = [flow.position[op] for op in group.main.blocks[block].ops if op.kind not in MARKERS]
    ranks = _ring_size(context, group, positions)
    state: dict[str, _Mix | None] = dict.fromkeys(group.gradients.updated, _LOCAL)
    state.update(dict.fromkeys(snapshots.values(), _SNAPSHOT))
    for position in positions:
        op = flow.ops[position]
        if op.kind is not Kind.UPDATE and (given := [state.get(name) for name in op.input_names]):
            known = [mix for mix in given if mix is not None]
            state.update(
                dict.fromkeys(
                    op.output_names, _evaluate(group, position, known, ranks) if len(known) == len(given) else None
                )
            )
    for route in group.gradients.routes:
        name = route.parameter
        writers = (
            [at for at in flow.writers[name] if flow.ops[at].block == block and at > route.update]
            if name in flow.writers
            else []
        )
        if not any(flow.ops[at].kind is Kind.ALL_REDUCE for at in writers):
            yield NEVER_AVERAGED.at(group.at(*writers, route.update), name)
        elif state[name] is not None and not _is(state[name], _MEAN):
            yield NOT_THE_MEAN.at(group.at(*writers), name)
        elif name in snapshots and state[snapshots[name]] is not None and not _is(state[snapshots[name]], _MEAN):
            differs_by_rank = (state[snapshots[name]] or _MEAN)[0] != 0
            yield (STALE_SNAPSHOT.graded(ERROR) if differs_by_rank else STALE_SNAPSHOT).at(group.at(writers[-1]), name)
        elif state[name] is None and any(other not in state for at in writers for other in flow.ops[at].input_names):
            yield NOT_THE_MEAN.at(group.at(*writers), name)


def check(context: Context) -> Reports:
    for group in context.groups:
        flow, blocks = group.flow, averaging_blocks(group.main)
        if not blocks:
            continue
        for position, parameters in group.gradients.carried.items():
            if not flow.ops[position].block:
                yield PER_STEP.at(group.at(position), parameters[0])
        subtracted = [flow.ops[at].input_names for at in flow.of_kind(Kind.SUBTRACT) if flow.ops[at].block in blocks]
        snapshots = {
            names[1]: names[0]
            for names in subtracted
            if len(names) == 2 and names[1] in group.gradients.updated and names[0] in flow.persistent
        }
        for block in blocks:
            yield from _check_block(context, group, block, snapshots)
        if all(
            group.schedules[block].period is None
            and group.schedules[block].steps is not None
            and len(group.schedules[block].steps or ()) < 2
            for block in blocks
        ):
            yield NEVER_AVERAGED.at(
                group.at(*(flow.guards[block][-1] for block in blocks if block)), min(group.gradients.updated)
            )
        if group.startup is None:
            yield NO_STARTUP
            continue
        writers = flow_of(group.startup).writers
        for parameter, snapshot in snapshots.items():
            if snapshot not in writers:
                yield NO_SNAPSHOT.at(
                    group.at(*flow.consumers[flow.entry[snapshot]][:1]), parameter, problem="never taken"
                )
            elif writers[snapshot][-1] < next(
                (at for at in writers.get(parameter, ()) if flow_of(group.startup).ops[at].kind is Kind.BROADCAST), -1
            ):
                yield NO_SNAPSHOT.at(
                    group.at_startup(writers[snapshot][-1]), parameter, problem="taken before the broadcast"
                )


RULE = Rule("localsgd", check)
