"""Sets the state that a restart begins with beside the unbroken run's, in the same layout or in another."""

from dataclasses import dataclass

from progdiff.ir.values import Summary, added, gap_between, size_of
from progdiff.recording.compared import Kept, Row, Tensor

#: Parts add up in another order in another layout.
_ALIKE = 1e-5
#: A distance is only estimated.
_SKETCHES_MARGIN = 2


@dataclass
class Lost:
    what: str
    #: In words, with the tensor.
    detail: str


def _what(tensor: Tensor, weights: set[str]) -> str:
    return "optimizer state" if tensor.slot else "weights" if tensor.name in weights else "buffers"


def _named(tensor: Tensor) -> str:
    return f"the {tensor.slot} of {tensor.name}" if tensor.slot else tensor.name


def _is_same(one: Summary, other: Summary) -> bool:
    return one.elements == other.elements and gap_between(one, other) <= _ALIKE


def _whose(got: Row, rank: int, unbroken: list[Kept]) -> str:
    rows = (
        (kept.rank, row) for kept in unbroken for row in kept.rows if got.sums[2] and _is_same(got.summary, row.summary)
    )
    if (source := next(rows, None)) is None:
        return "is zero" if not got.sums[2] else "differs"
    owner = f"rank {source[0]}'s " if source[0] != rank else ""
    return f"is {owner or 'its '}{_named(source[1].tensor).removeprefix('the ')}"


def lost_in_place(unbroken: list[Kept], restarted: list[Kept], weights: set[str]) -> list[Lost]:
    """Each rank must get its own. Buffers are usually saved from the first, and given to all."""
    lost: dict[str, Lost] = {}
    on_ranks = {kept.rank: {row.tensor: row for row in kept.rows} for kept in unbroken}
    for rank, got in ((kept.rank, row) for kept in restarted for row in kept.rows):
        what, own = _what(got.tensor, weights), on_ranks.get(rank, {}).get(got.tensor)
        others = [rows[got.tensor] for rows in on_ranks.values() if got.tensor in rows]
        # Sharding may give a whole tensor's state to another rank than before.
        allowed = others if what == "buffers" or own is None else [own]
        allowed = [row for row in allowed if (row.part, row.start) == (got.part, got.start)]
        if allowed and what not in lost and not any(_is_same(got.summary, row.summary) for row in allowed):
            lost[what] = Lost(what, f"on rank {rank}, {_named(got.tensor)} {_whose(got, rank, unbroken)}")
    return list(lost.values())


def _distance(one: Row, other: Row) -> float:
    return gap_between(one.summary, other.summary) * size_of(other.summary)


def lost_averages(unbroken: list[Kept], restarted: list[Kept]) -> list[Lost]:
    """If the step moves a weight in another way, as under other dropout masks, its average follows by no more."""
    before = {(kept.rank, pair[0].tensor): pair for kept in unbroken for pair in kept.averages}
    for kept in restarted:
        for average, weight in kept.averages:
            due = before.get((kept.rank, average.tensor))
            if due is None or _is_same(average.summary, due[0].summary):
                continue
            if _distance(average, due[0]) > _SKETCHES_MARGIN * _distance(weight, due[1]):
                return [Lost("moving average", f"on rank {kept.rank}, {_named(average.tensor)} differs")]
    return []


def _wholes(ranks: list[Kept]) -> dict[Tensor, Summary]:
    parts: dict[Tensor, dict[tuple[str, int | None], Summary]] = {}
    for row in (row for kept in ranks for row in kept.rows):
        parts.setdefault(row.tensor, {}).setdefault((row.part, row.start), row.summary)
    return {tensor: added(own.values()) for tensor, own in parts.items()}


def lost_across(
    unbroken: list[Kept], restarted: list[Kept], weights: set[str], fused: set[str]
) -> tuple[list[Lost], int]:
    """With how many tensors were compared. The columns of the `fused` layers may rightly come in another order."""
    before, lost, compared = _wholes(unbroken), dict[str, Lost](), 0
    for tensor, got in _wholes(restarted).items():
        if tensor not in before or before[tensor].elements != got.elements:
            continue
        compared, what = compared + 1, _what(tensor, weights)
        has_its_values = _is_same(got._replace(sketch=()), before[tensor])
        if not _is_same(got, before[tensor]) and not (has_its_values and tensor.name.rpartition(".")[0] in fused):
            how = "has its values in another order" if has_its_values else "differs" if got.squares else "is zero"
            lost.setdefault(what, Lost(what, f"{_named(tensor)} {how}"))
    return list(lost.values()), compared
