"""Ranks that hold different gradients must agree on whether the step overflowed."""

from progdiff.checks import replicas, scalars
from progdiff.checks.context import Context, RankGroup
from progdiff.checks.findings import ERROR
from progdiff.checks.rule import Fault, Reports, Rule
from progdiff.ir import operands
from progdiff.ir.kinds import Kind
from progdiff.strategies.localsgd import averaging_blocks

_EFFECT = "After an overflow, some ranks skip the step and lower the loss scale while others do not."
NOT_REDUCED = Fault(
    ERROR,
    "The overflow flag is not reduced over the ranks that hold different gradients",
    _EFFECT,
    "All-reduce the flag with max over those ranks. Fleet's sharding strategy does so for shards, "
    "stages and split layers.",
)
WRONG_REDUCTION = Fault(
    ERROR,
    "The overflow flag is combined with {reduction}",
    "An overflow on one rank is ignored, and its NaNs are applied.",
    "Use max.",
)
CHECKED_EARLY = Fault(
    ERROR,
    "Gradients are checked for overflow before they are synchronised, and the flag is not reduced",
    _EFFECT,
    "Check after the all-reduce, or all-reduce the flag with max.",
)


def _flag_readers(group: RankGroup) -> list[tuple[int, str]]:
    flow = group.flow
    readers = flow.of_kind(Kind.LOSS_SCALE_UPDATE) + flow.of_kind(Kind.UPDATE)[:1]
    flags = [(at, operands.operand(flow.ops[at], "FoundInfinite", "SkipUpdate")) for at in readers]
    flags += [(at, operands.operand(flow.ops[at], "1")) for at in flow.of_kind(Kind.LOSS_SCALE_UPDATE)]
    return [(at, names[0]) for at, names in flags if names]


def check(context: Context) -> Reports:
    rings: dict[RankGroup, frozenset[int]] = {}
    weakest: dict[RankGroup, tuple[int, str]] = {}
    for group in context.groups:
        for reader, flag in _flag_readers(group):
            summary = scalars.summarise(group, flag, reader, Kind.UNSCALE)
            if summary.received or not summary.leaves or averaging_blocks(group.main):
                continue
            own = frozenset.intersection(*summary.leaves.values())
            if group not in rings or own < rings[group]:
                rings[group], weakest[group] = own, (reader, flag)
            for position in summary.reductions:
                if (reduction := operands.reduction_of(group.flow.ops[position])) not in ("max", "sum"):
                    yield WRONG_REDUCTION.at(group.at(position), flag, reduction=reduction)
            for route in group.gradients.routes if not own else ():
                for branch in route.branches:
                    checks, reductions = (
                        [at for at in branch.steps if at in summary.leaves],
                        replicas.reductions_on(group, branch),
                    )
                    if checks and reductions and checks[-1] < reductions[0]:
                        yield CHECKED_EARLY.at(group.at(checks[-1], reductions[0]), route.parameter)
    if rings and not scalars.covers_different_gradients(context, rings):
        for group, (reader, flag) in weakest.items():
            if len(rings[group]) == min(map(len, rings.values())):
                yield NOT_REDUCED.at(group.at(reader, *group.flow.of_kind(Kind.UNSCALE)[-1:]), flag)


RULE = Rule("overflow-flag", check)
