"""Takes the summaries of one step, for the runner to compare."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from progdiff.ir.values import Summary, added
from progdiff.worker.rank import Rank

#: Values are read this many at a time, so that no copy of a large tensor is made.
PIECE = 2**20


class NotComparable(Exception):
    """No fair comparison can be set up, for this reason."""


def pieces_of_array(values: Any) -> Iterable[Any]:
    flat = values.reshape(-1)
    return (flat[start : start + PIECE] for start in range(0, flat.size, PIECE))


def summarise(pieces: Iterable[Any]) -> Summary:
    with np.errstate(over="ignore", invalid="ignore"):
        wide = (piece.astype("float64") for piece in pieces)
        return added(Summary(piece.size, float(piece.sum()), float(np.square(piece).sum())) for piece in wide)


def perturbed(values: Any, rounding: float, seed: int) -> Any:
    """Each value is off by one rounding error, one way or the other."""
    signs = np.random.default_rng(seed).integers(2, size=values.shape, dtype="int8") * 2 - 1
    return (values * (1 + np.float32(rounding) * signs)).astype(values.dtype)


@dataclass
class Row:
    phase: str
    name: str
    summary: Summary
    #: Ranks with the same `part` and `shard` hold copies. Shards are padded, so each counts its whole part's elements.
    part: str = ""
    shard: str = ""
    line: str | None = None


class StepSummaries:
    def __init__(self) -> None:
        self._rows: dict[tuple[str, str], Row] = {}

    def has(self, phase: str, name: str) -> bool:
        return (phase, name) in self._rows

    def add(self, row: Row) -> None:
        """A layer that is called again, for another micro-batch, adds to its row."""
        if known := self._rows.get((row.phase, row.name)):
            known.summary = added((known.summary, row.summary))
        else:
            self._rows[row.phase, row.name] = row

    def report(self, rank: Rank, step: int, **details: Any) -> None:
        rows = [{name: value for name, value in asdict(row).items() if value} for row in self._rows.values()]
        rank.report("values", step=step, rows=rows, **details)
        self._rows = {}
