"""A semi-automatic input that is declared to be replicated was seen to differ between ranks."""

from progdiff.checks.context import Context
from progdiff.checks.findings import ERROR, MEASURED
from progdiff.checks.measured import measured_in
from progdiff.checks.rule import Fault, Reports, Rule

DIFFERS = Fault(
    ERROR,
    "Input {input} of the model is declared Replicate, but differs between ranks in step {step}",
    "Paddle takes the ranks' gradients to be equal and reduces none, so the replicas drift apart.",
    "Declare it as Shard along the dimension that the ranks divide, or give every rank the same data.",
)


def check(context: Context) -> Reports:
    if differing := measured_in(context).get("replicated_input"):
        yield DIFFERS.at([], input=differing["input"], step=differing["step"]).on(differing["ranks"])


RULE = Rule("replicated-input", check, MEASURED)
