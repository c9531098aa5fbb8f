"""Some ranks ran the model for training and dropped the result, while their peers did not."""

from progdiff.checks.context import Context
from progdiff.checks.findings import MEASURED, WARNING
from progdiff.checks.measured import measured_in
from progdiff.checks.rule import Fault, Reports, Rule

SKIPPED = Fault(
    WARNING,
    "In step {step}, only some ranks run a forward pass{where} that no backward pass follows",
    "A rank that skips a batch by itself runs out of batches first, and the others then wait for it forever.",
    "All-reduce the decision to skip with max, so that every rank skips. If the call only evaluates, put it under "
    "`paddle.no_grad()`.",
)


def check(context: Context) -> Reports:
    if skipped := measured_in(context).get("skipped_batch"):
        where = f" at {skipped['line']}" if skipped["line"] else ""
        yield SKIPPED.at([], step=skipped["step"], where=where).on(skipped["ranks"])


RULE = Rule("skipped-batch", check, MEASURED)
