"""Where the values of two runs part, or those of one run and one card."""

import re
from dataclasses import dataclass, field, replace
from itertools import groupby
from math import inf
from statistics import median

from progdiff.ir.run import EvaluationResult, RunRecord
from progdiff.ir.values import (  # fmt: skip
    BATCH,
    FORWARD,
    LOSS,
    PHASES,
    ROUNDING,
    SAME_MASKS,
    SMALLEST_TOLERANCE,
    UPDATE,
    WEIGHTS,
    Gap,
    Value,
    first_departure,
    floor_for,
    gap_between,
    summary_of,
)

_GROWTH_IN_A_STEP = 10
_LAST_BITS, _NO_TOLERANCE = 1e-12, 1e-30


@dataclass
class ValueDiff:
    #: In the order of the steps.
    tensors: list[Gap] = field(default_factory=list)
    is_against_one_card: bool = False
    has_measured_tolerances: bool = True
    is_exact: bool = False
    #: The first loss, or checksum of the parameters, that differs in a step after the summarised ones.
    later: Gap | None = None
    #: Why a comparison bit for bit means little.
    obstacle: str | None = None
    #: Why the summarised steps cannot be set side by side.
    unlike: str | None = None
    #: Whether the values are of steps that were repeated with fixed dropout masks, or with none.
    hides_dropout: bool = False
    #: Whether they are of steps that were repeated in full precision.
    hides_half_precision: bool = False
    #: Beside one card.
    evaluation: list[EvaluationResult] = field(default_factory=list)

    @property
    def first(self) -> Gap | None:
        if self.is_exact:
            return next((gap for gap in self.tensors if gap.departs), self.later)
        return first_departure(self.tensors) or self.later

    def first_given(self, phase: str) -> Gap | None:
        """Among the weights or the batches."""
        return next((found for found in self.tensors if found.phase == phase and found.departs), None)

    @property
    def is_a_difference(self) -> bool:
        """Whether they part though they are known to start from the same weights and batches."""
        if self.is_exact:
            return self.first is not None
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


def has_dropout(*runs: RunRecord) -> bool:
    compared = (run.get("equivalence") or {} for run in runs)
    return any(SAME_MASKS in own.get("given", ()) or "dropout" in own.get("not_covered", ()) for own in compared)


def _is_on_gpus(run: RunRecord) -> bool:
    return run.get("setting", {}).get("machine", {}).get("kind") == "gpu"


def why_not_exact(a: RunRecord, b: RunRecord) -> str | None:
    machines = [run.get("setting", {}).get("machine", {}) for run in (a, b)]
    for name in machines[0].keys() & machines[1].keys():
        if machines[0][name] != machines[1][name]:
            return f"one side's {name} is {machines[0][name]}, and the other's {machines[1][name]}"
    for run in filter(_is_on_gpus, (a, b)):
        if run["setting"]["variables"].get("$FLAGS_cudnn_deterministic", "0").lower() in ("0", "false"):
            return "GPU kernels add up in no fixed order without FLAGS_cudnn_deterministic=1"
    return None


def precision_of(run: RunRecord) -> str:
    """Of the run's own steps. Its compared ones are repeated in full precision."""
    amp = run.get("strategies", {}).get("detected", {}).get("amp")
    return "float32" if amp is None else amp["dtype"] if amp.get("dtype") in ROUNDING else "float16"


def switched_off(run: RunRecord) -> str | None:
    """What the steps go without that a run repeats for one card. It keeps their values, in place of its own steps'."""
    if has_dropout(run):
        return "its own dropout masks"
    if precision_of(run) != "float32":
        return "half precision"
    return "TF32" if _is_on_gpus(run) else None


def _is_compared(run: RunRecord) -> bool:
    return any("tolerance" in value for value in run.get("values", ()))


