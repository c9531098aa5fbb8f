"""A gradient is summed over each set of ranks once, and lands on the rank that applies it."""

from progdiff.checks import replicas
from progdiff.checks.context import Context, RankGroup
from progdiff.checks.findings import ERROR, WARNING
from progdiff.checks.rule import Fault, Reports, Rule
from progdiff.ir import operands
from progdiff.ir.flow import ENTRY
from progdiff.ir.kinds import Kind

TWICE = Fault(
    ERROR,
    "A gradient is synchronised twice over the same ranks",
    "The second sum multiplies it by the number of ranks.",
    "Remove one of the two reductions.",
)
NOT_A_SUM = Fault(
    ERROR,
    "Gradients are combined with {reduction}, not summed",
    "The optimizer follows a direction that is not the gradient.",
    "Use a sum, with the loss gradient scaled by 1/N.",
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


def _root_rank(context: Context, group: RankGroup, position: int) -> tuple[bool, int | None]:
    """Whether the op's root is known, and its rank if that rank's dump is here."""
    op = group.flow.ops[position]
    found, root = context.communicators.of(group.rank, operands.ring_of(op)), operands.root_of(op) or 0
    if found is None or not 0 <= root < len(found.members) or (found.assumed and len(context.mains) > 2):
        return False, None
    return True, found.members[root]


def _check_borrowing(context: Context, group: RankGroup) -> Reports:
    flow = group.flow
    for position in flow.of_kind(Kind.CONSTANT):
        name = next(iter(flow.ops[position].output_names), "")
        for user in flow.users(position) if "@BroadCast" in name else ():
            if flow.ops[user].kind is Kind.BROADCAST:
                if _root_rank(context, group, user) == (True, group.rank):
                    yield EMPTY_ROOT.at(group.at(user), operands.base_name(name))
            elif flow.writes[user] and flow.producer[flow.writes[user][0]] != ENTRY:
                yield NEVER_FILLED.at(group.at(user), operands.base_name(name))


def check(context: Context) -> Reports:
    for group in context.groups:
        ops = group.flow.ops
        for position, parameters in group.gradients.carried.items():
            if (reduction := operands.reduction_of(ops[position])) not in ("sum", "avg"):
                yield NOT_A_SUM.at(group.at(position), parameters[0], reduction=reduction)
        for route in group.gradients.routes:
            for branch in route.branches:
                seen: dict[object, int] = {}
                for position in replicas.reductions_on(group, branch):
                    members = replicas.members_of(context, group.rank, operands.ring_of(ops[position]))
                    if seen.setdefault(members, position) != position:
                        is_harmless = operands.reduction_of(ops[position]) == "avg"
                        fault = (
                            TWICE._replace(severity=WARNING, effect="The traffic is wasted.") if is_harmless else TWICE
                        )
                        yield fault.at(group.at(position, seen[members]), route.parameter)
                    if ops[position].kind is Kind.REDUCE:
                        is_known, root = _root_rank(context, group, position)
                        if is_known and root != group.rank:
                            yield WRONG_OWNER.at(group.at(position, route.update), route.parameter)
        yield from _check_borrowing(context, group)


RULE = Rule("gradient-reduction", check)
