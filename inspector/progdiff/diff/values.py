"""Where the values of two runs part, or those of one run and one card."""

import re
from dataclasses import dataclass, field
from math import inf

from progdiff.ir.run import RunRecord
from progdiff.ir.values import BATCH, LOSS, PHASES, WEIGHTS, Value, gaps_between, summary_of

#: For what both runs were given, and where no run has measured what rounding does.
_UNMEASURED = 1e-4


@dataclass
class Parting:
    """One tensor of one step."""

    step: int
    phase: str
    name: str
    line: str | None
    gap: float
    tolerance: float

    @property
    def ratio(self) -> float:
        return self.gap / self.tolerance


@dataclass
class ValueDiff:
    #: In the order of the steps.
    tensors: list[Parting] = field(default_factory=list)
    is_against_one_card: bool = False
    has_measured_tolerances: bool = True

    def first(self, *phases: str) -> Parting | None:
        return next((found for found in self.tensors if found.phase in phases and found.ratio > 1), None)

    def has(self, phase: str) -> bool:
        return any(found.phase == phase for found in self.tensors)


def against_one_card(run: RunRecord) -> ValueDiff:
    compared = (value for value in run.get("values", ()) if "tolerance" in value)
    tensors = [_parting(value, inf if value["gap"] is None else value["gap"], value["tolerance"]) for value in compared]
    return ValueDiff(tensors, is_against_one_card=True)


def _parting(value: Value, gap: float, tolerance: float) -> Parting:
    return Parting(value["step"], value["phase"], value["name"], value.get("line"), gap, tolerance)


def _key(value: Value) -> tuple[int, str, str]:
    """An input is named with its line, which another commit may have moved."""
    return value["step"], value["phase"], re.sub(r":\d+$", "", value["name"])


def between_runs(a: RunRecord, b: RunRecord) -> ValueDiff:
    of_a = {_key(value): value for value in a.get("values", ())}
    is_measured = any("tolerances" in value for run in (a, b) for value in run.get("values", ()))
    diff = ValueDiff(has_measured_tolerances=is_measured)
    for value in b.get("values", ()):
        other = of_a.get(_key(value))
        if other is None or (own := summary_of(value).scaled_to(summary_of(other).elements)) is None:
            continue
        measured = [side["tolerances"] for side in (value, other) if "tolerances" in side]
        if is_measured and not measured and value["phase"] not in (WEIGHTS, BATCH):
            continue  # the comparison with one card found it to be noise, or did not get to it
        tolerances = map(max, zip((_UNMEASURED, _UNMEASURED), *measured))
        pairs = zip(gaps_between(own, summary_of(other)), tolerances)
        diff.tensors.append(_parting(value, *max(pairs, key=lambda pair: pair[0] / pair[1])))
    diff.tensors.sort(key=lambda found: (found.step, PHASES.index(found.phase), found.name == LOSS))
    return diff
