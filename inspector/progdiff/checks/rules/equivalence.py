"""Training departed from the same script with no strategy."""

from progdiff.checks.context import Context
from progdiff.checks.findings import ERROR, MEASURED
from progdiff.checks.measured import updates_of
from progdiff.checks.rule import Fault, Reports, Rule

DEPARTS = Fault(
    ERROR,
    "Training {summary}",
    "The job learns something else than the model would with no strategy.",
    "Mend what the other findings name; `progdiff matrix` finds the smallest set of strategies that departs.",
)


def check(context: Context) -> Reports:
    compared = (context.job.run or {}).get("equivalence") or {}
    if compared.get("equal") is False:
        tensor = first["tensor"] if (first := compared.get("first_divergence")) else ""
        places = updates_of(context, tensor, context.job.ranks)
        yield DEPARTS.at(places, summary=compared.get("summary", "departs from its reference"))


RULE = Rule("equivalence", check, MEASURED)
