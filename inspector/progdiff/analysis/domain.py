"""What the analysis knows of a value. Ops are referred to by their position in the flow."""

from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from progdiff.analysis.ranks import RankGroup


class Placement(NamedTuple):
    """What the ranks along one axis hold."""

    kind: str
    #: The dimension that a shard is cut along. A weight has none until its use decides, and a gradient needs none.
    dim: int | None = None
    #: Where a reshape has merged that dimension with an outer one, the length between two cuts.
    block: int | None = None

    @property
    def bare(self) -> "Placement":
        return self if self.dim is None else Placement(self.kind)

    def __str__(self) -> str:
        return self.kind if self.dim is None else f"{self.kind} (dim {self.dim})"


REPLICATED, VARYING, OWNED, UNKNOWN = map(Placement, ("replicated", "varying", "owned", "unknown"))
#: A rank's own samples, and those that an all-to-all has brought to its experts.
OWN_SAMPLES = BATCH, ROUTED = Placement("sharded by sample"), Placement("sharded by expert")
#: Shards of one tensor: a split weight's features, and the slices that ranks take of an activation.
SHARDS = SPLIT, SLICED = Placement("split"), Placement("sliced")
#: By how the ranks' parts combine into the whole.
PARTIALS = {how: Placement("partial" if how == "sum" else f"partial {how}") for how in ("sum", "mean", "max", "min")}
PARTIAL = PARTIALS["sum"]
DIFFERING = frozenset({*OWN_SAMPLES, *SHARDS, VARYING})
_CHAIN = (REPLICATED, VARYING, BATCH)
#: One for each axis of the mesh.
Places = tuple[Placement, ...]


def placed(places: Places, axis: int, placement: Placement) -> Places:
    return (*places[:axis], placement, *places[axis + 1 :])


def join_placements(first: Placement, second: Placement) -> Placement:
    """The most that holds for both. Equal copies are a case of unrelated ones, and those of each rank's own."""
    if first in _CHAIN and second in _CHAIN:
        return max(first, second, key=_CHAIN.index)
    return first if first == second else UNKNOWN


class Misuse(Enum):
    """The ways in which an op can take a placement for another."""

    PARTIAL_USED, PARTIAL_GRADIENT_USED, WRONG_GROUP, SHARDS_SUMMED = auto(), auto(), auto(), auto()
    SPLIT_WEIGHTS_SUMMED, SUMMED_AGAIN, NOT_A_SUM, MEANS_SUMMED = auto(), auto(), auto(), auto()
    ADDED_ON_EACH_RANK, NOT_GATHERED, COPIES_GATHERED, WRONG_SHARDS = auto(), auto(), auto(), auto()
    ONE_PART_KEPT, WRONG_ROOT, OWN_FACTOR, OWN_ADDITION = auto(), auto(), auto(), auto()


class Violation(NamedTuple):
    misuse: Misuse
    group: RankGroup
    #: The op at which it went wrong, then any that show it.
    positions: tuple[int, ...]
    #: Whether the value was already one parameter's gradient.
    is_of_parameter: bool = False


class Excess(NamedTuple):
    """A factor that a reduction has put on a value. It is a violation unless the next op divides it out."""

    factor: float
    #: None on a loss, whose factor is weighed when its gradient arrives.
    violation: Violation | None


class Tensor(Struct, frozen=True):
    """A value of the forward pass, or of the optimizer's state."""

    places: Places
    violation: Violation | None = None
    #: Why it is not proven to be what one process has.
    unproven: str | None = None
    has_data: bool = False
    has_weights: bool = False
    #: The parameter that it is, behind any casts and broadcasts.
    parameter: str | None = None
    constant: float | None = None
    #: The op that made it partial, or that made it differ between ranks.
    origin: int = -1
    #: The reductions over other axes that it passed while it stayed partial.
    missed: tuple[int, ...] = ()
    #: An op that added a whole value to this partial one.
    overcount: int | None = None
    excess: Excess | None = None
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
    #: The constants that the loss was multiplied by last.
    constants: tuple[float, ...]
    #: How many ranks compute a loss of their own, and how many a part of one sum.
    ranks: int
    parts: int
    #: Whether the loss adds up its samples, so that a sum over ranks is as good as a mean.
    is_sum: bool


class Term(Struct, frozen=True):
    """One summand of a gradient, with its coefficient."""

    places: Places
    #: Its size relative to what one process has, once any parts are added up.
    factor: float | None
    #: None for what is added to a gradient, such as weight decay.
    seed: Seed | None
    #: Terms with the same summand are multiples of one tensor, so their coefficients add.
    summand: object = None
    violation: Violation | None = None
    unproven: str | None = None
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
    #: What has been added to it that is no gradient.
    addends: tuple[Term, ...] = ()

    def changed(self, change: Callable[[Term], Term]) -> "Gradient":
        return Gradient(tuple(map(change, self.terms)), tuple(map(change, self.addends)))

    def unproven(self, reason: str, is_lost: bool = False) -> "Gradient":
        """Its size is no longer known, nor its placement if `is_lost`."""

        def forget(term: Term) -> Term:
            places = (UNKNOWN,) * len(term.places) if is_lost else term.places
            return replace(term, places=places, factor=None, unproven=reason if is_lost else term.unproven or reason)

        return self.changed(forget)


class Share(NamedTuple):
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

    shares: tuple[Share, ...]
    #: Once the square root is taken, that op; the value is then a clipping coefficient or leads to one.
    root: int | None = None
    #: Whether part of it came by a way that was not followed.
    is_incomplete: bool = False


#: A list stands for a fused buffer or a vector of tensors.
Value = Tensor | Gradient | Summary | list["Value"]


def flattened(values: list[Value]) -> list[Value]:
    if list not in map(type, values):
        return values
    return [leaf for value in values for leaf in (flattened(value) if isinstance(value, list) else [value])]


def join(first: Value, second: Value) -> Value:
    """What holds after a branch, of a variable that is the one or the other."""
    if first == second:
        return first
    if isinstance(first, list) and isinstance(second, list) and len(first) == len(second):
        return [join(*pair) for pair in zip(first, second)]
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return Tensor(
            tuple(map(join_placements, first.places, second.places)),
            first.violation or second.violation,
            first.unproven or second.unproven,
            first.has_data or second.has_data,
            first.has_weights or second.has_weights,
            first.parameter if first.parameter == second.parameter else None,
            origin=max(first.origin, second.origin),
        )
    sides = flattened([first, second])
    if terms := [term for side in sides if isinstance(side, Gradient) for term in side.terms]:
        return Gradient(tuple(dict.fromkeys(terms))).unproven("its gradient depends on whether a branch runs")
    return Summary((), is_incomplete=True)


def describe(value: Value, axes: list[str]) -> str:
    """As `show --ops` and the TUI print it."""
    if isinstance(value, list):
        return " | ".join(dict.fromkeys(describe(member, axes) for member in value))
    if isinstance(value, Summary):
        return "summary of gradients"
    described = []
    for part in value.terms if isinstance(value, Gradient) else (value,):
        places = ", ".join(f"{place} on {axis}" if axes[1:] else str(place) for place, axis in zip(part.places, axes))
        factor = f" ×{part.factor:.4g}" if isinstance(part, Term) and part.factor not in (None, 1) else ""
        described.append(places + factor)
    return " + ".join(dict.fromkeys(described))
