"""The slices of one tensor draw dropout masks of their own, and its copies draw the same."""

from progdiff.checks.context import Context
from progdiff.checks.findings import ERROR, MEASURED, WARNING
from progdiff.checks.measured import measured_in
from progdiff.checks.rule import Fault, Reports, Rule

SAME = Fault(
    WARNING,
    "Tensor-parallel peers draw the same dropout mask for different slices of a tensor{where}",
    "The same places are dropped in every slice, which regularises less than one card's mask would.",
    "Draw it under `get_rng_state_tracker().rng_state(...)` with a seed that differs between the peers.",
)
OTHER = Fault(
    ERROR,
    "Tensor-parallel peers draw different dropout masks for one activation{where}",
    "They go on with different values, so their copies of the weights get different gradients.",
    "Give the peers one global seed, and use the tracker's `local_seed` only between a column and a row layer.",
)


def check(context: Context) -> Reports:
    if same := measured_in(context).get("same_dropout_masks"):
        yield SAME.at([], where=f" at {same['line']}" if same["line"] else "").on(same["ranks"])
    if other := measured_in(context).get("other_dropout_masks"):
        yield OTHER.at([], where=f" at {other['line']}" if other["line"] else "").on(other["ranks"])


RULE = Rule("dropout-masks", check, MEASURED)
