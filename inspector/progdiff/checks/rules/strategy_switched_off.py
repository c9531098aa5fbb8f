"""A script that configures a strategy most likely means to use it."""

from progdiff.checks.context import Context
from progdiff.checks.findings import MEASURED, WARNING
from progdiff.checks.rule import Fault, Reports, Rule

NEVER_ON = Fault(
    WARNING,
    "{name}_configs is set ({settings}), but {name} is never switched on",
    "These settings have no effect, and the job trains without it.",
    "Add `strategy.{name} = True`, or set it to False if it is off on purpose.",
)
TOO_LATE = Fault(
    WARNING,
    "The strategy is changed after it was handed to Fleet: {settings}",
    "Fleet keeps a copy, so the job trains without these changes.",
    "Finish the strategy before the call to `fleet.distributed_optimizer`, and pass it there.",
)


def check(context: Context) -> Reports:
    strategies = (context.job.run or {}).get("strategies", {})
    for name, settings in strategies.get("switched_off", {}).items():
        yield NEVER_ON.at([], name=name, settings=", ".join(settings))
    if late := strategies.get("set_too_late"):
        yield TOO_LATE.at([], settings=", ".join(late))


RULE = Rule("strategy-switched-off", check, MEASURED)
