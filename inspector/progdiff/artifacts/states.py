"""Which tensors of two checkpoints are missing, differ, or are only transposed or reordered."""

from math import prod, sqrt
from typing import Any

import numpy as np

from progdiff.artifacts.result import CHECKPOINT, DIFFERS, ONLY_A, ONLY_B, Difference, FileDiff, settings_that_differ
from progdiff.artifacts.tensors import Checkpoint, Parts, Tensor, as_numbers, width_of

_MIXER = np.uint64(0x9E3779B97F4A7C15)


def _pairs(a: Tensor, b: Tensor) -> Any:
    rows = (
        min(a.rows_at_once, b.rows_at_once) if len(a.shards) == len(b.shards) else max(a.rows_at_once, b.rows_at_once)
    )
    return zip(a.stretches(rows), b.stretches(rows))


def _are_equal(a: Tensor, b: Tensor) -> bool:
    return (a.dtype, a.shape) == (b.dtype, b.shape) and all(own == other for own, other in _pairs(a, b))


def _digest(tensor: Tensor, by: str) -> int:
    """A sum of a hash of each value: `alone`, or with its place by `rows` or by `columns`."""
    total, first, columns = 0, 0, prod(tensor.shape[1:])
    for data in tensor.stretches():
        mixed = np.frombuffer(data, f"u{min(width_of(tensor.dtype), 8)}").astype("uint64") * _MIXER
        if by != "alone":
            row, column = np.divmod(np.arange(first, first + len(mixed), dtype="uint64"), np.uint64(columns))
            mixed += row * np.uint64(columns) + column if by == "rows" else column * np.uint64(tensor.shape[0]) + row
        mixed = (mixed ^ (mixed >> np.uint64(29))) * _MIXER
        total, first = total + int((mixed ^ (mixed >> np.uint64(32))).sum()), first + len(mixed)
    return total % 2**64


def _has_same_values(a: Tensor, b: Tensor) -> bool:
    return (a.dtype, prod(a.shape)) == (b.dtype, prod(b.shape)) and _digest(a, "alone") == _digest(b, "alone")


def _measured(a: Tensor, b: Tensor) -> tuple[str, bool]:
    """In words; and whether their norms are so near that they may hold the same values."""
    unlike, largest, gap, norms = 0, 0.0, 0.0, np.zeros(2)
    for pair in _pairs(a, b):
        own, other = (as_numbers(data, side.dtype) for data, side in zip(pair, (a, b)))
        kind = "complex128" if "complex" in a.dtype + b.dtype else "float64"
        differs = (own != other) & ((own == own) | (other == other))
        wide = [values.astype(kind) for values in (own, other)]
        norms += [np.vdot(values, values).real for values in wide]
        if differs.any():
            apart = np.abs(wide[0] - wide[1]) * differs
            unlike, largest, gap = unlike + int(differs.sum()), np.maximum(largest, apart.max()), gap + apart @ apart
    share = f", and {sqrt(gap / norms[0]):.2g} of the norm" if norms[0] and np.isfinite(gap / norms[0]) else ""
    told = f"{unlike:,} of {prod(a.shape):,} values, by up to {largest:.3g}{share}" if unlike else "the same numbers"
    return told, unlike > 1 and bool(np.isclose(*norms, rtol=1e-9, atol=0, equal_nan=True))


def _difference(name: str, a: Tensor, b: Tensor) -> Difference:
    kinds = f"{a.dtype}{list(a.shape)} in A and {b.dtype}{list(b.shape)} in B"
    is_like = (a.dtype, a.shape) == (b.dtype, b.shape)
    told, may_be_same = _measured(a, b) if a.shape == b.shape else ("", True)
    if may_be_same and _has_same_values(a, b):
        is_transposed = len(a.shape) == 2 and a.shape == b.shape[::-1] and _digest(a, "rows") == _digest(b, "columns")
        return Difference(name, "is transposed" if is_transposed else "is reordered", "" if is_like else kinds)
    return Difference(name, DIFFERS, "; ".join(filter(None, ("" if is_like else kinds, told))))


def _ways(held: Tensor | Parts) -> list[Tensor]:
    if isinstance(held, Tensor):
        return [held]
    joined = filter(None, map(held.joined, range(len(held.parts[0].shape))))
    return [held.as_copies(), *joined]


def _fitted(a: Tensor | Parts, b: Tensor | Parts) -> tuple[Tensor, Tensor]:
    """Files of single ranks are joined so that their shape is the other side's."""
    if (
        isinstance(a, Parts)
        and isinstance(b, Parts)
        and [own.shape for own in a.parts] == [own.shape for own in b.parts]
    ):
        pairs = [(Tensor.whole(own), Tensor.whole(other)) for own, other in zip(a.parts, b.parts)]
        return next((pair for pair in pairs if not _are_equal(*pair)), pairs[0])
    ways = [(own, other) for own in _ways(a) for other in _ways(b)]
    fitting = (pair for reverse in (1, -1) for pair in ways if pair[0].shape == pair[1].shape[::reverse])
    return next(fitting, ways[0])


def _differences(name: str, held_a: Tensor | Parts, held_b: Tensor | Parts) -> list[Difference]:
    a, b = _fitted(held_a, held_b)
    found = [] if _are_equal(a, b) else [_difference(name, a, b)]
    for side, tensor in (("A", a), ("B", b)):
        copies = ((Tensor.whole(own), Tensor.whole(other)) for own, other in tensor.copies)
        if apart := next((pair for pair in copies if not _are_equal(*pair)), None):
            found.append(Difference(name, f"has copies that disagree in {side}", _difference(name, *apart).detail))
    return found


def _renamed(own: Checkpoint, other: Checkpoint) -> dict[str, Tensor | Parts]:
    """Unless the other side has those generated names too, and no table for them."""
    aliases = own.aliases if other.aliases or other.tensors.keys().isdisjoint(own.aliases) else {}
    return {aliases.get(key, key): tensor for key, tensor in own.tensors.items()}


def compare(a: Checkpoint, b: Checkpoint) -> FileDiff:
    in_a, in_b = _renamed(a, b), _renamed(b, a)
    diff = FileDiff(CHECKPOINT, compared=len(in_a.keys() & in_b.keys()), notes=list(dict.fromkeys(a.notes + b.notes)))
    with np.errstate(all="ignore"):
        diff.differences = [own for name in in_a if name in in_b for own in _differences(name, in_a[name], in_b[name])]
    diff.differences += [Difference(name, ONLY_A) for name in in_a if name not in in_b]
    diff.differences += [Difference(name, ONLY_B) for name in in_b if name not in in_a]
    for name, own, other in settings_that_differ(a.values, b.values):
        how = ONLY_B if own is None else ONLY_A if other is None else DIFFERS
        diff.differences.append(Difference(name, how, f"{own!s:.60} in A and {other!s:.60} in B" * (how == DIFFERS)))
    diff.settings = settings_that_differ(a.settings, b.settings) if a.settings and b.settings else []
    return diff
