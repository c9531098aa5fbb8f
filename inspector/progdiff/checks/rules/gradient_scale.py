"""The constant factors between the loss and each update must make the gradient an average."""

from collections import Counter
from math import isclose

from progdiff.checks import replicas
from progdiff.checks.context import Context, RankGroup
from progdiff.checks.findings import ERROR, NOTE
from progdiff.checks.rule import NO_STARTUP, Fault, Reports, Rule
from progdiff.ir import operands
from progdiff.ir.gradients import Branch, Route, steps_of_kind
from progdiff.ir.kinds import Kind
from progdiff.ir.schedule import initial_values

UNLIKE_SIBLINGS = Fault(
    ERROR,
    "A gradient is scaled by {own:.4g} where the others are scaled by {usual:.4g}",
    "This parameter trains at another rate than the rest.",
    "Give every gradient the same 1/N and 1/k factors.",
)
UNLIKE_RANKS = Fault(
    ERROR,
    "The loss gradient starts at {own:.4g} here and at {usual:.4g} on rank {other}",
    "The ranks' batches are weighted unequally.",
    "Build every rank with the same degrees and settings.",
)
NOT_AN_AVERAGE = Fault(
    ERROR,
    "Gradients reach the optimizer at {net:.4g} times their average",
    "The effective learning rate and any clipping threshold are off by that factor.",
    "Scale the loss gradient by 1/N for N ranks, and merged gradients by 1/k. If you chose "
    "scale_strategy='sum' on purpose, ignore this rule.",
)
SUMMED = Fault(
    NOTE,
    "Gradients are summed over {steps} merged steps, not averaged",
    "That is right only if avg=False was meant.",
    "Set avg=True in gradient_merge_configs for an average.",
)
UNSCALED_WRONGLY = Fault(
    ERROR,
    "The loss is scaled for AMP, but a gradient is unscaled {times}",
    "The update is off by the loss scale.",
    "Pass every gradient through check_finite_and_unscale exactly once.",
)
_TOLERANCE = 1e-3


def _scale_ops(group: RankGroup, route: Route, branch: Branch) -> list[int]:
    return [*steps_of_kind(group.flow, branch.steps, Kind.SCALE)[::-1], route.update]


def _ranks_summed(context: Context, group: RankGroup, branch: Branch) -> int | None:
    """Over how many batches of other ranks the branch is summed; None if a ring's size is not stated."""
    sizes: dict[object, int | None] = {}
    for position in replicas.reductions_on(group, branch):
        op = group.flow.ops[position]
        if operands.ring_of(op) not in group.split_rings and operands.reduction_of(op) == "sum":
            members = replicas.members_of(context, group.rank, operands.ring_of(op))
            sizes[members] = context.communicators.size(group.rank, operands.ring_of(op))
    total = 1
    for size in sizes.values():
        if size is None:
            return None
        total *= size
    return total


def _check_net(context: Context, group: RankGroup, route: Route, branch: Branch) -> Reports:
    seed, reduced = group.gradients.seed_factor, replicas.reductions_on(group, branch)
    chosen = context.setting("data_parallel", "gradient_scale_configs.scale_strategy") not in (None, "avg")
    if seed is None or branch.factor is None or chosen or not (reduced or branch.accumulator):
        return
    ranks = _ranks_summed(context, group, branch)
    schedule = group.schedules[group.flow.ops[route.update].block]
    steps = schedule.period if branch.accumulator else 1
    if group.runs_by_role:
        given = context.setting("pipeline", "accumulate_steps")
        steps = given if isinstance(given, int) else None
    if ranks is None or steps is None or (group.startup is None and branch.accumulator and not group.runs_by_role):
        if group.startup is None:
            yield NO_STARTUP
        return
    net = seed * branch.factor * ranks * steps
    if isclose(net, 1, rel_tol=_TOLERANCE) or (
        not reduced and isclose(branch.factor * steps, 1, rel_tol=_TOLERANCE) and not group.runs_by_role
    ):
        return
    unaveraged = steps > 1 and branch.factor == 1 and isclose(net, steps, rel_tol=_TOLERANCE) and not group.runs_by_role
    seed_is_right = isclose(seed * ranks, 1, rel_tol=_TOLERANCE) and not group.runs_by_role
    culprits = _scale_ops(group, route, branch) if seed_is_right else [*group.gradients.seed_steps[::-1], route.update]
    if not unaveraged or context.setting("gradient_merge", "avg") is True:
        yield NOT_AN_AVERAGE.at(group.at(*culprits), route.parameter, net=net)
    elif context.setting("gradient_merge", "avg") is None:
        yield SUMMED.at(group.at(route.update), route.parameter, steps=steps)


def _check_unscaling(group: RankGroup, branches: list[tuple[Route, Branch]]) -> Reports:
    gradients = group.gradients
    unscalings = [[step for step in branch.steps if gradients.unscales(step)] for _, branch in branches]
    scaling = gradients.loss_scaling
    start = initial_values(group.startup).get(scaling[1]) if group.startup and scaling else None
    if any(unscalings) or start not in (None, 1) or group.flow.of_kind(Kind.LOSS_SCALE_UPDATE):
        for (route, _), found in zip(branches, unscalings):
            if len(found) != 1:
                times = "twice" if found else "nowhere"
                yield UNSCALED_WRONGLY.at(group.at(*found[::-1], route.update), route.parameter, times=times)


def check(context: Context) -> Reports:
    seeded = [group for group in context.groups if group.gradients.seed_factor is not None]
    for group in seeded[1:]:
        own, usual = group.gradients.seed_factor or 0, seeded[0].gradients.seed_factor or 0
        if not isclose(own, usual, rel_tol=_TOLERANCE):
            places = [place for found in (group, seeded[0]) for place in found.at(*found.gradients.seed_steps[::-1])]
            yield UNLIKE_RANKS.at(places, own=own, usual=usual, other=seeded[0].rank)
    for group in context.groups:
        ops = group.flow.ops
        branches = [
            (route, branch)
            for route in group.gradients.routes
            for branch in route.branches
            if branch.factor is not None
            and branch.source >= 0
            and ops[branch.source].kind not in (Kind.CONSTANT, Kind.FILL, Kind.COALESCE)
        ]
        if not branches:
            continue
        usual = Counter(branch.factor or 0 for _, branch in branches).most_common(1)[0][0]
        checked: set[object] = set()
        for route, branch in branches:
            if not isclose(branch.factor or 0, usual, rel_tol=_TOLERANCE):
                yield UNLIKE_SIBLINGS.at(
                    group.at(*_scale_ops(group, route, branch)), route.parameter, own=branch.factor, usual=usual
                )
                continue
            way = (
                ops[route.update].block,
                bool(branch.accumulator),
                *(operands.ring_of(ops[at]) for at in replicas.reductions_on(group, branch)),
            )
            if way not in checked:
                reports = list(_check_net(context, group, route, branch))
                yield from reports
                if not reports:
                    checked.add(way)
        yield from _check_unscaling(group, branches)


RULE = Rule("gradient-scale", check)
