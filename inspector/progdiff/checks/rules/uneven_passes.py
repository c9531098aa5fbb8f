"""Every update that divides its losses by one number holds equally many of them."""

from progdiff.checks.context import Context
from progdiff.checks.findings import MEASURED, WARNING
from progdiff.checks.measured import measured_in
from progdiff.checks.rule import Fault, Reports, Rule

UNEVEN = Fault(
    WARNING,
    "The update of step {step} holds {passes} backward pass(es) and the first {usual}, but each loss is divided by "
    "{divisor:g}",
    "Some updates are made from a larger or smaller gradient than the mean.",
    "Divide by the number of passes that the update really holds, or count passes across the end of an epoch.",
)


def check(context: Context) -> Reports:
    if uneven := measured_in(context).get("uneven_passes"):
        yield UNEVEN.at([], None, **uneven)


RULE = Rule("uneven-passes", check, MEASURED)
