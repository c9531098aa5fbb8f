"""No op on the way to the loss, or back from it, may take part of a value for the whole."""

from progdiff.checks.context import Context
from progdiff.checks.measured import equals_one_card
from progdiff.checks.rule import Reports, Rule, withdrawn
from progdiff.checks.violations import occurrence_of


def check(context: Context) -> Reports:
    terms = [term for state in context.states.values() for update in state.updates for term in update.terms]
    equals_one_card = ((context.job.run or {}).get("equivalence") or {}).get("equal")
    for violation in dict.fromkeys(term.violation for term in terms):
        if violation and not violation.is_of_parameter:
            yield withdrawn(occurrence_of(violation, "")) if equals_one_card else occurrence_of(violation, "")


RULE = Rule("placement", check, is_refuted=equals_one_card)
