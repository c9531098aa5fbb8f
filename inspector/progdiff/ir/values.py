"""Summaries of a run's tensors, and how far two of them are apart.

A summary is a count, a sum and a sum of squares. These add up over the parts of a tensor however it is divided, so a
job on many ranks can be set beside one card without knowing its layout, and without keeping a tensor.
"""

from collections.abc import Iterable
from math import inf, isfinite, sqrt
from typing import NamedTuple, TypedDict

#: What a step starts from, and then what it computes, in its order.
WEIGHTS, BATCH, FORWARD, BACKWARD, UPDATE = PHASES = ("weights", "batch", "forward", "backward", "update")
#: The tensor of a layer that each phase is judged by.
TENSOR_OF = {WEIGHTS: "initial value", BATCH: "value", FORWARD: "output", BACKWARD: "gradient", UPDATE: "update"}
LOSS = "loss"


class Summary(NamedTuple):
    elements: float
    total: float
    squares: float

    @property
    def norm(self) -> float:
        return sqrt(self.squares)

    @property
    def is_finite(self) -> bool:
        return isfinite(self.total) and isfinite(self.squares)

    def scaled_to(self, elements: float) -> "Summary | None":
        """As one of its copies, or as that many copies. None if neither count is a multiple of the other."""
        fewer, more = sorted((self.elements, elements))
        if not fewer or more % fewer:
            return None
        share = elements / self.elements
        return Summary(elements, self.total * share, self.squares * share)


def added(summaries: Iterable[Summary]) -> Summary:
    return Summary(*map(sum, zip(Summary(0, 0, 0), *summaries)))


class Gaps(NamedTuple):
    """Each estimates the norm of the difference of two tensors, as a share of their own.

    A factor shows in the norm. Other values of the same size, as a wrong slice gives, show in the sum.
    """

    norm: float
    total: float


def gaps_between(one: Summary, other: Summary) -> Gaps:
    if not (one.is_finite and other.is_finite):
        return Gaps(0, 0) if one.is_finite == other.is_finite else Gaps(inf, inf)
    norm = max(one.norm, other.norm)
    if not norm:
        return Gaps(0, 0)
    # Errors of one sign add up in a sum, as the values themselves then do.
    size_of_sum = max(norm, abs(one.total), abs(other.total))
    return Gaps(abs(one.norm - other.norm) / norm, abs(one.total - other.total) / size_of_sum)


class Value(TypedDict, total=False):
    """One tensor of one step, over all ranks."""

    step: int
    phase: str
    #: A layer's path in the forward phase, and otherwise a parameter's or an input's name.
    name: str
    #: Where the layer is called, as in `model.py:12`.
    line: str | None
    summary: list[float | None]
    #: From one card, if it was compared: the gap that comes nearest to its tolerance, or furthest beyond it.
    gap: float | None
    tolerance: float
    #: What rounding does to its norm, and to its sum.
    tolerances: list[float]


def damage_in(value: Value) -> str | None:
    """What its types cannot say."""
    if missing := {"step", "phase", "name", "summary", *["gap"] * ("tolerance" in value)} - value.keys():
        return f"`{min(missing)}` is missing"
    if value["phase"] not in PHASES:
        return f"{value['phase']!r} is no phase"
    count, _, squares = value["summary"] if len(value["summary"]) == len(Summary._fields) else (None, None, None)
    if count is None or not 0 <= count < inf or (squares or 0) < 0:
        return "`summary` is not a count, a sum and a sum of squares"
    tolerances = value.get("tolerances", [1, 1])
    if len(tolerances) != len(Gaps._fields) or not min(value.get("tolerance", 1), *tolerances) > 0:
        return "its tolerances are not two positive numbers"
    return None


def summary_of(value: Value) -> Summary:
    """JSON has null for what is not finite."""
    return Summary(*(inf if number is None else number for number in value["summary"]))


def layer_of(phase: str, name: str) -> str:
    is_parameter = phase in (WEIGHTS, BACKWARD, UPDATE)
    return (name.rpartition(".")[0] or name) if is_parameter else name


def percent(share: float) -> str:
    return f"{100 * share:.2g}%" if share < 0.1 else f"{share:.0%}"


def tensor_in_words(phase: str, name: str) -> str:
    if name == LOSS:
        return "the loss"
    return f"the {TENSOR_OF[phase]} of {'layer ' if phase == FORWARD else ''}{name}"
