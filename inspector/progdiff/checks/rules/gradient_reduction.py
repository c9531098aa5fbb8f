"""A gradient is summed over each set of ranks once, and lands on the rank that applies it."""

from progdiff.analysis.domain import OWNED, Term
from progdiff.analysis.ranks import RankGroup
from progdiff.analysis.state import State, Update
from progdiff.analysis.updates import earlier_reductions, is_repeat, is_summed_again
from progdiff.checks.context import Context
from progdiff.checks.findings import ERROR, WARNING
from progdiff.checks.measured import equals_one_card
from progdiff.checks.rule import Fault, Reports, Rule
from progdiff.checks.violations import occurrence_of
from progdiff.ir import operands
from progdiff.ir.kinds import Kind
from progdiff.ir.names import base_name, is_borrowed

TWICE = Fault(
    ERROR,
    "A gradient is synchronised twice over the same ranks",
    "The second sum multiplies it by the number of ranks.",
    "Remove one of the two reductions.",
)
WASTED = TWICE._replace(severity=WARNING, effect="The traffic is wasted.")
ALREADY_WHOLE = TWICE._replace(
    what="A gradient that every rank already has whole is summed over them again", fix="Remove this reduction."
)
WRONG_OWNER = Fault(
    ERROR,
    "A gradient is reduced to another rank than the one that applies it",
    "The parameter is trained on one rank's data alone.",
    "Make the root the place, within the ring, of the rank that updates the parameter.",
)
NOT_SENT_BACK = Fault(
    ERROR,
    "A gradient is reduced to one rank, and the others update without being sent the sum",
    "Only that rank trains on all the data, so the replicas drift apart.",
    "Broadcast the gradient from that rank, or use an all-reduce.",
)
OVERWRITTEN = Fault(
    ERROR,
    "An updated parameter is overwritten by a broadcast from a rank that has not updated it",
    "The parameter does not learn.",
    "Make the root the place, within the ring, of the rank that updates the parameter.",
)
EMPTY_ROOT = Fault(
    ERROR,
    "A parameter is broadcast from a rank that only has a placeholder for it",
    "Every rank computes with the placeholder's zeros.",
    "Make the root the place, within the ring, of the rank that owns the parameter.",
)
NEVER_FILLED = Fault(
    ERROR,
    "A placeholder for another rank's parameter is read before any broadcast fills it",
    "This rank computes with zeros in place of the parameter.",
    "Broadcast the parameter from its owner before its first use.",
)


def _root_rank(context: Context, group: RankGroup, position: int, rank: int) -> tuple[bool, int | None]:
    """Whether the op's root is known, and its rank if that rank's dump is here."""
    op = group.flow.ops[position]
    ring, root = context.communicators.of(rank, operands.ring_of(op)), operands.root_of(op) or 0
    if ring is None or not 0 <= root < len(ring.members) or (ring.assumed and len(context.mains) > 2):
        return False, None
    return True, ring.members[root]


def _check_borrowing(context: Context, group: RankGroup) -> Reports:
    flow = group.flow
    for position in flow.of_kind(Kind.CONSTANT):
        name = next(iter(flow.ops[position].output_names), "")
        for user in flow.users(position) if is_borrowed(name) else ():
            if flow.ops[user].kind is Kind.BROADCAST:
                if _root_rank(context, group, user, group.rank) == (True, group.rank):
                    yield EMPTY_ROOT.at(group.at(user), base_name(name))
            elif flow.writes[user]:
                yield NEVER_FILLED.at(group.at(user), base_name(name))


def _check_term(context: Context, state: State, update: Update, term: Term) -> Reports:
    group, parameter = state.group, update.parameter
    if term.violation:
        if term.violation.is_of_parameter:
            yield occurrence_of(term.violation, parameter)
        return
    if term.repeated is not None:
        earlier = earlier_reductions(state, term)
        places = group.at(term.repeated, *earlier[-1:])
        if is_summed_again(state, update, term):
            yield (TWICE if earlier else ALREADY_WHOLE).at(places, parameter)
        elif not group.main.traits.is_recorded and is_repeat(state, term):
            yield WASTED.at(places, parameter)
    if OWNED in term.places and term.reduced_to is not None:
        for rank in dict.fromkeys((group.ranks[0], group.ranks[-1])):
            is_known, root = _root_rank(context, group, term.reduced_to, rank)
            if is_known and root != rank:
                is_replicated = root in context.group_of and parameter in context.group_of[root].gradients.updated
                yield (NOT_SENT_BACK if is_replicated else WRONG_OWNER).at(
                    group.at(term.reduced_to, update.position), parameter
                )
            for at in group.flow.writers.get(parameter, ()):
                op, reduce = group.flow.ops[at], group.flow.ops[term.reduced_to]
                is_handed_out = (
                    at > update.position and op.kind is Kind.BROADCAST and state.axes_of(op) == state.axes_of(reduce)
                )
                if is_handed_out and _root_rank(context, group, at, rank) not in ((False, None), (True, rank)):
                    yield OVERWRITTEN.at(group.at(at, update.position), parameter)


def check(context: Context) -> Reports:
    for group, state in context.states.items():
        for update in state.updates:
            for term in update.terms:
                yield from _check_term(context, state, update, term)
        yield from _check_borrowing(context, group)


RULE = Rule("gradient-reduction", check, is_refuted=equals_one_card)
