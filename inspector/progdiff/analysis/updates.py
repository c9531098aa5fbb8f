"""What the analysis shows of each update. Several rules, and the coverage, ask the same questions."""

from math import prod

from progdiff.analysis.assume.loss import Scale, is_close, scale_of
from progdiff.analysis.domain import OWNED, PARTIAL, REPLICATED, UNKNOWN, Term
from progdiff.analysis.state import State, Update
from progdiff.ir import operands
from progdiff.ir.kinds import REDUCTIONS, Kind

SCALING = (Kind.SCALE, Kind.MULTIPLY, Kind.DIVIDE)
GRAPH_EXECUTOR = "Paddle 2.4 and earlier add the gradient all-reduce at run time, outside the dump"


def why_not_checkable(state: State) -> str | None:
    """Why the dumps cannot show whether gradients are synchronised."""
    ranks, group = state.ranks, state.group
    is_silent = not ranks.has_communication
    if group.uses_graph_executor or (is_silent and group.startup is None and group.main.legacy):
        return GRAPH_EXECUTOR
    if is_silent and group.startup is None and group.main.legacy is None:
        return "no startup program, and the dump does not say which Paddle wrote it"
    if is_silent and group.main.traits.is_partitioned and len(ranks.mains) > 1:
        return "the PIR programs hold no communication, and do not say whether their data is sharded"
    if len(ranks.mains) == 1 and not state.mesh.axes and (ranks.job.run or {}).get("world_size") != 1:
        return "only one rank's dump is here, and one process needs no all-reduce"
    return None


def copied_on(state: State, update: Update) -> list[int]:
    """The axes on which other ranks keep a copy of the parameter. A shard may be alone in having it."""
    return [
        axis
        for axis, place in enumerate(state.places_of(update.parameter))
        if place == REPLICATED
        and (
            all(term.places[axis] != OWNED for term in update.terms)
            or any(update.parameter in peer.flow.persistent for peer in state.layout.peers[axis])
        )
    ]


def partial_terms(state: State, update: Update) -> list[Term]:
    """Under LocalSGD each rank applies its own gradient on purpose."""
    if state.group.is_local_sgd or why_not_checkable(state):
        return []
    return [term for term in update.terms if PARTIAL in term.places and not term.violation]


def early_reductions(state: State, update: Update, term: Term) -> list[int]:
    """The reductions that were meant for this gradient, but ran before this contribution was there."""
    flow = state.flow
    meant = [at for at in state.group.reductions_of.get(update.parameter, ()) if at not in term.trail]
    others = {
        at
        for other in update.terms
        if other.summand != term.summand
        for at in other.trail
        if flow.ops[at].kind is Kind.ALL_REDUCE
    }
    adds = [
        at for at in flow.writers.get(update.gradient, ()) if at < update.position and flow.ops[at].kind is Kind.ADD
    ]
    return [at for at in meant if at < max([term.source, *adds]) or at in others]


def earlier_reductions(state: State, term: Term) -> list[int]:
    """Those before the one that repeats them."""
    return [at for at in term.trail if at < (term.repeated or 0) and state.flow.ops[at].kind in REDUCTIONS]


def is_repeat(state: State, term: Term) -> bool:
    axes = state.axes_of(state.flow.ops[term.repeated or 0])
    return any(state.axes_of(state.flow.ops[at]) == axes for at in earlier_reductions(state, term))


def is_summed_again(state: State, update: Update, term: Term) -> bool:
    """Whether a repeated sum, which a scale could have made up for, leaves the gradient too large."""
    if term.repeated is None or term.violation or UNKNOWN in term.places:
        return False
    scale, ops = scale_of(state, update, term), state.flow.ops
    if scale and scale.is_certain and scale.passes:
        return not scale.is_right and scale.total > 1
    if state.program.traits.is_recorded and any(at > term.repeated and ops[at].kind in SCALING for at in term.trail):
        return False
    return operands.reduction_of(ops[term.repeated]) == "sum" and (
        is_repeat(state, term) or term.repeated not in term.trail
    )


def is_averaged_twice(term: Term, scale: Scale) -> bool:
    """A loss times 1/N cannot be told from a model's own weight, so this is only a suspicion."""
    if term.seed is None or term.seed.ranks == 1 or term.seed.is_sum:
        return False
    return is_close(prod(term.seed.constants) * term.seed.ranks, 1) and scale.passes == 1 and is_close(scale.factor, 1)


def is_summed_expert(state: State, update: Update, scale: Scale) -> bool:
    """An eager expert that gets the tokens of all ranks with no factor, as Paddle's own MoELayer has it."""
    sizes = [axis.size for axis, use in zip(state.mesh.axes, state.uses) if update.parameter in use.experts]
    return state.program.traits.is_recorded and bool(sizes) and is_close(scale.factor, prod(sizes))
