"""What a comparison of two logs or checkpoints found, as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

LOSSES, CHECKSUMS, PRECISION, CHECKPOINT = "loss log", "md5 log", "precision log", "checkpoint"
ONLY_A, ONLY_B, DIFFERS = "only in A", "only in B", "differs"


class Difference(NamedTuple):
    #: A step, an op or a tensor.
    name: str
    how: str
    detail: str = ""


class Setting(NamedTuple):
    """One that differs. None where a side lacks it."""

    name: str
    a: str | None
    b: str | None


def settings_that_differ(a: Mapping[str, str], b: Mapping[str, str]) -> list[Setting]:
    return [Setting(name, a.get(name), b.get(name)) for name in {**a, **b} if a.get(name) != b.get(name)]


@dataclass
class FileDiff:
    kind: str
    a: str = ""
    b: str = ""
    #: How many steps, results or tensors were set side by side.
    compared: int = 0
    #: The one that matters most comes first.
    differences: list[Difference] = field(default_factory=list)
    #: They may explain a difference, and are none themselves.
    settings: list[Setting] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    #: The losses of A and of B, by step.
    curves: dict[str, list[tuple[int, float]]] = field(default_factory=dict)

    @property
    def same(self) -> bool:
        return not self.differences
