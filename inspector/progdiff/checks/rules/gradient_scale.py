"""The constant factors between the loss and each update must make the gradient an average."""

from collections import Counter
from math import prod

from progdiff.checks.context import Context
from progdiff.checks.findings import ERROR, NOTE, WARNING, Place
from progdiff.checks.placement.factors import Net, is_close, net_of
from progdiff.checks.placement.frame import Arrival, Frame
from progdiff.checks.placement.values import PARTIAL, Gradient, Term
from progdiff.checks.rule import GRAPH_EXECUTOR, NO_STARTUP, Fault, Reports, Rule
from progdiff.checks.rules.gradient_not_synchronised import why_not_checkable
from progdiff.checks.rules.gradient_reduction import is_summed_again
from progdiff.ir import operands
from progdiff.ir.kinds import Kind
from progdiff.ir.schedule import initial_values
from progdiff.strategies.localsgd import averaging_blocks

EXPERTS_SUMMED = Fault(
    NOTE,
    "The experts' gradients are sums over the ranks, {net:.4g} times the mean",
    "Under SGD they train that much faster than the other parameters. Paddle's MoELayer leaves them so.",
    "To train them alike, divide their gradients by the number of ranks.",
)
UNLIKE_SIBLINGS = Fault(
    ERROR,
    "A gradient is scaled by {ratio:.4g} relative to the others",
    "This parameter trains at another rate than the rest.",
    "Give every gradient the same 1/N and 1/k factors.",
)
UNLIKE_RANKS = Fault(
    ERROR,
    "The loss gradient is {ratio:.4g} times as large here as on rank {other}",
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
ZERO = Fault(
    ERROR,
    "A gradient is multiplied by zero",
    "The parameter does not learn.",
    "Remove that factor, or freeze the parameter.",
)
AVERAGED_LATE = Fault(
    ERROR,
    "The merged gradients are divided by {passes:.4g} only after the update",
    "The optimizer gets their sum, so the effective learning rate is that much too high.",
    "Put the division before the update. Paddle 3.3's gradient merge misplaces it with Momentum, and not with SGD.",
)
MAYBE_TWICE = Fault(
    WARNING,
    "The loss is multiplied by 1/{ranks}, and its gradients are averaged over the {ranks} ranks as well",
    "If that factor is meant for the ranks and is no weight of the model's, the gradients are {ranks} times too small.",
    "Divide by the number of ranks in one place only.",
)
_SCALING = (Kind.SCALE, Kind.MULTIPLY, Kind.DIVIDE)


def is_averaged_twice(term: Term, net: Net) -> bool:
    """A loss times 1/N cannot be told from a model's own weight, so this is only a suspicion."""
    seed = term.seed
    has_own_share = (
        seed is not None and seed.ranks > 1 and not seed.is_sum and is_close(prod(seed.tail) * seed.ranks, 1)
    )
    return has_own_share and net.passes == 1 and is_close(net.factor, 1)


def is_summed_expert(frame: Frame, arrival: Arrival, net: Net) -> bool:
    """An eager expert that gets the tokens of all ranks with no factor, as Paddle's own MoELayer has it."""
    rings = {operands.ring_of(frame.flow.ops[at]) for at in frame.flow.of_kind(Kind.ALL_TO_ALL)}
    axes = {axis for ring in rings for axis in frame.mesh.spans.get(ring, ())}
    sizes = [frame.mesh.axes[axis].size for axis in axes if arrival.parameter in frame.uses[axis].split]
    return frame.group.main.dialect == "eager" and bool(sizes) and is_close(net.factor or 0, prod(sizes))


def _culprits(frame: Frame, arrival: Arrival, term: Term, blames_seed: bool) -> list[Place]:
    ops = frame.flow.ops
    scales = [at for at in reversed(term.trail) if ops[at].kind in _SCALING or operands.reduction_of(ops[at]) == "avg"]
    seed = term.seed.group.at(*term.seed.positions[::-1]) if term.seed else []
    own = frame.group.at(*scales)
    return (seed + own if blames_seed or not own else own + seed) + frame.group.at(arrival.update)


def _late_average(frame: Frame, arrival: Arrival, term: Term) -> tuple[int, float] | None:
    flow = frame.flow
    for _, accumulator in term.accumulations:
        for at in flow.writers.get(accumulator, ()):
            factor = flow.scale_factor(at) if at > arrival.update and flow.ops[at].kind is Kind.SCALE else None
            if factor and factor < 1 and not any(flow.ops[step].kind is Kind.SCALE for step in term.trail):
                return at, 1 / factor
    return None


def _check_net(context: Context, frame: Frame, arrival: Arrival, term: Term, net: Net) -> Reports:
    group, parameter = frame.group, arrival.parameter
    if late := _late_average(frame, arrival, term):
        yield AVERAGED_LATE.at(group.at(late[0], arrival.update), parameter, passes=late[1])
    elif net.is_right:
        if term.seed and is_averaged_twice(term, net):
            is_by_hand = group.main.dialect == "desc" and any(frame.flow.ops[at].kind in _SCALING for at in term.trail)
            fault = (
                MAYBE_TWICE.graded(ERROR)
                if is_by_hand and term.clipped_by is None and not term.unscalings
                else MAYBE_TWICE
            )
            yield fault.at(_culprits(frame, arrival, term, False), parameter, ranks=term.seed.ranks)
    elif net.passes and net.passes > 1 and is_close(net.total, net.passes) and not group.runs_by_role:
        if context.setting("gradient_merge", "avg") is True:
            yield NOT_AN_AVERAGE.at(_culprits(frame, arrival, term, False), parameter, net=net.total)
        elif context.setting("gradient_merge", "avg") is None:
            yield SUMMED.at(group.at(arrival.update), parameter, steps=net.passes)
    # With a ring or a count of passes that is larger than it seems, too large a gradient is only larger still.
    elif (net.is_certain and net.passes) or (min(net.readings) > 1 and not is_close(min(net.readings), 1)):
        has_scale = any(frame.flow.ops[at].kind in _SCALING for at in term.trail)
        yield NOT_AN_AVERAGE.at(_culprits(frame, arrival, term, not has_scale), parameter, net=net.total)
    elif group.startup is None and group.main.dialect == "desc":
        yield NO_STARTUP


def _check_factors(context: Context, frame: Frame) -> Reports:
    is_added_later = why_not_checkable(frame) is GRAPH_EXECUTOR
    is_local = is_added_later or bool(averaging_blocks(frame.group.main))
    followed = [
        (arrival, term, net)
        for arrival in frame.outcome.arrivals
        for term in arrival.terms
        if not term.flaw and (is_local or PARTIAL not in term.places) and not is_summed_again(frame, arrival, term)
        if (net := net_of(frame, arrival, term))
    ]
    by_seed = Counter(
        (term.seed, round(net.factor, 6))
        for arrival, term, net in followed
        if net.factor and not is_summed_expert(frame, arrival, net)
    )
    usual = {seed: factor for (seed, factor), _ in reversed(by_seed.most_common())}
    is_chosen = context.setting("fleet", "gradient_scale_configs.scale_strategy") not in (None, "avg")
    for arrival, term, net in followed:
        if is_summed_expert(frame, arrival, net):
            yield EXPERTS_SUMMED.at(frame.group.at(arrival.update), arrival.parameter, net=net.factor)
        elif not net.factor:
            zeros = [
                at
                for at in range(len(frame.flow.ops))
                if frame.flow.ops[at].kind is Kind.SCALE and frame.flow.scale_factor(at) == 0
            ]
            yield ZERO.at(frame.group.at(*zeros[:1]) + _culprits(frame, arrival, term, False), arrival.parameter)
        elif not is_close(net.factor, usual[term.seed]) and not (net.is_right and net.passes):
            yield UNLIKE_SIBLINGS.at(
                _culprits(frame, arrival, term, False), arrival.parameter, ratio=net.factor / usual[term.seed]
            )
        elif not (is_chosen or is_added_later):
            yield from _check_net(context, frame, arrival, term, net)


def _check_unscaling(frame: Frame) -> Reports:
    group, scaling = frame.group, frame.group.gradients.loss_scaling
    start = initial_values(group.startup).get(scaling[1]) if group.startup and scaling else None
    arrivals = [
        arrival for arrival in frame.outcome.arrivals if not frame.flow.ops[arrival.update].spec.reduces_gradients
    ]
    terms = [
        (arrival, term) for arrival in arrivals for term in arrival.terms if not (term.doubt and term.doubt.is_total)
    ]
    if (
        any(term.unscalings for _, term in terms)
        or start not in (None, 1)
        or frame.flow.of_kind(Kind.LOSS_SCALE_UPDATE)
    ):
        for arrival, term in terms:
            if len(term.unscalings) != 1:
                places = group.at(*term.unscalings[::-1], arrival.update)
                yield UNSCALED_WRONGLY.at(places, arrival.parameter, times="twice" if term.unscalings else "nowhere")


def _first_weight(frame: Frame) -> tuple[float, list[Place]] | None:
    """How much this group's samples weigh, by the start of its first backward pass."""
    for arrival in frame.outcome.arrivals:
        for term in arrival.terms:
            if term.seed and term.seed.group is frame.group:
                results = frame.outcome.results
                values = (value for at in term.seed.positions for value in results.get(at, {}).values())
                factors = [value.terms[0].factor for value in values if isinstance(value, Gradient)]
                if factors and factors[-1] is not None:
                    return factors[-1] * prod(term.seed.tail), frame.group.at(*term.seed.positions[::-1])
    return None


def check(context: Context) -> Reports:
    weights = [(group, found) for group, frame in context.frames.items() if (found := _first_weight(frame))]
    for _, (own, places) in weights[1:]:
        first, (usual, theirs) = weights[0]
        if usual and not is_close(own, usual):
            yield UNLIKE_RANKS.at(places + theirs, ratio=own / usual, other=first.rank)
    for frame in context.frames.values():
        yield from _check_factors(context, frame)
        yield from _check_unscaling(frame)


RULE = Rule("gradient-scale", check)
