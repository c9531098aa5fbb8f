"""A tensor that outlives a step, as one process holds it, in any mode."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from progdiff.ir.values import FORWARD, LOSS, STATE, UPDATE
from progdiff.recording.compared import Row, Tensor
from progdiff.worker.one_card.summaries import pieces_of_array
from progdiff.worker.one_card.tape import Name, Place, Read

MASTER = "master weight"


@dataclass
class Held:
    name: str
    place: Place
    read: Read
    #: Only one card needs it.
    write: Callable[[Any], None] | None = None
    slot: str = ""
    dtype: str = "float32"
    is_parameter: bool = True
    is_trained: bool = True
    line: str | None = None
    #: One number for the whole parameter, as a power of Adam's beta is. It is given, and not compared.
    is_count: bool = False
    #: Whether a state dict has it.
    is_saved: bool = True

    @property
    def key(self) -> Name:
        return self.name, self.slot

    @property
    def is_weight(self) -> bool:
        """Its change is compared. The optimizer's other state starts from nothing, so its value is."""
        return self.slot in ("", MASTER)

    @property
    def tensor(self) -> Tensor:
        return Tensor(UPDATE if self.is_weight and self.is_trained else STATE, self.name, self.slot)

    def values(self) -> Any:
        flat, at = None, 0
        for piece in self.read():
            flat = np.empty(int(np.prod(self.place.shape)), piece.dtype) if flat is None else flat
            flat[at : at + piece.size], at = piece, at + piece.size
        return np.zeros(self.place.shape) if flat is None else flat.reshape(self.place.shape)


def held_array(name: str, values: Any, part: str = "", write: Callable[[Any], None] | None = None) -> Held:
    return Held(name, Place(values.shape, part), partial(pieces_of_array, values), write, dtype=values.dtype.name)


def changes(after: Iterable[Any], before: Iterable[Any]) -> Iterator[Any]:
    with np.errstate(over="ignore", invalid="ignore"):
        for new, old in zip(after, before):
            yield np.subtract(new, old, dtype=np.result_type(new, old, "float32"))


def loss_row(loss: float) -> Row:
    return Row(Tensor(FORWARD, LOSS), (1, loss, loss * loss))
