"""Live memory over a step, squeezed into the columns of a plot."""

from collections.abc import Sequence
from dataclasses import dataclass

from progdiff.cost.estimate import Cost
from progdiff.ir.program import Op


@dataclass(frozen=True)
class Point:
    """The highest of the ops that share a column."""

    op: Op
    bytes: int


def points_of(cost: Cost, columns: int) -> Sequence[Point]:
    curve, ops = cost.memory.curve, cost.flow.ops
    points = []
    for column in range(columns if ops else 0):
        start = column * len(ops) // columns
        part = curve[start : max((column + 1) * len(ops) // columns, start + 1)]
        points.append(Point(ops[start + part.index(max(part))], max(part)))
    return points
