"""Where the values of two runs part, or those of one run and one card."""

import re
from dataclasses import dataclass, field, replace
from math import inf

from progdiff.ir.run import EvaluationResult, RunRecord
from progdiff.ir.values import (  # fmt: skip
    BATCH,
    LOSS,
    PHASES,
    SAME_MASKS,
    SMALLEST_TOLERANCE,
    WEIGHTS,
    Gap,
    Value,
    first_departure,
    gap_between,
    summary_of,
)


@dataclass
class ValueDiff:
    #: In the order of the steps.
    tensors: list[Gap] = field(default_factory=list)
    is_against_one_card: bool = False
    has_measured_tolerances: bool = True
    #: Whether the values are of steps that were repeated with fixed dropout masks, or with none.
    hides_dropout: bool = False
    #: Beside one card.
    evaluation: list[EvaluationResult] = field(default_factory=list)

    @property
    def first(self) -> Gap | None:
        return first_departure(self.tensors)

    def first_given(self, phase: str) -> Gap | None:
        """Among the weights or the batches."""
        return next((found for found in self.tensors if found.phase == phase and found.departs), None)

    @property
    def is_a_difference(self) -> bool:
        """Whether they part though they are known to start from the same weights and batches."""
        return self.first is not None and all(self.has(own) and not self.first_given(own) for own in (WEIGHTS, BATCH))

    def has(self, phase: str) -> bool:
        return any(found.phase == phase for found in self.tensors)


def against_one_card(run: RunRecord) -> ValueDiff:
    compared = (value for value in run.get("values", ()) if "tolerance" in value)
    tensors = [_gap(value, inf if value["gap"] is None else value["gap"], value["tolerance"]) for value in compared]
    return ValueDiff(
        _as_in_script(tensors, run), is_against_one_card=True, evaluation=run.get("evaluation", {}).get("results", [])
    )


def _as_in_script(gaps: list[Gap], run: RunRecord) -> list[Gap]:
    paths = run.get("parameter_paths", {})
    return [replace(gap, name=paths.get(gap.name, gap.name)) for gap in gaps] if paths else gaps


def _gap(value: Value, gap: float, tolerance: float) -> Gap:
    return Gap(value["step"], value["phase"], value["name"], value.get("line"), gap, tolerance)


def _key(value: Value) -> tuple[int, str, str]:
    """An input is named with its line, which another commit may have moved."""
    return value["step"], value["phase"], re.sub(r":\d+$", "", value["name"])


def _in_same_layout(one: Value, other: Value) -> float | None:
    own, expected = summary_of(one), summary_of(other)
    if one.get("layout") != other.get("layout"):
        own = own._replace(sketch=())
    scaled = own.scaled_to(expected.elements)
    return scaled and gap_between(scaled, expected)


def between_runs(a: RunRecord, b: RunRecord) -> ValueDiff:
    of_a = {_key(value): value for value in a.get("values", ())}
    is_measured = any("tolerance" in value for run in (a, b) for value in run.get("values", ()))
    diff = ValueDiff(has_measured_tolerances=is_measured)
    compared = [run.get("equivalence") or {} for run in (a, b)]
    diff.hides_dropout = any(
        SAME_MASKS in own.get("given", ()) or "dropout" in own.get("not_covered", ()) for own in compared
    )
    for value in b.get("values", ()):
        other = of_a.get(_key(value))
        if other is None or (gap := _in_same_layout(value, other)) is None:
            continue
        measured = [side["tolerance"] for side in (value, other) if "tolerance" in side]
        if measured or not is_measured or value["phase"] in (WEIGHTS, BATCH):
            diff.tensors.append(_gap(value, gap, max([SMALLEST_TOLERANCE, *measured])))
    diff.tensors = _as_in_script(diff.tensors, b)
    diff.tensors.sort(key=lambda found: (found.step, PHASES.index(found.phase), found.name == LOSS))
    return diff
