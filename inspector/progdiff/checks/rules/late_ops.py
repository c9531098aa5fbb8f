"""Every op of a program is in the graph that runs."""

from progdiff.checks.context import Context
from progdiff.checks.findings import ERROR, MEASURED
from progdiff.checks.measured import measured_in
from progdiff.checks.rule import Fault, Reports, Rule

NEVER_RUN = Fault(
    ERROR,
    "{count} ops were added after CompiledProgram had taken its graph, and never run; the first is {first}{where}",
    "What they would write, such as a moving average, keeps its initial value.",
    "Make the CompiledProgram after the last op has been added.",
)


def check(context: Context) -> Reports:
    if late := measured_in(context).get("late_ops"):
        yield NEVER_RUN.at(
            [], count=late["count"], first=late["first"], where=f" at {late['line']}" * bool(late["line"])
        )


RULE = Rule("late-ops", check, MEASURED)
