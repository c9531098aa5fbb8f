"""A gradient is summed over each set of ranks once, and lands on the rank that applies it."""

from progdiff.checks.context import Context, RankGroup
from progdiff.checks.findings import ERROR, WARNING
from progdiff.checks.placement.factors import net_of
from progdiff.checks.placement.frame import Arrival, Frame
from progdiff.checks.placement.values import OWNED, Term
from progdiff.checks.rule import Fault, Reports, Rule
from progdiff.checks.rules.placement import occurrence_of
from progdiff.ir import operands
from progdiff.ir.kinds import REDUCTIONS, Kind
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
    found, root = context.communicators.of(rank, operands.ring_of(op)), operands.root_of(op) or 0
    if found is None or not 0 <= root < len(found.members) or (found.assumed and len(context.mains) > 2):
        return False, None
    return True, found.members[root]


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


def earlier_reductions(frame: Frame, term: Term) -> list[int]:
    return [at for at in term.trail if at < (term.repeated or 0) and frame.flow.ops[at].kind in REDUCTIONS]


def is_summed_again(frame: Frame, arrival: Arrival, term: Term) -> bool:
    """Whether a repeated sum, which a scale could have made up for, leaves the gradient too large."""
    if term.repeated is None or term.flaw or (term.doubt and term.doubt.is_total):
        return False
    net, ops = net_of(frame, arrival, term), frame.flow.ops
    if net and net.is_certain and net.passes:
        return not net.is_right and net.total > 1
    is_scaled_after = any(
        at > term.repeated and ops[at].kind in (Kind.SCALE, Kind.DIVIDE, Kind.MULTIPLY) for at in term.trail
    )
    is_sum = operands.reduction_of(ops[term.repeated]) == "sum"
    is_repeat = any(
        frame.axes_of(ops[at]) == frame.axes_of(ops[term.repeated]) for at in earlier_reductions(frame, term)
    )
    return (
        is_sum
        and (is_repeat or term.repeated not in term.trail)
        and (not is_scaled_after or frame.group.main.dialect != "eager")
    )


def _check_term(context: Context, frame: Frame, arrival: Arrival, term: Term) -> Reports:
    group, parameter = frame.group, arrival.parameter
    if term.flaw:
        if term.flaw.is_of_parameter:
            yield occurrence_of(term.flaw, parameter)
        return
    if term.repeated is not None:
        earlier = earlier_reductions(frame, term)
        places = group.at(term.repeated, *earlier[-1:])
        if is_summed_again(frame, arrival, term):
            yield (TWICE if earlier else ALREADY_WHOLE).at(places, parameter)
        elif group.main.dialect != "eager" and any(
            frame.axes_of(group.flow.ops[at]) == frame.axes_of(group.flow.ops[term.repeated]) for at in earlier
        ):
            yield WASTED.at(places, parameter)
    if OWNED in term.places and term.reduced_to is not None:
        for rank in dict.fromkeys((group.ranks[0], group.ranks[-1])):
            is_known, root = _root_rank(context, group, term.reduced_to, rank)
            if is_known and root != rank:
                yield WRONG_OWNER.at(group.at(term.reduced_to, arrival.update), parameter)


def check(context: Context) -> Reports:
    for group, frame in context.frames.items():
        for arrival in frame.outcome.arrivals:
            for term in arrival.terms:
                yield from _check_term(context, frame, arrival, term)
        yield from _check_borrowing(context, group)


RULE = Rule("gradient-reduction", check)
