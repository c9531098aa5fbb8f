"""A run that nothing is wrong with so far, and that proves little."""

from progdiff.checks.context import Context
from progdiff.checks.findings import MEASURED, WARNING
from progdiff.checks.measured import why_no_update
from progdiff.checks.rule import Fault, Reports, Rule
from progdiff.ir.run import steps_watched

INTERRUPTED = Fault(
    WARNING,
    "The run was interrupted after {steps} of {asked} steps{reason}",
    "Its replicas and its training were not compared to the end.",
    "Run it again.",
)
NO_UPDATE = Fault(WARNING, "The run is inconclusive: {why}", "Only the programs were checked.", "Run it again.")


def check(context: Context) -> Reports:
    run = context.job.run or {}
    if run.get("status") == "interrupted":
        reason = run.get("reason") or ""
        told = "" if reason in ("", "the run was interrupted") else f": {reason}"
        yield INTERRUPTED.at([], steps=steps_watched(run), asked=run.get("steps"), reason=told)
    elif run.get("verdict") == "inconclusive" and run.get("device") and (why := why_no_update(run)):
        yield NO_UPDATE.at([], why=why)


RULE = Rule("run-incomplete", check, MEASURED)
