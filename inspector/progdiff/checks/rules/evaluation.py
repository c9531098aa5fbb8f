"""An evaluation on many ranks gives one card's results."""

from progdiff.checks.context import Context
from progdiff.checks.findings import MEASURED, WARNING
from progdiff.checks.rule import Fault, Reports, Rule

DEPARTS = Fault(
    WARNING,
    "The evaluation departs from one card: {summary}",
    "The reported metrics, and the checkpoint that they choose, depend on the number of ranks.",
    "A DistributedBatchSampler pads the last samples: cut what is gathered to the data set's length. Reduce sums and "
    "counts, not means. Gather a split layer's output before you read it.",
)


def check(context: Context) -> Reports:
    evaluation = (context.job.run or {}).get("evaluation", {})
    if evaluation.get("equal") is False:
        yield DEPARTS.at([], summary=evaluation["summary"])


RULE = Rule("evaluation", check, MEASURED)
