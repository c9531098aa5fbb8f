"""The parts of a split parameter were seen to start from the same random values."""

from progdiff.checks.context import Context
from progdiff.checks.findings import MEASURED, WARNING
from progdiff.checks.measured import measured_in, updates_of
from progdiff.checks.rule import Fault, Reports, Rule

IDENTICAL = Fault(
    WARNING,
    "The parts of a split parameter start from the same random values",
    "The whole parameter is one block repeated, which is not how one process would have drawn it.",
    "Create it under `with get_rng_state_tracker().rng_state():`, so that each rank draws its own part.",
)


def check(context: Context) -> Reports:
    for name in measured_in(context).get("identical_shards", ()):
        yield IDENTICAL.at(updates_of(context, name, context.job.ranks), name).on(context.job.ranks)


RULE = Rule("identical-shards", check, MEASURED)
