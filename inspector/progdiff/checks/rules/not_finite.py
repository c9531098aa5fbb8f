"""The loss or a parameter became NaN or infinite."""

from progdiff.checks.context import Context
from progdiff.checks.findings import ERROR, MEASURED, WARNING
from progdiff.checks.measured import measured_in, place_of
from progdiff.checks.rule import Fault, Reports, Rule

NOT_FINITE = Fault(
    ERROR,
    "{tensor} is not finite at step {step}{origin}",
    "Nothing is learnt from there on.",
    "Keep the inputs of the op that made it in range, or lower the learning rate.",
)
RECOVERED = NOT_FINITE._replace(severity=WARNING, effect="AMP kept it from the weights, and the batch was lost.")


def check(context: Context) -> Reports:
    run = context.job.run or {}
    if first := measured_in(context).get("not_finite"):
        is_loss, origin = first.get("tensor", "loss") == "loss", first.get("origin")
        yield (
            (RECOVERED if first.get("recovered") else NOT_FINITE)
            .at(
                place_of(context, first.get("op")),
                tensor="The loss" if is_loss else f"The parameter {first['tensor']}",
                step=first.get("step"),
                origin=f": {origin}" if origin else "; the op that made it was not found",
            )
            .on(first.get("ranks", []))
        )
    elif steps := [rank["loss"].index(None) + 1 for rank in run.get("ranks", ()) if None in rank.get("loss", ())]:
        yield NOT_FINITE.at([], tensor="The loss", step=min(steps), origin="")  # all that an earlier release kept


RULE = Rule("not-finite", check, MEASURED)
