"""How the ranks' parts of a tensor make up one card's whole."""

from collections import Counter
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from progdiff.recording.experiments import Cut
from progdiff.worker.one_card.summaries import NotComparable
from progdiff.worker.one_card.tape import Stored, Tape

#: What each rank has of one tensor.
ByRank = dict[int, Stored]


@dataclass
class Part:
    ranks: list[int]
    #: Into the whole.
    index: tuple[Any, ...]


def assembled(tape: Tape, held: ByRank, ranks: list[int]) -> Any:
    """The part that these ranks share. Of its copies the lowest rank's counts. None if a stretch of it is missing."""
    copies = [held[rank] for rank in ranks if rank in held]
    if not copies or copies[0].place.start is None:
        return tape.array(copies[0]) if copies else None
    stretches = {stored.place.start or 0: stored for stored in reversed(copies)}
    flat, shape = np.concatenate([tape.flat(stretches[start]) for start in sorted(stretches)]), copies[0].place.shape
    return flat.reshape(shape) if flat.size == prod(shape) else None


class Layout:
    def __init__(self, shape: tuple[int, ...], parts: list[Part], axis: int | None = None) -> None:
        self.shape, self.parts, self.axis = shape, parts, axis

    def whole(self, tape: Tape, held: ByRank) -> Any:
        """None if a part is missing, or has another shape than its place."""
        whole = None
        for part in self.parts:
            values = assembled(tape, held, part.ranks)
            if values is None or values.shape != np.broadcast_to(False, self.shape)[part.index].shape:
                return None
            if values.shape == self.shape:
                return values
            whole = np.zeros(self.shape, values.dtype) if whole is None else whole
            whole[part.index] = values
        return whole

    def ordered(self, columns: list[Any]) -> "Layout":
        """With these positions along the split axis for each part."""
        before = (slice(None),) * (self.axis or 0)
        return Layout(
            self.shape, [Part(part.ranks, (*before, own)) for part, own in zip(self.parts, columns)], self.axis
        )


def _on_mesh(held: ByRank, shape: tuple[int, ...]) -> Layout:
    parts: dict[object, Part] = {}
    for rank, stored in held.items():
        index = tuple(slice(at, at + size) for at, size in zip(stored.place.offsets or (), stored.place.shape))
        parts.setdefault(stored.place.offsets, Part([], index)).ranks.append(rank)
    return Layout(shape, list(parts.values()))


def _ranks_by_part(held: ByRank) -> list[list[int]]:
    """Paddle marks the parts of its own split layers. Each rank's part of a script's own is taken for another."""
    parts: dict[str, list[int]] = {}
    for rank, stored in held.items():
        parts.setdefault(stored.place.part or f"rank {rank}", []).append(rank)
    return list(parts.values())


def in_rank_order(name: str, held: ByRank, shape: tuple[int, ...]) -> Layout:
    first = next(iter(held.values())).place
    if first.offsets is not None:
        return _on_mesh(held, shape)
    if first.shape == shape:
        if first.start is None and len({own.place.part for own in held.values()}) > 1 < len(
            {own.digest for own in held.values()}
        ):
            raise NotComparable(f"each rank has a {name} of its own, and one card builds only one of them")
        return Layout(shape, [Part(list(held), (...,))])
    groups = _ranks_by_part(held)
    axes = [axis for axis, (size, whole) in enumerate(zip(first.shape, shape)) if size != whole]
    ends = np.cumsum([held[ranks[0]].place.shape[axes[0]] for ranks in groups]).tolist() if len(axes) == 1 else []
    if len(first.shape) != len(shape) or not ends or shape[axes[0]] not in ends:
        raise NotComparable(f"{name} has the shape {list(shape)} there, which the ranks' parts do not make up")
    count = ends.index(shape[axes[0]]) + 1  # the others are their replicas
    parts = [Part([rank for ranks in groups[at::count] for rank in ranks], ()) for at in range(count)]
    return Layout(shape, parts, axes[0]).ordered([slice(start, end) for start, end in zip([0, *ends], ends)])


def _columns(values: Any, axis: int) -> list[int]:
    return [hash(column.tobytes()) for column in np.ascontiguousarray(np.moveaxis(values, axis, 0))]


def as_cut_from(own: Any, layout: Layout, parts: list[Any]) -> Layout | None:
    """If the script has cut the parts out of this very weight, the layout in which they are to be compared with it."""
    assert layout.axis is not None
    position = {column: at for at, column in enumerate(_columns(own, layout.axis))}
    if len(position) < own.shape[layout.axis] or own.dtype != parts[0].dtype:
        return None
    taken = [[position.get(column, -1) for column in _columns(part, layout.axis)] for part in parts]
    if sorted(at for columns in taken for at in columns) == list(range(len(position))):
        return layout.ordered([np.array(columns) for columns in taken])
    # Ranks with one seed each draw the first rows of what one card draws.
    is_drawn = layout.axis == 0 and all(columns == list(range(len(columns))) for columns in taken)
    if min(map(min, taken)) >= 0:
        return None if is_drawn else layout
    is_made_of_its_values = (
        np.isin(parts[-1].flat[:8], own).all() and np.isin(own.flat[:8], np.concatenate(parts, None)).all()
    )
    return layout if is_made_of_its_values and len(np.unique(own)) > own.size / 2 else None


def interleaved(own: Cut, whole: Cut, parts: int) -> list[Any] | None:
    """Each part's columns in the whole, where the script cuts each part's output as it cuts the whole's."""
    local, on_card = (np.repeat(*zip(*cut)) for cut in (own, whole))
    if Counter(np.tile(local, parts).tolist()) != Counter(on_card.tolist()):
        return None
    columns = np.empty((parts, len(local)), "int64")
    for group in np.unique(local):
        columns[:, local == group] = np.flatnonzero(on_card == group).reshape(parts, -1)
    return list(columns)
