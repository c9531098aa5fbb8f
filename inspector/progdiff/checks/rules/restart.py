"""A restart from the script's checkpoint goes on as the unbroken run does."""

from progdiff.checks.context import Context
from progdiff.checks.findings import ERROR, MEASURED, WARNING
from progdiff.checks.rule import Fault, Reports, Rule
from progdiff.ir.run import RANDOM_STATE

DEPARTS = Fault(
    ERROR,
    "{summary}",
    "After a restart, the job trains something else than it would have, or not at all.",
    "Save and load the weights, each rank's own optimizer state, the schedule, the scaler, "
    "any moving average and the data position.",
)
OTHER_DRAWS = Fault(
    WARNING,
    "{summary}",
    "The restarted job draws other random numbers, so it cannot be repeated exactly.",
    "Save `paddle.get_rng_state()` on each rank, and set it after loading.",
)


def check(context: Context) -> Reports:
    resume = (context.job.run or {}).get("resume", {})
    if resume.get("equal") is False:
        fault = OTHER_DRAWS if resume.get("not_restored") == [RANDOM_STATE] else DEPARTS
        yield fault.at([], summary="A" + resume["summary"][1:])


RULE = Rule("restart", check, MEASURED)
