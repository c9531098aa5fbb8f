"""The ranks stopped for good."""

from progdiff.checks.context import Context
from progdiff.checks.findings import ERROR, MEASURED
from progdiff.checks.measured import measured_in, place_of
from progdiff.checks.rule import Fault, Reports, Rule

HUNG = Fault(
    ERROR,
    "The job hung, as {reason}",
    "On GPUs it waits without a word, or adds up tensors that do not belong together.",
    "Make every member of a ring run the same collectives in the same order, for as many steps.",
)
ENDED_EARLY = HUNG._replace(
    what="A rank ended early, and {reason}",
    fix="Give every rank the same number of batches, and let all of them decide together when to stop.",
)
STALLED = Fault(
    ERROR,
    "The job made {reason}",
    "It was ended.",
    "Look at the busy rank's line. If it is only slow, raise --timeout.",
)


def check(context: Context) -> Reports:
    run, hang = context.job.run or {}, measured_in(context).get("hang")
    if run.get("status") == "hung":
        reason = run.get("reason") or "no rank can go on"
        places = [place for stuck in (hang["ranks"] if hang else ()) for place in place_of(context, stuck.get("op"))]
        has_ended = any(stuck["where"].startswith("has ended") for stuck in (hang["ranks"] if hang else ()))
        fault = STALLED if reason.startswith("no progress") else ENDED_EARLY if has_ended else HUNG
        yield fault.at(places, reason=reason).on(context.job.ranks)


RULE = Rule("hang", check, MEASURED)
