"""The optimizer starts from the parameters, and what it is asked to do reaches some of them."""

from progdiff.checks.context import Context
from progdiff.checks.findings import ERROR, MEASURED, WARNING
from progdiff.checks.measured import measured_in
from progdiff.checks.rule import Fault, Reports, Rule

STALE = Fault(
    ERROR,
    "Master weights disagree with their parameters before the first update",
    "The update overwrites the parameters with the master weights, so what was loaded into them is lost.",
    "Load the weights before the optimizer is sharded or makes its master weights, or load its state too.",
)
IDLE = Fault(
    WARNING,
    "The optimizer's {setting} reaches no parameter",
    "The job trains without it.",
    "`apply_decay_param_fun` is given a parameter's `name`, not its key in the state dict; and a clip passes over "
    "parameters whose `need_clip` is false.",
)


def check(context: Context) -> Reports:
    measured = measured_in(context)
    for name in measured.get("stale_master_weights", ()):
        yield STALE.at([], name)
    for setting in measured.get("idle_settings", ()):
        yield IDLE.at([], setting=setting)


RULE = Rule("optimizer-state", check, MEASURED)
