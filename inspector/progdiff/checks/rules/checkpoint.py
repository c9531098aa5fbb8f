"""The files of a checkpoint hold the whole model between them."""

from progdiff.checks.context import Context
from progdiff.checks.findings import MEASURED, WARNING
from progdiff.checks.measured import measured_in
from progdiff.checks.rule import Fault, Reports, Rule

INCOMPLETE = Fault(
    WARNING,
    "The ranks' files of the checkpoint of step {step}{where} together lack part of the model",
    "A model that is loaded from them keeps random values there.",
    "Let one rank also save the parameters that no rank owns, and let every stage and part save its own.",
)


def check(context: Context) -> Reports:
    if saved := measured_in(context).get("incomplete_checkpoint"):
        for name in saved["missing"]:
            yield INCOMPLETE.at([], name, step=saved["step"], where=f" ({saved['line']})" if saved["line"] else "")


RULE = Rule("checkpoint", check, MEASURED)
