"""A rank raised an error, or died."""

from progdiff.checks.context import Context
from progdiff.checks.findings import ERROR, MEASURED
from progdiff.checks.rule import Fault, Reports, Rule

FAILED = Fault(
    ERROR, "The {stage} failed: {reason}", "The job does not get to its end.", "Its workerlog has the whole error."
)


def check(context: Context) -> Reports:
    run = context.job.run or {}
    if stage := {"crashed": "run", "build failed": "build"}.get(run.get("status") or ""):
        yield FAILED.at([], stage=stage, reason=run.get("reason") or "no reason is recorded")


RULE = Rule("run-failed", check, MEASURED)
