"""What the analysis knows of a value. Ops are referred to by their position in the flow."""

from enum import Enum
from typing import NamedTuple

from msgspec import Struct

from progdiff.checks.context import RankGroup


class Placement(str, Enum):
    """What the ranks along one axis hold."""

    REPLICATED = "replicated"
    #: Three kinds of slice of one value: by sample, by sample after an all-to-all, and by feature or weight.
    BATCH = "sharded by sample"
    ROUTED = "sharded by expert"
    SPLIT = "split"
    PARTIAL = "partial"
    OWNED = "owned"
    VARYING = "varying"

    __hash__ = str.__hash__


REPLICATED, BATCH, ROUTED, SPLIT, PARTIAL, OWNED, VARYING = Placement
SHARDED = frozenset({BATCH, ROUTED, SPLIT, VARYING})
#: One for each axis of the mesh.
Places = tuple[Placement, ...]


def placed(places: Places, axis: int, placement: Placement) -> Places:
    return (*places[:axis], placement, *places[axis + 1 :])


class Slip(Enum):
    """The ways in which an op can get a placement wrong."""

    PARTIAL_USED = "partial used"
    PARTIAL_GRADIENT_USED = "partial gradient used"
    WRONG_GROUP = "wrong group"
    SHARDS_SUMMED = "shards summed"
    SPLIT_WEIGHTS_SUMMED = "split weights summed"
    SUMMED_AGAIN = "summed again"
    NOT_A_SUM = "not a sum"
    ADDED_ON_EACH_RANK = "added on each rank"
    NOT_GATHERED = "not gathered"
    COPIES_GATHERED = "copies gathered"
    WRONG_SHARDS = "wrong shards"
    ONE_PART_KEPT = "one part kept"
    WRONG_ROOT = "wrong root"
    OWN_FACTOR = "own factor"
    OWN_ADDITION = "own addition"


class Flaw(NamedTuple):
    slip: Slip
    group: RankGroup
    #: The op at which it went wrong, then any that show it.
    positions: tuple[int, ...]
    #: Whether the value was already one parameter's gradient.
    is_of_parameter: bool = False


class Doubt(NamedTuple):
    """Why a value was not followed exactly."""

    reason: str
    #: Whether even its placement is a guess.
    is_total: bool = False


class Tensor(Struct, frozen=True):
    """A value of the forward pass, or of the optimizer's state."""

    places: Places
    flaw: Flaw | None = None
    doubt: Doubt | None = None
    has_data: bool = False
    has_weights: bool = False
    #: The parameter that it is, behind any casts and broadcasts.
    parameter: str | None = None
    constant: float | None = None
    #: The op that made it partial, or that made it differ between ranks.
    origin: int = -1
    #: Collectives that it passed while it stayed partial.
    missed: tuple[int, ...] = ()
    #: An op that added a whole value to this partial one.
    overcount: int | None = None
    is_split_on_last: bool = False
    #: Whether it sums up many samples, as a loss or a count does.
    is_pooled: bool = False
    #: The axes over which such a summary of each rank's batch was reduced.
    pooled_over: frozenset[int] = frozenset()
    #: Its size, relative to the same quantity on one rank's batch: n for a count that n ranks add up.
    weight: float | None = 1.0
    #: The number of ranks whose samples it gathers only for the sake of their shape.
    gathered: int = 1


class Seed(NamedTuple):
    """The start of a backward pass."""

    group: RankGroup
    #: The op that fills the loss's gradient, then those that scale it.
    positions: tuple[int, ...]
    #: Constants that the loss was multiplied by. Each may be the model's own, or a step towards the average.
    tail: tuple[float, ...]
    #: How many ranks compute a loss of their own.
    ranks: int
    #: Whether the loss adds up its samples, so that a sum over ranks is as good as a mean.
    is_sum: bool


class Term(Struct, frozen=True):
    """One contribution to a gradient."""

    places: Places
    #: Its size relative to the gradient of the mean loss, once any parts are added up.
    factor: float | None
    seed: Seed | None
    flaw: Flaw | None = None
    doubt: Doubt | None = None
    #: The parameter whose gradient it is, and the op that made it so.
    owner: str | None = None
    source: int = -1
    #: The op that made it partial.
    origin: int = -1
    #: The ops since then that reduced, scaled, unscaled or accumulated it.
    trail: tuple[int, ...] = ()
    #: A sum over ranks that already held the same value.
    repeated: int | None = None
    #: The reduce that left it on one rank.
    reduced_to: int | None = None
    unscalings: tuple[int, ...] = ()
    accumulations: tuple[tuple[int, str], ...] = ()
    #: The square root whose result clips it.
    clipped_by: int | None = None
    crosses_stages: bool = False


class Gradient(Struct, frozen=True):
    terms: tuple[Term, ...]


class Part(NamedTuple):
    """One gradient's share in a summary."""

    parameter: str
    places: Places
    #: The op that read the gradient.
    reader: int
    #: The all-reduces that the share has passed, and the constants that it was multiplied by.
    reductions: tuple[int, ...] = ()
    factor: float | None = 1.0


class Summary(Struct, frozen=True):
    """A number that stands for many gradients: their squared norm, or whether one overflowed."""

    parts: tuple[Part, ...]
    #: Once the square root is taken, that op; the value is then a clipping coefficient or leads to one.
    root: int | None = None
    #: Whether part of it came by a way that was not followed.
    is_incomplete: bool = False


#: A list stands for a fused buffer or a vector of tensors.
Value = Tensor | Gradient | Summary | list["Value"]


def describe(value: Value, axes: list[str]) -> str:
    """As `show --ops` and the TUI print it."""
    if isinstance(value, list):
        return " | ".join(dict.fromkeys(describe(member, axes) for member in value))
    if isinstance(value, Summary):
        return "summary of gradients"
    told = []
    for part in value.terms if isinstance(value, Gradient) else (value,):
        places = ", ".join(
            f"{place.value} on {axis}" if axes[1:] else place.value for place, axis in zip(part.places, axes)
        )
        factor = f" ×{part.factor:.4g}" if isinstance(part, Term) and part.factor not in (None, 1) else ""
        told.append("unknown" if part.doubt and part.doubt.is_total else places + factor)
    return " + ".join(dict.fromkeys(told))
