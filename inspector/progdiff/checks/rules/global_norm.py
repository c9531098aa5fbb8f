"""The global norm for clipping counts every gradient of the whole model exactly once."""

from progdiff.analysis.assume.loss import is_close
from progdiff.analysis.domain import Summary
from progdiff.analysis.ranks import RankGroup
from progdiff.analysis.tally import Tally, read_early
from progdiff.checks.context import Context
from progdiff.checks.findings import ERROR
from progdiff.checks.rule import Fault, Reports, Rule, Skipped
from progdiff.ir import operands

NOT_REDUCED = Fault(
    ERROR,
    "The global norm is not reduced over the ranks that hold different gradients",
    "Each rank clips by the norm of its own part, which is too small and differs between ranks.",
    "All-reduce the sum of squares before the square root. Fleet's sharding strategy does so for "
    "shards, stages and split layers; in eager code, fleet.distributed_optimizer does for the optimizer's grad_clip.",
)
COUNTED_REPEATEDLY = Fault(
    ERROR,
    "The global norm counts replicated gradients once for every rank",
    "The norm is too large, so gradients are clipped too hard.",
    "Leave replicated gradients out of the all-reduced sum on all ranks but one.",
)
WRONG_REDUCTION = Fault(
    ERROR,
    "The squared norms are combined with {reduction}, not summed",
    "Gradients are clipped by the wrong norm.",
    "Use a sum.",
)
TAKEN_EARLY = Fault(
    ERROR,
    "The global norm is taken before the gradients are synchronised",
    "Each rank clips by another norm, so the replicas drift apart.",
    "Compute the norm after the all-reduce.",
)

LEFT_OUT = Fault(
    ERROR,
    "The global norm leaves out some ranks' parts of the gradients that it clips",
    "The norm is too small, so gradients are clipped too little.",
    "Let every rank add the squares of its split gradients. For Fleet's sharding with mp_degree, set is_distributed on "
    "those gradients.",
)


def _check_norm(context: Context, norms: dict[RankGroup, tuple[int, Summary]]) -> Reports:
    """`norms` has one norm of the job as each group computes it."""
    tally = Tally(context, context.states, {group: summary for group, (_, summary) in norms.items()})
    clipped = {
        term.owner or update.parameter  # the update may be of a slice
        for group, (root, _) in norms.items()
        for update in context.states[group].updates
        for term in update.terms
        if term.clipped_by == root
    }
    counted = {part.parameter for _, summary in norms.values() for part in summary.shares}
    if len(counted) < 2 or not clipped:
        return  # a tensor's own norm, or one that is only logged
    for group, (root, summary) in norms.items():
        reductions = sorted({at for part in summary.shares for at in part.reductions})
        wrong = [at for at in reductions if operands.reduction_of(group.flow.ops[at]) != "sum"]
        if early := read_early(summary):
            if any(group.reductions_of.get(part.parameter, [-1])[-1] > part.reader for part in early):
                yield TAKEN_EARLY.at(group.at(early[0].reader, root), early[0].parameter)
            continue
        if wrong:
            yield WRONG_REDUCTION.at(group.at(*wrong), reduction=operands.reduction_of(group.flow.ops[wrong[0]]))
            continue
        for parameter, count, wanted, has_all_slices in tally.counts(group):
            if count > wanted and not is_close(count, wanted):
                yield COUNTED_REPEATEDLY.at(group.at(*reductions[::-1], root), parameter)
            elif not (has_all_slices and is_close(count, wanted)):
                is_reduced = (
                    has_all_slices
                    and count
                    and any(part.reductions for _, norm in norms.values() for part in norm.shares)
                )
                yield (LEFT_OUT if is_reduced else NOT_REDUCED).at(group.at(root, *reductions), parameter)
        for parameter in sorted(clipped - counted):
            yield LEFT_OUT.at(group.at(root), parameter)


def check(context: Context) -> Reports:
    turns: dict[int, dict[RankGroup, tuple[int, Summary]]] = {}
    for group, state in context.states.items():
        for turn, norm in enumerate(state.norms.items() if not group.is_local_sgd else ()):
            turns.setdefault(turn, {})[group] = norm
    for norms in turns.values():
        if any(summary.is_incomplete for _, summary in norms.values()):
            yield Skipped("part of a norm was not followed")
        elif any(group.flow.ops[at].attrs.get("on_slice") for group in norms for at in group.routes_of):
            yield Skipped("the trace does not show which values of a gradient each of sharding's slices holds")
        elif not context.communicators.is_whole_job and any(
            part.reductions for _, norm in norms.values() for part in norm.shares
        ):
            yield Skipped("a norm is reduced over ranks whose dumps are absent")
        else:
            yield from _check_norm(context, norms)


RULE = Rule("global-norm", check)
