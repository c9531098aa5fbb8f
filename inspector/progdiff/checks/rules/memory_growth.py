"""Live memory stops growing after the first steps."""

from progdiff.checks.context import Context
from progdiff.checks.findings import MEASURED, WARNING
from progdiff.checks.measured import measured_in
from progdiff.checks.rule import Fault, Reports, Rule

GROWS = Fault(
    WARNING,
    "Live memory grows by {size:,.0f} KiB in each of {steps} steps{why}",
    "Unless the script lets go of it in time, the job runs out of memory.",
    "Keep `.item()` or `.detach()` of a result, and not the tensor with its graph.",
)


def check(context: Context) -> Reports:
    if growth := measured_in(context).get("memory_growth"):
        why = f": {growth['kept_by']}" if growth["kept_by"] else ""
        yield GROWS.at([], size=growth["bytes_per_step"] / 1024, steps=growth["steps"], why=why).on([growth["rank"]])


RULE = Rule("memory-growth", check, MEASURED)
