"""Ranks that hold different gradients must agree on whether the step overflowed."""

from progdiff.analysis.tally import Tally, read_early
from progdiff.checks.context import Context
from progdiff.checks.findings import ERROR
from progdiff.checks.rule import Fault, Reports, Rule
from progdiff.ir import operands

_EFFECT = "After an overflow, some ranks skip the step and lower the loss scale while others do not."
NOT_REDUCED = Fault(
    ERROR,
    "The overflow flag is not reduced over the ranks that hold different gradients",
    _EFFECT,
    "All-reduce the flag with max over those ranks. Fleet's sharding strategy does so for shards, "
    "stages and split layers; in eager code, fleet.distributed_scaler does.",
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


def check(context: Context) -> Reports:
    readers = {
        group: (reader, flag)
        for group, state in context.states.items()
        for reader, flag in reversed(state.flags.items())
        if not flag.is_incomplete and not group.is_local_sgd
    }
    tally = Tally(context, context.states, {group: flag for group, (_, flag) in readers.items()})
    for group, (reader, flag) in readers.items():
        ops, name = group.flow.ops, next(iter(operands.operand(group.flow.ops[reader], "overflow")), None)
        for position in sorted({at for part in flag.shares for at in part.reductions}):
            if (reduction := operands.reduction_of(ops[position])) not in ("max", "sum"):
                yield WRONG_REDUCTION.at(group.at(position), name, reduction=reduction)
        if early := [part for part in read_early(flag) if not part.reductions]:
            for part in early:
                for reduction_at in [at for at in group.reductions_of.get(part.parameter, ()) if at > part.reader][:1]:
                    yield CHECKED_EARLY.at(group.at(part.reader, reduction_at), part.parameter)
        elif any(not (count and has_all_slices) for _, count, _, has_all_slices in tally.counts(group)):
            yield NOT_REDUCED.at(group.at(reader, *(part.reader for part in flag.shares[-1:])), name)


RULE = Rule("overflow-flag", check)
