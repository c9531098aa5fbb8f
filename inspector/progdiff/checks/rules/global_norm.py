"""The global norm for clipping counts every gradient of the whole model exactly once."""

from progdiff.checks import replicas, scalars
from progdiff.checks.context import Context, RankGroup
from progdiff.checks.findings import ERROR
from progdiff.checks.rule import Fault, Reports, Rule
from progdiff.ir import operands
from progdiff.ir.kinds import Kind
from progdiff.strategies.localsgd import averaging_blocks

NOT_REDUCED = Fault(
    ERROR,
    "The global norm is not reduced over the ranks that hold different gradients",
    "Each rank clips by the norm of its own part, which is too small and differs between ranks.",
    "All-reduce the sum of squares before the square root. Fleet's sharding strategy does so for "
    "shards, stages and split layers.",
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


def _norm(group: RankGroup) -> tuple[int, scalars.Summary, dict[int, str]] | None:
    """The square root that yields the global norm, how its input is made, and each square's parameter."""
    flow = group.flow
    roots = [at for at in flow.of_kind(Kind.SQRT) if flow.ops[at].phase == "optimize" and flow.reads[at]]
    owners = {form: route.parameter for route in group.gradients.routes for form in route.forms} if roots else {}
    for position in roots:
        summary = scalars.summarise(group, flow.name[flow.reads[position][0]], position, Kind.SQUARE)
        read = {at: (flow.producer[value], flow.name[value]) for at in summary.leaves for value in flow.reads[at]}
        squared = {at: owners[form] for at, form in read.items() if form in owners}
        if len(squared) > 1 and not summary.received:
            return position, summary, squared
    return None


def _counts_again(
    context: Context, group: RankGroup, parameter: str, ring: int, counted: dict[RankGroup, set[str]]
) -> bool:
    """Whether another member of the ring adds the same gradient to the sum."""
    communicator = context.communicators.of(group.rank, ring)
    if ring in group.split_rings:
        is_copy = parameter not in replicas.split_parameters(group.main)
    else:
        reductions = replicas.reductions_by_parameter(group.main).get(parameter, ())
        shared = {
            operands.ring_of(group.flow.ops[at]) for at in reductions if group.flow.ops[at].kind is Kind.ALL_REDUCE
        }
        if ring in shared and communicator is None:
            return True
        is_copy = bool(shared) or parameter not in replicas.split_parameters(group.main)
    others = [context.group_of.get(rank) for rank in communicator.ranks if rank != group.rank] if communicator else []
    return is_copy and any(other and parameter in counted.get(other, ()) for other in others)


def check(context: Context) -> Reports:
    norms = {group: norm for group in context.groups if not averaging_blocks(group.main) and (norm := _norm(group))}
    counted = {group: set(squared.values()) for group, (_, _, squared) in norms.items()}
    rings = {group: frozenset().union(*summary.leaves.values()) for group, (_, summary, _) in norms.items()}
    is_whole = not rings or scalars.covers_different_gradients(context, rings)
    for group, (root, summary, squared) in norms.items():
        ops = group.flow.ops
        if not is_whole and len(rings[group]) == min(map(len, rings.values())):
            yield NOT_REDUCED.at(group.at(root), ops[root].input_names[0])
        for position in summary.reductions:
            if (reduction := operands.reduction_of(ops[position])) != "sum":
                yield WRONG_REDUCTION.at(group.at(position), ops[position].input_names[0], reduction=reduction)
        for square, parameter in squared.items():
            reductions = replicas.reductions_by_parameter(group.main).get(parameter)
            if reductions and square < reductions[0] < root:
                yield TAKEN_EARLY.at(group.at(square, reductions[0]), parameter)
            for position in summary.reductions if not summary.rescaled else ():
                ring = operands.ring_of(ops[position])
                if ring in summary.leaves[square] and _counts_again(context, group, parameter, ring, counted):
                    yield COUNTED_REPEATEDLY.at(group.at(position, square), parameter)


RULE = Rule("global-norm", check)
