"""The limits past which a dump is refused, and the error for a damaged one."""

import os
from collections.abc import Iterable
from math import prod
from typing import Any

from progdiff.errors import ProgdiffError
from progdiff.ir.program import Program

DEFAULT_MAX_BYTES = 512 * 2**20
MAX_NESTING = 64
_MOST_ELEMENTS = 2**127


def max_bytes() -> int:
    """The most that one file may hold, packed or unpacked."""
    given = os.environ.get("PROGDIFF_MAX_BYTES", str(DEFAULT_MAX_BYTES))
    if not given.isdecimal():
        raise ProgdiffError(f"PROGDIFF_MAX_BYTES must be a number of bytes, not '{given}'")
    return int(given)


class DamagedDump(Exception):
    """Reading stopped at `place`. `salvaged` is the program up to there, if any of it was read."""

    def __init__(self, place: str, cause: str, salvaged: Program | None = None) -> None:
        super().__init__(f"{place}: {cause}" if place else cause)
        self.salvaged = salvaged


def excerpt(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:57] + "...")


def shape_of(sizes: Iterable[Any]) -> tuple[int, ...]:
    shape = tuple(map(int, sizes))
    if len(shape) > MAX_NESTING or abs(prod(filter(None, shape))) > _MOST_ELEMENTS:
        raise ValueError(f"no tensor can have the shape {excerpt(str(shape))}")
    return shape
