"""Summaries of a run's tensors, how far two of them are apart, and which of a step's departs first.

A summary is a count, a sum, a sum of squares and a sketch. The sketch is 16 sums, in which each value has a sign that
is drawn from its position. So it sees a permutation, and two sketches differ by about the norm of their tensors'
difference. All of these add up over the parts of a tensor, and none lets the tensor be recovered.
"""

import base64
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import dist, hypot, inf, isfinite, sqrt
from typing import NamedTuple, TypedDict

#: What a step starts from, what it computes, and what else it leaves for the next; in its order.
PHASES = ("weights", "batch", "forward", "backward", "update", "state")
WEIGHTS, BATCH, FORWARD, BACKWARD, UPDATE, STATE = PHASES
#: The tensor of a layer that each phase is judged by.
TENSOR_OF = dict(zip(PHASES, ("initial value", "value", "output", "gradient", "update", "state")))
LOSS, SAME_MASKS = "loss", "the same dropout masks"
SKETCH = struct.Struct("<16f")
#: The share of a value that one rounding error is.
ROUNDING = {"float64": 2**-52, "float32": 2**-23, "tf32": 2**-10, "float16": 2**-10, "bfloat16": 2**-7}
#: No gap below this share counts, whatever was measured.
SMALLEST_TOLERANCE = 1e-4
_LARGEST_FLOAT32 = 3.4e38


class Summary(NamedTuple):
    elements: float
    total: float
    squares: float
    #: Empty where positions mean nothing.
    sketch: tuple[float, ...] = ()

    @property
    def norm(self) -> float:
        return sqrt(self.squares)

    @property
    def is_finite(self) -> bool:
        return isfinite(self.total) and isfinite(self.squares)

    def times(self, copies: float) -> "Summary":
        """As that many copies of its tensor."""
        sketch = tuple(copies * entry for entry in self.sketch)
        return Summary(self.elements * copies, self.total * copies, self.squares * copies, sketch)

    def scaled_to(self, elements: float) -> "Summary | None":
        """As one of its copies, or as that many copies. None if neither count is a multiple of the other."""
        fewer, more = sorted((self.elements, elements))
        return self.times(elements / self.elements)._replace(elements=elements) if fewer and not more % fewer else None


def added(summaries: Iterable[Summary]) -> Summary:
    parts = list(summaries)
    sketch = tuple(map(sum, zip(*(part.sketch for part in parts))))
    elements, total, squares = (sum(column) for column in zip((0, 0, 0), *(part[:3] for part in parts)))
    return Summary(elements, total, squares, sketch)


def packed(sketch: Sequence[float]) -> str:
    entries = (entry if abs(entry) < _LARGEST_FLOAT32 else inf for entry in sketch)
    return base64.b64encode(SKETCH.pack(*entries)).decode() if sketch else ""


def unpacked(text: str) -> tuple[float, ...]:
    return SKETCH.unpack(base64.b64decode(text)) if text else ()


def size_of(summary: Summary) -> float:
    """What its gaps are a share of. With its sketch's own size, a factor of 1.02 is a gap of just 2%."""
    return max(hypot(*summary.sketch), summary.norm / 2) if summary.sketch else summary.norm


def gap_between(own: Summary, expected: Summary) -> float:
    """An estimate of the norm of their difference, as a share of the expected one's."""
    if not (own.is_finite and expected.is_finite):
        return 0 if own.is_finite == expected.is_finite else inf
    if not expected.norm:
        return float(bool(own.norm))
    in_norm = abs(own.norm - expected.norm) / expected.norm
    if own.sketch and expected.sketch:
        return max(in_norm, dist(own.sketch, expected.sketch) / size_of(expected))
    # Errors of one sign add up in a sum, as the values themselves then do.
    return max(in_norm, abs(own.total - expected.total) / max(expected.norm, abs(expected.total)))


