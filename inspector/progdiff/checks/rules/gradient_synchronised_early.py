"""A gradient must be complete before it is reduced, also when it is part of a fused buffer."""

from progdiff.analysis.updates import early_reductions, partial_terms
from progdiff.checks.context import Context
from progdiff.checks.findings import ERROR
from progdiff.checks.rule import Fault, Reports, Rule

EARLY = Fault(
    ERROR,
    "A gradient is synchronised before its last write",
    "What is written later stays local to each rank, so the replicas drift apart.",
    "Move the reduction after the last op that writes the gradient, or any member of its buffer.",
)


def check(context: Context) -> Reports:
    for group, state in context.states.items():
        for update in state.updates:
            for term in partial_terms(state, update)[:1]:
                for reduction in early_reductions(state, update, term)[:1]:
                    yield EARLY.at(group.at(reduction, term.source), update.parameter)


RULE = Rule("gradient-synchronised-early", check)
