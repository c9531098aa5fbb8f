"""Data-parallel ranks take different batches, and tensor-parallel peers take the same."""

from progdiff.checks.context import Context
from progdiff.checks.findings import ERROR, MEASURED, WARNING
from progdiff.checks.measured import measured_in
from progdiff.checks.rule import Fault, Reports, Rule

SAME_BATCHES = Fault(
    WARNING,
    "Data-parallel ranks are given the same batches",
    "They all compute the same gradient, so the job trains like one card with one rank's batch.",
    "Use a DistributedBatchSampler, split an IterableDataset by rank, or seed the data by rank.",
)
SAME_LABELS = SAME_BATCHES._replace(
    what="Data-parallel ranks are given the same labels in every step, so they take the same samples",
    effect="Only their augmentation differs, so a step sees no more samples than one rank's batch has.",
)
PEERS_DIFFER = Fault(
    ERROR,
    "In step {step}, tensor-parallel peers are given different inputs or labels{where}",
    "They compute parts of one result, so some of it is trained against another sample's data.",
    "Split the data by the data-parallel rank, not by the global one. Fleet broadcasts inputs, but not labels.",
)


def check(context: Context) -> Reports:
    measured = measured_in(context)
    if ranks := measured.get("data", {}).get("same_batches"):
        yield SAME_BATCHES.at([]).on(ranks)
    if ranks := measured.get("data", {}).get("same_labels"):
        yield SAME_LABELS.at([]).on(ranks)
    if peers := measured.get("peers_inputs"):
        where = f" at {peers['line']}" if peers["line"] else ""
        yield PEERS_DIFFER.at([], step=peers["step"], where=where).on(peers["ranks"])


RULE = Rule("data-split", check, MEASURED)