def _why_unlike(a: RunRecord, b: RunRecord) -> str | None:
    what = switched_off(a) or switched_off(b)
    if what and a.get("values") and b.get("values") and _is_compared(a) != _is_compared(b):
        return f"only one side was compared with one card, and so has values without {what}"
    return None


def _later(a: RunRecord, b: RunRecord, exact: bool) -> Gap | None:
    """Rounding grows from step to step. So a gap counts only if it is the first of any size."""
    losses = [zip(*(rank["loss"] for rank in run.get("ranks", ()) if rank.get("loss"))) for run in (a, b)]
    checksums = list(zip(a.get("checksums", ()), b.get("checksums", ())))
    tolerance = max(floor_for(precision_of(run)) for run in (a, b))
    is_alike = len(a.get("ranks", ())) == len(b.get("ranks", ()))
    for step, (own, other) in enumerate(zip(*losses) if is_alike else (), 1):
        if own != other:
            gaps = (
                abs(one - two) / (abs(one) or 1) if one is not None and two is not None else inf
                for one, two in zip(own, other)
                if one != two
            )
            gap = Gap(step, FORWARD, LOSS, None, max(gaps, default=inf), _NO_TOLERANCE if exact else tolerance)
            return gap if gap.departs else None
        if exact and any(one != two for one, two in checksums[step - 1 : step]):
            return Gap(step, UPDATE, "the parameters", None, _LAST_BITS, _NO_TOLERANCE)
    return None


def _allow_for_growth(gaps: list[Gap]) -> None:
    """Two runs do not start each step from one state, as a run and one card do. What rounding has left, grows."""
    left = 0.0
    for _, of_step in groupby(gaps, lambda gap: gap.step):
        computed = [gap for gap in of_step if gap.phase not in (WEIGHTS, BATCH)]
        for gap in computed:
            gap.tolerance += _GROWTH_IN_A_STEP * left
        left = median([gap.gap for gap in computed if not gap.departs] or [0])


def between_runs(a: RunRecord, b: RunRecord, exact: bool = False) -> ValueDiff:
    is_measured = _is_compared(a) or _is_compared(b)
    diff = ValueDiff(
        has_measured_tolerances=is_measured, is_exact=exact, obstacle=why_not_exact(a, b) if exact else None
    )
    if unlike := _why_unlike(a, b):
        return replace(diff, unlike=unlike, later=_later(a, b, exact) if exact else None)
    of_a = {_key(value): value for value in a.get("values", ())}
    are_equal = True
    diff.hides_dropout = has_dropout(a, b)
    diff.hides_half_precision = any(
        precision_of(run) != "float32"
        and (run.get("equivalence") or {}).get("loss_tolerance", 1) < floor_for("float16")
        for run in (a, b)
    )
    for value in b.get("values", ()):
        other = of_a.get(_key(value))
        if other is None or (gap := _in_same_layout(value, other)) is None:
            continue
        is_equal = (value["summary"], value.get("sketch")) == (other["summary"], other.get("sketch"))
        are_equal &= is_equal
        if exact:
            diff.tensors.append(_gap(value, 0 if is_equal else max(gap, _LAST_BITS), _NO_TOLERANCE))
            continue
        measured = [side["tolerance"] for side in (value, other) if "tolerance" in side]
        if measured or not is_measured or value["phase"] in (WEIGHTS, BATCH):
            diff.tensors.append(_gap(value, gap, max([SMALLEST_TOLERANCE, *measured])))
    diff.tensors = _as_in_script(diff.tensors, b)
    diff.later = _later(a, b, exact) if exact or (are_equal and diff.tensors) else None
    # Two runs draw the same dropout masks only if their own losses were equal throughout the compared steps.
    if diff.later and diff.hides_dropout and not exact and diff.later.step <= max(gap.step for gap in diff.tensors):
        diff.later = None
    diff.tensors.sort(key=lambda found: (found.step, PHASES.index(found.phase), found.name == LOSS))
    _allow_for_growth(diff.tensors if not exact else [])
    return diff
