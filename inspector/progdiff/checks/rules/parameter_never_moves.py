"""A trainable parameter had the same values after every step."""

from progdiff.checks.context import Context
from progdiff.checks.findings import ERROR, MEASURED, WARNING
from progdiff.checks.measured import measured_in, updates_of
from progdiff.checks.rule import Fault, Reports, Rule

_ON_PURPOSE = "If it is frozen on purpose, say so with trainable=False."
_CUT = "Look for stop_gradient, or an op with no gradient, between it and the loss."
_REASONS = {
    "zero gradient": (
        WARNING,
        "its gradient was zero in every step that was watched",
        "If only rare samples reach it, raise --steps. Otherwise look for a mask, a factor of 0 or a dead activation.",
    ),
    "recomputed": (
        ERROR,
        "it is used under recompute, which gives no gradients when none of its inputs needs one",
        "Set stop_gradient = False on the input of the recomputed block, or pass use_reentrant=False.",
    ),
    "rate is zero": (
        ERROR,
        "the learning rate is always 0",
        "Check the rate, and that the script steps its scheduler.",
    ),
    "detached": (
        ERROR,
        "it was given new memory after it was fused, and the optimizer updates only the fused buffer",
        "Cast the parameters (amp.decorate at level O2) before fusing them, not after.",
    ),
    "stale optimizer": (
        ERROR,
        "the optimizer holds only other parameters, which get no gradient",
        "Create the optimizer after whatever replaces the model's parameters, such as shard_layer or a copy.",
    ),
    "cut off": (ERROR, "it was given to the optimizer, but no gradient reaches it", _CUT),
    "no gradient": (WARNING, "no gradient reaches it", f"{_CUT} {_ON_PURPOSE}"),
    "not optimised": (WARNING, "it was not given to the optimizer", f"Add it to the parameters. {_ON_PURPOSE}"),
    "unused": (WARNING, "the loss does not depend on it", f"Use it, or leave it out. {_ON_PURPOSE}"),
    "own rate is zero": (WARNING, "its own learning rate is 0", _ON_PURPOSE),
    "too small": (WARNING, "its updates are zero, or too small to change it", "Check its gradient and the rate."),
}


def check(context: Context) -> Reports:
    for unmoved in measured_in(context).get("unmoved", ()):
        severity, why, fix = _REASONS.get(unmoved["reason"], _REASONS["too small"])
        if unmoved["reason"] == "no gradient" and (ops := measured_in(context).get("without_gradient")):
            why, fix = f"{why}, and Paddle has no gradient for {ops[0]}", "Use that op for inference only."
        fault = Fault(severity, f"A parameter never moves: {why}", "It keeps its initial values.", fix)
        name, ranks = unmoved["parameter"], unmoved["ranks"]
        yield fault.at(updates_of(context, name, ranks), name).on(ranks)


RULE = Rule("parameter-never-moves", check, MEASURED)
