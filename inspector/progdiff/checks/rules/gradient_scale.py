"""The constant factors between the loss and each update must make the gradient an average."""

from collections import Counter
from math import prod

from progdiff.analysis.assume.loss import Scale, is_close, scale_of
from progdiff.analysis.domain import PARTIAL, UNKNOWN, Gradient, Term
from progdiff.analysis.ranks import Place
from progdiff.analysis.state import State, Update
from progdiff.analysis.updates import (
    GRAPH_EXECUTOR,
    SCALING,
    is_averaged_twice,
    is_summed_again,
    is_summed_expert,
    why_not_checkable,
)
from progdiff.checks.context import Context
from progdiff.checks.findings import ERROR, NOTE, WARNING
from progdiff.checks.measured import equals_one_card
from progdiff.checks.rule import NO_STARTUP, Fault, Reports, Rule
from progdiff.ir import operands
from progdiff.ir.kinds import Kind
from progdiff.ir.schedule import initial_values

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
UNLIKE_PASSES = Fault(
    ERROR,
    "One of an update's {passes} passes counts {ratio:.4g} times as much as another",
    "The micro-batches are weighted unequally.",
    "Scale the accumulated gradient once, after the last pass.",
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
NOT_AN_AVERAGE_EITHER_WAY = NOT_AN_AVERAGE._replace(
    what=NOT_AN_AVERAGE.what + ", or at {other:.4g} times if a constant on the loss is the model's own",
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


def _culprits(state: State, update: Update, term: Term, blames_seed: bool) -> list[Place]:
    ops = state.flow.ops
    scales = [at for at in reversed(term.trail) if ops[at].kind in SCALING or operands.reduction_of(ops[at]) == "avg"]
    seed = term.seed.group.at(*term.seed.positions[::-1]) if term.seed else []
    own = state.group.at(*scales)
    return (seed + own if blames_seed or not own else own + seed) + state.group.at(update.position)


def _late_average(state: State, update: Update, term: Term) -> tuple[int, float] | None:
    flow = state.flow
    for _, accumulator in term.accumulations:
        for at in flow.writers.get(accumulator, ()):
            factor = flow.scale_factor(at) if at > update.position and flow.ops[at].kind is Kind.SCALE else None
            if factor and factor < 1 and not any(flow.ops[step].kind is Kind.SCALE for step in term.trail):
                return at, 1 / factor
    return None


def _check_net(context: Context, state: State, update: Update, term: Term, net: Scale) -> Reports:
    group, parameter = state.group, update.parameter
    if late := _late_average(state, update, term):
        yield AVERAGED_LATE.at(group.at(late[0], update.position), parameter, passes=late[1])
    elif net.is_right:
        if term.seed and is_averaged_twice(term, net):
            is_by_hand = group.main.traits.is_set_up_by_startup and any(
                state.flow.ops[at].kind in SCALING for at in term.trail
            )
            fault = (
                MAYBE_TWICE.graded(ERROR)
                if is_by_hand and term.clipped_by is None and not term.unscalings
                else MAYBE_TWICE
            )
            yield fault.at(_culprits(state, update, term, False), parameter, ranks=term.seed.ranks)
    elif net.passes and net.passes > 1 and is_close(net.total, net.passes) and not group.runs_by_role:
        if context.setting("gradient_merge", "avg") is True:
            yield NOT_AN_AVERAGE.at(_culprits(state, update, term, False), parameter, net=net.total)
        elif context.setting("gradient_merge", "avg") is None:
            yield SUMMED.at(group.at(update.position), parameter, steps=net.passes)
    # With a ring or a count of passes that is larger than it seems, too large a gradient is only larger still.
    elif (net.is_certain and net.passes) or (min(net.readings) > 1 and not is_close(min(net.readings), 1)):
        has_scale = any(state.flow.ops[at].kind in SCALING for at in term.trail)
        places, weight = _culprits(state, update, term, not has_scale), prod(term.seed.constants if term.seed else ())
        as_written = net.factor * weight * (net.passes or 1)
        if weight < 1 and net.factor * weight in net.readings and not is_close(as_written, net.total):
            yield NOT_AN_AVERAGE_EITHER_WAY.at(places, parameter, net=as_written, other=net.total)
        else:
            yield NOT_AN_AVERAGE.at(places, parameter, net=net.total)
    elif group.startup is None and group.main.traits.is_set_up_by_startup:
        yield NO_STARTUP


def _odd_pass(update: Update, term: Term) -> float | None:
    """How much this pass counts beside the one that counts most, unless they are alike."""
    weights = {own.seed: (own.factor or 0) * prod(own.seed.constants) for own in update.terms if own.seed}
    others = [weight for seed, weight in weights.items() if seed != term.seed and weight]
    ratio = weights[term.seed] / max(others) if others and term.seed else 1
    return None if is_close(ratio, 1) else ratio


def _check_factors(context: Context, state: State) -> Reports:
    is_added_later = why_not_checkable(state) == GRAPH_EXECUTOR
    is_local = is_added_later or state.group.is_local_sgd
    followed = [
        (update, term, net)
        for update in state.updates
        for term in update.terms
        if not term.violation and (is_local or PARTIAL not in term.places) and not is_summed_again(state, update, term)
        if (net := scale_of(state, update, term))
    ]
    by_seed = Counter(
        (term.seed, round(net.factor, 6))
        for update, term, net in followed
        if net.factor and not is_summed_expert(state, update, net)
    )
    usual = {seed: factor for (seed, factor), _ in reversed(by_seed.most_common())}
    is_chosen = context.setting("fleet", "gradient_scale_configs.scale_strategy") not in (None, "avg")
    for update, term, net in followed:
        if is_summed_expert(state, update, net):
            yield EXPERTS_SUMMED.at(state.group.at(update.position), update.parameter, net=net.factor)
        elif not net.factor:
            zeros = [at for at in state.flow.of_kind(Kind.SCALE) if state.flow.scale_factor(at) == 0]
            yield ZERO.at(state.group.at(*zeros[:1]) + _culprits(state, update, term, False), update.parameter)
        elif not is_close(net.factor, usual[term.seed]) and not (net.is_right and net.passes):
            yield UNLIKE_SIBLINGS.at(
                _culprits(state, update, term, False), update.parameter, ratio=net.factor / usual[term.seed]
            )
        elif not net.is_right and (odd := _odd_pass(update, term)):
            yield UNLIKE_PASSES.at(
                _culprits(state, update, term, False), update.parameter, ratio=odd, passes=net.passes
            )
        elif not (is_chosen or is_added_later):
            yield from _check_net(context, state, update, term, net)


def _check_unscaling(state: State) -> Reports:
    group, scaling = state.group, state.group.gradients.loss_scaling
    start = initial_values(group.startup).get(scaling[1]) if group.startup and scaling else None
    updates = [update for update in state.updates if not state.flow.ops[update.position].spec.reduces_gradients]
    terms = [(update, term) for update in updates for term in update.terms if UNKNOWN not in term.places]
    if (
        any(term.unscalings for _, term in terms)
        or start not in (None, 1)
        or state.flow.of_kind(Kind.LOSS_SCALE_UPDATE)
    ):
        for update, term in terms:
            if len(term.unscalings) != 1:
                places = group.at(*term.unscalings[::-1], update.position)
                yield UNSCALED_WRONGLY.at(places, update.parameter, times="twice" if term.unscalings else "nowhere")


def _first_weight(state: State) -> tuple[float, list[Place]] | None:
    """How much this group's samples weigh, by the start of its first backward pass."""
    for update in state.updates:
        for term in update.terms:
            if term.seed and term.seed.group is state.group:
                results = state.results
                values = (value for at in term.seed.positions for value in results.get(at, {}).values())
                factors = [value.terms[0].factor for value in values if isinstance(value, Gradient)]
                if factors and factors[-1] is not None:
                    return factors[-1] * prod(term.seed.constants), state.group.at(*term.seed.positions[::-1])
    return None


def check(context: Context) -> Reports:
    weights = [(group, weight) for group, state in context.states.items() if (weight := _first_weight(state))]
    for _, (own, places) in weights[1:]:
        first, (usual, theirs) = weights[0]
        if usual and not is_close(own, usual):
            yield UNLIKE_RANKS.at(places + theirs, ratio=own / usual, other=first.rank)
    for state in context.states.values():
        yield from _check_factors(context, state)
        yield from _check_unscaling(state)


RULE = Rule("gradient-scale", check, is_refuted=equals_one_card)
