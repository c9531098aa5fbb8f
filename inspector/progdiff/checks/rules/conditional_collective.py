"""A collective may stand under a condition only if every rank computes the same answer."""

from progdiff.analysis.domain import REPLICATED
from progdiff.checks.context import Context
from progdiff.checks.findings import ERROR
from progdiff.checks.rule import Fault, Reports, Rule
from progdiff.ir import operands
from progdiff.ir.kinds import COLLECTIVES

RANK_LOCAL = Fault(
    ERROR,
    "A collective runs under a condition that depends on each rank's own {source}",
    "On the first step that the ranks disagree, the job hangs.",
    "All-reduce or broadcast the condition before the branch, or move the collective out of it.",
)


def check(context: Context) -> Reports:
    for group, state in context.states.items():
        flow, told = group.flow, set[int]()
        for position in flow.of_kind(*COLLECTIVES):
            for guard in set(flow.guards_of(position)) - told:
                condition = state.conditions.get(guard)
                if condition is None or condition.unproven:
                    continue
                if any(condition.places[axis] != REPLICATED for axis in state.axes_of(flow.ops[position])):
                    told.add(guard)
                    name, source = (
                        next(iter(operands.conditions(flow.ops[guard])), None),
                        "data" if condition.has_data else "random numbers",
                    )
                    yield RANK_LOCAL.at(group.at(position, guard), name, source=source)


RULE = Rule("conditional-collective", check)
