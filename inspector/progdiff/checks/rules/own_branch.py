"""No rank decides by itself whether to communicate or to update."""

from progdiff.checks.context import Context
from progdiff.checks.findings import MEASURED, WARNING
from progdiff.checks.rule import Fault, Reports, Rule

PARTS = Fault(
    WARNING,
    "The branch at {line} depends on a rank's own value. When one rank was sent the other way, {seen}",
    "The job hangs or drifts on the day that its ranks disagree there.",
    "All-reduce the decision first, so that every rank takes the same side.",
)


def check(context: Context) -> Reports:
    for provoked in (context.job.run or {}).get("provoked", ()):
        yield PARTS.at([], line=provoked["line"], seen=provoked["seen"])


RULE = Rule("own-branch", check, MEASURED)
