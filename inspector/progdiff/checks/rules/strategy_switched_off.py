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


def check(context: Context) -> Reports:
    for name, settings in (context.job.run or {}).get("strategies", {}).get("switched_off", {}).items():
        yield NEVER_ON.at([], name=name, settings=", ".join(settings))


RULE = Rule("strategy-switched-off", check, MEASURED)
