"""A script's collective wrote its result into a tensor that was dropped unread, on every rank."""

from progdiff.checks.context import Context
from progdiff.checks.findings import MEASURED, WARNING
from progdiff.checks.measured import measured_in
from progdiff.checks.rule import Fault, Reports, Rule

UNUSED = Fault(
    WARNING,
    "The result of the {place} is never used",
    "Each rank goes on with its own value.",
    "A collective works in place. Give it the tensor itself and no copy, or use the copy afterwards.",
)


def check(context: Context) -> Reports:
    for place in measured_in(context).get("unused_collectives", ()):
        yield UNUSED.at([], place=place).on(context.job.ranks)


RULE = Rule("unused-collective", check, MEASURED)
