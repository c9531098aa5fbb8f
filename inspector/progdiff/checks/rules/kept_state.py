"""Buffers, averages and the layers' mode: what a job keeps beside its parameters."""

from progdiff.checks.context import Context
from progdiff.checks.findings import ERROR, MEASURED, WARNING
from progdiff.checks.measured import measured_in
from progdiff.checks.rule import Fault, Reports, Rule

DRIFTED = Fault(
    ERROR,
    "The replicas' copies of {name} differ from step {step}{where}",
    "Each rank trains or evaluates a model of its own, and a checkpoint holds only one of them.",
    "All-reduce what it is updated from, or update it after the weights have been handed round.",
)
WRITTEN_TWICE = Fault(
    WARNING,
    "{name} is written again in the backward pass, as recompute runs its layer twice{where}",
    "It moves twice in each step, which changes evaluation results.",
    "Keep that layer outside the recomputed block.",
)
LOST_IN_ROUNDING = Fault(
    WARNING,
    "What is added to {name} is lost in {dtype}'s rounding{where}",
    "It stops following its values.",
    "Keep it in float32.",
)
OTHER_MODES = Fault(
    ERROR,
    "In step {step}, only some ranks train with {layer} in evaluation mode",
    "Those train without dropout or batch statistics, and the others with them.",
    "Call `train()` again after the evaluation, on the ranks that called `eval()`.",
)


def check(context: Context) -> Reports:
    measured = measured_in(context)
    for fault, state in (
        (DRIFTED, measured.get("state_drift")),
        (WRITTEN_TWICE, measured.get("written_twice")),
        (LOST_IN_ROUNDING, measured.get("lost_in_rounding")),
    ):
        if state:
            where = f"; it is written at {state['line']}" if state["line"] else ""
            details = {"name": state["name"], "step": state["step"], "dtype": state.get("dtype"), "where": where}
            yield fault.at([], None, **details).on(state["ranks"])
    if modes := measured.get("other_modes"):
        layer = f"the layer {modes['layer']}" if modes["layer"] else "the model"
        yield OTHER_MODES.at([], step=modes["step"], layer=layer).on(modes["ranks"])


RULE = Rule("kept-state", check, MEASURED)
