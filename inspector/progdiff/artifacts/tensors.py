"""A checkpoint's tensors, as where their bytes lie. They are read a stretch at a time, whatever their size."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from math import prod
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from progdiff.errors import ProgdiffError

Shape = tuple[int, ...]
#: It stays in a core's cache.
STRETCH = 2**18
_WIDTHS = {"bfloat16": 2, "float8_e4m3fn": 1, "float8_e5m2": 1}


class Span(NamedTuple):
    """Bytes of a file. Pickle's protocol 2 has them as text."""

    path: str
    start: int
    length: int
    is_text: bool = False


@lru_cache(maxsize=64)
def opened(path: str) -> BinaryIO:
    return open(path, "rb", buffering=0)


@lru_cache(maxsize=2)
def decoded(span: Span) -> bytes:
    try:
        return os.pread(opened(span.path).fileno(), span.length, span.start).decode().encode("latin-1")
    except UnicodeError:
        raise ProgdiffError(f"{span.path}: the tensor at offset {span.start:,} is damaged") from None


def width_of(dtype: str) -> int:
    return _WIDTHS.get(dtype) or np.dtype(dtype).itemsize


@dataclass
class Stored:
    """One array in a file."""

    dtype: str
    shape: Shape
    #: They lie end to end.
    pieces: list[Span | bytes]
    is_fortran: bool = False

    @property
    def size(self) -> int:
        return prod(self.shape) * width_of(self.dtype)

    def _as_stored(self, start: int, stop: int) -> bytes:
        parts, position = [], 0
        for piece in self.pieces:
            held = decoded(piece) if isinstance(piece, Span) and piece.is_text else piece
            length = held.length if isinstance(held, Span) else len(held)
            low, high = max(start - position, 0), min(stop - position, length)
            if low < high and isinstance(held, Span):
                parts.append(os.pread(opened(held.path).fileno(), high - low, held.start + low))
            elif low < high and isinstance(held, bytes):
                parts.append(held[low:high])
            position += length
        if len(data := b"".join(parts)) != stop - start:
            raise ProgdiffError("a tensor has fewer bytes than its shape needs")
        return data

    def read(self, start: int, stop: int) -> bytes:
        """Bytes of its values, in C's order."""
        if not self.is_fortran:
            return self._as_stored(start, stop)
        whole = np.frombuffer(self._as_stored(0, self.size), f"V{width_of(self.dtype)}")
        return bytes(whole.reshape(self.shape, order="F").tobytes()[start:stop])


class Shard(NamedTuple):
    """A box of a tensor, or the stretch of that box's values that begins at `first`."""

    stored: Stored
    offset: Shape
    shape: Shape
    first: int = 0


@dataclass
class Tensor:
    shape: Shape
    shards: list[Shard]
    #: Pairs of arrays that ought to be equal, as the copies of several ranks.
    copies: list[tuple[Stored, Stored]] = field(default_factory=list)

    @staticmethod
    def whole(stored: Stored) -> "Tensor":
        return Tensor(stored.shape, [Shard(stored, (0,) * len(stored.shape), stored.shape)])

    @property
    def dtype(self) -> str:
        return self.shards[0].stored.dtype

    def rows(self, start: int, stop: int) -> bytes:
        width, shape = width_of(self.dtype), self.shape or (1,)
        if len(self.shards) == 1:
            row = prod(shape[1:]) * width
            return self.shards[0].stored.read(start * row, stop * row)
        block: Any = np.zeros((stop - start, *shape[1:]), f"V{width}")
        for stored, offset, box, first in self.shards:
            low, high, row = max(start - offset[0], 0), min(stop - offset[0], box[0]), prod(box[1:])
            begin, end = max(low * row, first), min(high * row, first + prod(stored.shape))
            if begin < end:
                values = np.frombuffer(stored.read((begin - first) * width, (end - first) * width), block.dtype)
                place = (slice(offset[0] + low - start, offset[0] + high - start),)
                part = block[place + tuple(slice(at, at + size) for at, size in zip(offset[1:], box[1:]))]
                if values.size == part.size:
                    part[...] = values.reshape(part.shape)
                else:
                    part.flat[begin - low * row : end - low * row] = values
        return bytes(block.data)

    def stretches(self, rows: int | None = None) -> Iterator[bytes]:
        """Its bytes, so many rows at a time."""
        count, rows = (self.shape or (1,))[0], rows or self.rows_at_once
        return (self.rows(start, min(start + rows, count)) for start in range(0, count * bool(prod(self.shape)), rows))

    @property
    def rows_at_once(self) -> int:
        stretch = STRETCH if len(self.shards) == 1 and not self.shards[0].stored.is_fortran else 64 * STRETCH
        return max(stretch // max(prod(self.shape[1:]) * width_of(self.dtype), 1), 1)


@dataclass
class Parts:
    """One array from each tensor-parallel rank. Only the other side's shape tells how they join."""

    parts: list[Stored]
    copies: list[tuple[Stored, Stored]] = field(default_factory=list)

    def as_copies(self) -> Tensor:
        tensor = Tensor.whole(self.parts[0])
        tensor.copies = self.copies + [(self.parts[0], other) for other in self.parts[1:]]
        return tensor

    def joined(self, axis: int) -> Tensor | None:
        others = {(part.dtype, part.shape[:axis], part.shape[axis + 1 :], len(part.shape)) for part in self.parts}
        if len(others) > 1 or axis >= len(self.parts[0].shape):
            return None
        shards, end, shape = [], 0, self.parts[0].shape
        for part in self.parts:
            shards.append(Shard(part, tuple(end * (at == axis) for at in range(len(shape))), part.shape))
            end += part.shape[axis]
        return Tensor((*shape[:axis], end, *shape[axis + 1 :]), shards, self.copies)


@dataclass
class Checkpoint:
    tensors: dict[str, Tensor | Parts] = field(default_factory=dict)
    #: Whatever is no tensor, such as a step or a rate, as text.
    values: dict[str, str] = field(default_factory=dict)
    #: A model's configuration and a Trainer's arguments.
    settings: dict[str, str] = field(default_factory=dict)
    #: For an optimizer's state, which is stored under generated names: the same with its parameter's key.
    aliases: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def as_numbers(data: bytes, dtype: str) -> Any:
    if dtype == "bfloat16":
        return (np.frombuffer(data, "uint16").astype("uint32") << 16).view("float32")
    return np.frombuffer(data, "uint8" if dtype in _WIDTHS else dtype)