@dataclass
class Gap:
    """One tensor of one step, beside another run's or one card's."""

    step: int
    phase: str
    name: str
    line: str | None
    gap: float
    tolerance: float
    #: The rank that departs most, unless all do alike.
    rank: int | None = None

    @property
    def ratio(self) -> float:
        return self.gap / self.tolerance

    @property
    def departs(self) -> bool:
        return self.ratio > 1


def _where_outputs_part(outputs: list[Gap]) -> Gap | None:
    """The first that departs and takes most of the later ones with it. A layer may hand on a partial sum."""
    later, began = 0, None
    for count, gap in enumerate(reversed(outputs), 1):
        later += gap.departs
        if gap.departs and 2 * later >= count:
            began = gap
    return began


def first_departure(gaps: Iterable[Gap]) -> Gap | None:
    """Of gaps in the order of the steps. Gradients, updates and state decide, and the rest say where it began."""
    steps: dict[int, list[Gap]] = {}
    for gap in gaps:
        steps.setdefault(gap.step, []).append(gap)
    for own in steps.values():
        deciding = next((gap for gap in own if gap.phase in (BACKWARD, UPDATE, STATE) and gap.departs), None)
        if deciding is None:
            continue
        if deciding.phase != BACKWARD and any(gap.phase == BACKWARD for gap in own):
            return deciding
        output = _where_outputs_part([gap for gap in own if gap.phase == FORWARD and gap.name != LOSS])
        return output or next((gap for gap in own if gap.name == LOSS and gap.departs), deciding)
    return None


class Value(TypedDict, total=False):
    """One tensor of one step, over all ranks."""

    step: int
    phase: str
    #: A layer's path in the forward phase, and otherwise a parameter's or an input's name.
    name: str
    #: Where the layer is called, as in `model.py:12`.
    line: str | None
    summary: list[float | None]
    #: Two runs' sketches compare only if their `layout` is the same.
    sketch: str
    layout: str
    #: From one card, if it was compared.
    gap: float | None
    tolerance: float


def damage_in(value: Value) -> str | None:
    """What its types cannot say."""
    if missing := {"step", "phase", "name", "summary", *["gap"] * ("tolerance" in value)} - value.keys():
        return f"`{min(missing)}` is missing"
    if value["phase"] not in PHASES:
        return f"{value['phase']!r} is no phase"
    count, _, squares = value["summary"] if len(value["summary"]) == 3 else (None, None, None)
    if count is None or not 0 <= count < inf or (squares or 0) < 0:
        return "`summary` is not a count, a sum and a sum of squares"
    try:
        unpacked(value.get("sketch", ""))
    except (ValueError, struct.error):
        return "`sketch` is not 16 numbers"
    return None if value.get("tolerance", 1) > 0 else "`tolerance` is not positive"


def summary_of(value: Value) -> Summary:
    """JSON has null for what is not finite."""
    elements, total, squares = (inf if number is None else number for number in value["summary"])
    return Summary(elements, total, squares, unpacked(value.get("sketch", "")))


def layer_of(phase: str, name: str) -> str:
    return name if phase in (BATCH, FORWARD) else name.rpartition(".")[0] or name.partition("/")[0]


def percent(share: float) -> str:
    return f"{100 * share:.2g}%" if share < 0.1 else f"{share:.0%}"


def difference_in_words(share: float) -> str:
    return "in its last bits" if share < ROUNDING["float32"] else f"by {percent(share)}"


def tensor_in_words(phase: str, name: str) -> str:
    if name == LOSS:
        return "the loss"
    parameter, _, slot = name.partition("/")
    if slot == "average":
        return f"the average of {parameter}"
    if slot:
        return f"the optimizer's {slot} of {parameter}"
    return (
        f"the change of {name}"
        if phase == STATE
        else f"the {TENSOR_OF[phase]} of {'layer ' * (phase == FORWARD)}{name}"
    )


def floor_for(precision: str) -> float:
    """The least tolerance of what is computed in it."""
    return max(SMALLEST_TOLERANCE, 4 * ROUNDING[precision])
