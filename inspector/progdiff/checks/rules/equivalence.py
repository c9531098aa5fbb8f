"""Training departed from the same script on one card."""

from progdiff.checks.context import Context
from progdiff.checks.findings import ERROR, MEASURED, WARNING
from progdiff.checks.measured import updates_of
from progdiff.checks.rule import Fault, Reports, Rule

DEPARTS = Fault(
    ERROR,
    "Training {summary}",
    "The job learns something else than the same script would on one card.",
    "Look at what is done to that tensor on many ranks and not on one. The Values view shows every layer, and "
    "`progdiff matrix` finds the smallest set of strategies that departs.",
)
DEPARTS_ONCE = DEPARTS._replace(
    severity=WARNING,
    effect="One update is wrong, and training goes on rightly from where that has led.",
    fix="Look for what is set up during the first backward pass. Sharding's stage 2 does this to a model with both "
    "float16 and float32 parameters.",
)
DEPENDS_ON_CUT = Fault(
    WARNING,
    "The update depends on how the batch is cut among ranks and micro-batches",
    "One card that takes the same samples at once learns something else, and so does a job with other degrees.",
    "If the loss is a mean over each piece's own tokens, divide its sum by the all-reduced count of the whole batch. "
    "If it is a sum, or sets samples against each other, make sure that this is meant.",
)


def check(context: Context) -> Reports:
    compared = (context.job.run or {}).get("equivalence") or {}
    if compared.get("equal") is False:
        tensor = first["tensor"] if (first := compared.get("first_divergence")) else ""
        places = updates_of(context, tensor, context.job.ranks)
        yield (DEPARTS_ONCE if compared.get("first_step_only") else DEPARTS).at(
            places, summary=compared.get("summary", "departs from its reference")
        )
    if compared.get("depends_on_cut"):
        yield DEPENDS_ON_CUT.at([])


RULE = Rule("equivalence", check, MEASURED)
