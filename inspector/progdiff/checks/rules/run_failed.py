"""A rank raised an error, or died."""

from progdiff.checks.context import Context
from progdiff.checks.findings import ERROR, MEASURED, NOTE
from progdiff.checks.launch import failures
from progdiff.checks.rule import Fault, Reports, Rule

FAILED = Fault(
    ERROR, "The {stage} failed: {reason}", "The job does not get to its end.", "Its workerlog has the whole error."
)


def check(context: Context) -> Reports:
    run = context.job.run or {}
    if context.job.launch:
        for found in failures(context.job.launch, context.job.request):
            if context.job.launch.is_older_than_dumps:
                earlier = found.fault._replace(severity=NOTE, effect="These logs are older than the dumps beside them.")
                found = found._replace(fault=earlier)
            yield found
    if stage := {"crashed": "run", "build failed": "build"}.get(run.get("status") or ""):
        yield FAILED.at([], stage=stage, reason=run.get("reason") or "no reason is recorded")


RULE = Rule("run-failed", check, MEASURED)
