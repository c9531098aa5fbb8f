"""A rank raised an error, or died."""

from progdiff.checks.context import Context
from progdiff.checks.findings import ERROR, MEASURED, NOTE, rank_list
from progdiff.checks.launch import failures
from progdiff.checks.rule import Fault, Reports, Rule, Skipped

FAILED = Fault(
    ERROR, "The {stage} failed: {reason}", "The job does not get to its end.", "Its workerlog has the whole error."
)


def check(context: Context) -> Reports:
    run = context.job.run or {}
    if (launch := context.job.launch) and (launch.launches > 1 or launch.older_logs):
        older = f"; the logs of {rank_list(launch.older_logs)} are older" if launch.older_logs else ""
        yield Skipped(f"earlier launches wrote to these logs too, and only the last is judged{older}")
    if launch and len(launch.logs) < launch.world_size and not context.job.programs:
        yield Skipped(f"only {len(launch.logs)} of {launch.world_size} ranks' logs are here")
    if context.job.launch:
        for failure in failures(context.job.launch, context.job.request):
            if context.job.launch.is_older_than_dumps:
                earlier = failure.fault._replace(
                    severity=NOTE, effect="These logs are older than the dumps beside them."
                )
                failure = failure._replace(fault=earlier)
            yield failure
    if stage := {"crashed": "run", "build failed": "build"}.get(run.get("status") or ""):
        yield FAILED.at([], stage=stage, reason=run.get("reason") or "no reason is recorded")


RULE = Rule("run-failed", check, MEASURED)
