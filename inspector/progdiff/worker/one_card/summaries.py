"""Summarises arrays, as `ir.values` describes."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np

from progdiff.ir.values import Summary, added
from progdiff.recording.compared import Data

#: Values are read this many at a time, so that no copy of a large tensor is made.
PIECE = 2**20
#: A value's 16 signs are those of its place in a block, times those of the block.
_BLOCK = 2**10
_NOTHING = Summary(0, 0, 0, (0.0,) * 16)
#: A mask's infinities count as this much.
_LARGEST_DATUM = 1e9


class NotComparable(Exception):
    """No fair comparison can be set up, for this reason."""


def pieces_of_array(values: Any) -> Iterable[Any]:
    flat = values.reshape(-1)
    return (flat[start : start + PIECE] for start in range(0, flat.size, PIECE))


def _signs(first: int, count: int) -> Any:
    """16 for each of these numbers, the same with any numpy. This is SplitMix64's finaliser."""
    bits = np.arange(first + 1, first + count + 1, dtype="uint64") * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return ((bits[:, None] >> np.arange(40, 56, dtype="uint64")) & np.uint64(1)).astype("float64") * 2 - 1


@cache
def _signs_in_block() -> Any:
    return _signs(2**40, _BLOCK) / 4


@cache
def _signs_of_blocks(first: int, count: int) -> Any:
    return _signs(first, count)


def _sketch(values: Any, start: int) -> Any:
    block, inside = divmod(start, _BLOCK)
    if inside + values.size <= _BLOCK:
        return values @ _signs_in_block()[inside : inside + values.size] * _signs_of_blocks(block, 1)[0]
    if inside or values.size % _BLOCK:
        values = np.concatenate([np.zeros(inside), values, np.zeros(-(inside + values.size) % _BLOCK)])
    blocks = values.reshape(-1, _BLOCK)
    return (blocks @ _signs_in_block() * _signs_of_blocks(block, len(blocks))).sum(0)


def summarise(pieces: Iterable[Any], start: int = 0) -> Summary:
    """`start` is the position of the first value in the tensor that these are a stretch of."""
    parts = []
    with np.errstate(over="ignore", invalid="ignore"):
        for piece in pieces:
            wide = piece.astype("float64")
            parts.append(
                Summary(wide.size, float(wide.sum()), float(wide @ wide), tuple(_sketch(wide, start).tolist()))
            )
            start += wide.size
    return parts[0] if len(parts) == 1 else added([_NOTHING, *parts])


def summarise_output(values: Any) -> Summary:
    """Samples come in any order and pieces, so the signs go by the last axis alone."""
    with np.errstate(over="ignore", invalid="ignore"):
        columns = values.reshape(-1, values.shape[-1]).sum(0, dtype="float64") if values.size else np.zeros(0)
        squares = sum(float(wide @ wide) for wide in (piece.astype("float64") for piece in pieces_of_array(values)))
        return Summary(values.size, float(columns.sum()), squares, tuple(_sketch(columns, 0).tolist()))


def summarise_block(values: Any, first_row: int, first_column: int) -> Summary:
    """Of a block of a matrix, with signs that go by its rows and columns in the whole."""
    rows, by_column = max(PIECE // values.shape[1], 1), _signs(2**41 + first_column, values.shape[1]) / 4
    parts = [_NOTHING]
    with np.errstate(over="ignore", invalid="ignore"):
        for start in range(0, len(values), rows):
            wide = values[start : start + rows].astype("float64")
            sketch = (wide @ by_column * _signs(first_row + start, len(wide))).sum(0)
            parts.append(Summary(wide.size, float(wide.sum()), float(np.vdot(wide, wide)), tuple(sketch.tolist())))
    return added(parts)


def _scrambled(values: Any) -> Any:
    return np.cos(5 * np.arcsinh(values) + 1)


def add_data(data: Data, values: Any, first_marks: Any = None) -> Any:
    """Returns each sample's mark. `first_marks` are those of the model's first input."""
    if not values.size or values.dtype.kind == "c":
        return None
    samples = np.nan_to_num(values.astype("float32").reshape(len(values) if values.ndim else 1, -1), copy=False)
    np.clip(samples, -_LARGEST_DATUM, _LARGEST_DATUM, out=samples)
    data.elements, data.width = data.elements + samples.size, samples.shape[1]
    for piece in pieces_of_array(samples):
        wide = piece.astype("float64")
        data.total, data.squares = data.total + float(wide.sum()), data.squares + float(wide @ wide)
        data.scrambled += float(_scrambled(piece).sum(dtype="float64"))
    weights = np.resize(_signs_in_block()[:-1, 0], data.width) * 4 / data.width**0.5
    marks = np.einsum("sv,v->s", samples, weights, dtype="float64")
    data.marks += float(marks @ marks)
    if first_marks is not None and len(first_marks) == len(marks):
        data.pairs = (data.pairs or 0) + float(marks @ _scrambled(first_marks))
    return marks


def nudged(values: Any, share: float, seed: list[int]) -> Any:
    """Each value is off by that share, one way or the other."""
    signs = np.random.Generator(np.random.PCG64(seed)).integers(2, size=values.shape, dtype="int8") * 2 - 1
    return (values * (1 + np.float32(share) * signs)).astype(values.dtype)
