"""Follows data through an eager step: where it is made, and where it meets the model or a result of it."""

import dataclasses
import zlib
from collections import Counter
from collections.abc import Callable
from copy import copy
from itertools import count
from typing import Any, Protocol

import numpy as np
import paddle

from progdiff.recording.compared import ATTRIBUTE, INPUT, Data
from progdiff.worker.one_card.batches import ENTRY, MOST_BYTES, NO_ARGUMENT
from progdiff.worker.one_card.summaries import add_data
from progdiff.worker.ops import tensors
from progdiff.worker.ops.tensors import ByTensor, Tensor, has_values, tensors_in


class Side(Protocol):
    def exchange_data(self, step: int, kind: str, key: str, values: Any) -> Any:
        """Other values to go on with, or None."""

    def are_samples(self, step: int, key: str) -> bool:
        """Whether one card has been given the raw samples at this source."""

    def makes_its_own(self, step: int, role: str) -> bool:
        """Whether one card keeps what the script has made of such samples, so that this is compared too."""


def is_summable(tensor: Any) -> bool:
    """The parts of a partial tensor add up value by value, and so their summaries do not."""
    return has_values(tensor) and not (tensor.is_dist() and any(place.is_partial() for place in tensor.placements))


def _with_data(change: Callable[[Any], Any], value: Any) -> Any:
    """The same structure, with each tensor, array and None changed. It is copied only if any is."""
    if value is None or isinstance(value, Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf"):
        return change(value)
    if isinstance(value, (list, tuple)):
        items = [_with_data(change, item) for item in value]
        if all(new is old for new, old in zip(items, value)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    is_record = dataclasses.is_dataclass(value) and not isinstance(value, type)
    if not is_record and not isinstance(value, dict):
        return value
    fields = {own.name: getattr(value, own.name) for own in dataclasses.fields(value)} if is_record else value
    changed = {key: new for key, old in fields.items() if (new := _with_data(change, old)) is not old}
    value = copy(value) if changed else value
    for key, new in changed.items():
        object.__setattr__(value, key, new) if is_record else value.update({key: new})
    return value


@dataclasses.dataclass
class StepData:
    rows: dict[str, Data] = dataclasses.field(default_factory=dict)
    reached: Counter[str] = dataclasses.field(default_factory=Counter)
    entry_checksum: int | None = None
    source_checksum: int = 0
    #: Those of the samples of the latest model's first input.
    first_marks: Any = None


class DataFlow:
    def __init__(self, side: Side) -> None:
        self._side, self._exchange = side, side.exchange_data
        self._steps: dict[int, StepData] = {}
        #: What a model has computed, or was computed from that; and what was made outside the models.
        self._results: ByTensor[bool] = ByTensor()
        self._outside: ByTensor[bool] = ByTensor()
        self._from_samples: ByTensor[bool] = ByTensor()

    def of(self, step: int) -> StepData:
        return self._steps.setdefault(step, StepData())

    def end_step(self, step: int) -> StepData:
        for marks in (self._results, self._outside, self._from_samples):
            marks.forget_the_dead()
        return self._steps.pop(step, StepData())

    def is_data(self, tensor: Any) -> bool:
        return bool(tensor.stop_gradient) and not tensor.persistable and not self._results.get(tensor)

    def is_from_outside(self, tensor: Any) -> bool:
        return bool(self._outside.get(tensor)) and self.is_data(tensor)

    def see_results(self, result: Any) -> None:
        for tensor in tensors_in(result):
            self._results[tensor] = True

    def see_derived(self, given: list[Any], result: Any) -> None:
        """Outside the models."""
        marks = self._outside if all(map(self.is_data, given)) else self._results
        for tensor in tensors_in([result]):
            marks[tensor], self._from_samples[tensor] = True, any(map(self._from_samples.get, given))

    def take(self, step: int, kind: str, name: str, role: str, given: Any, is_replayed: bool = True) -> Any:
        """What the script is to go on with."""
        own, is_tensor = self.of(step), isinstance(given, Tensor)
        own.reached[key := f"{kind} {name}"] += 1
        if given is None:
            other = self._exchange(step, kind, f"{key} {own.reached[key]}", NO_ARGUMENT)
            if other is None or not other.size:
                return None
            given, is_tensor, is_replayed = paddle.to_tensor(other), True, False
        if is_tensor and (not is_summable(given) or not (given.is_dense() or given.is_dist())):
            return given
        if (tensors.size_in_bytes(given) if is_tensor else given.nbytes) > MOST_BYTES:
            return given
        values = tensors.read(given) if is_tensor else given
        is_own_work = kind == ENTRY and bool(self._from_samples.get(given)) and self._side.makes_its_own(step, role)
        if is_replayed and not is_own_work and not (is_tensor and given.is_dist()):
            other = self._exchange(step, kind, f"{key} {own.reached[key]}", values)
            if other is not None and other.shape == NO_ARGUMENT.shape:
                return None
            if other is not None and not np.array_equal(other, values):
                values, given = other, _like(given, other) if is_tensor else other.copy()
        if is_tensor:
            self._outside[given] = kind != ENTRY or (role == ATTRIBUTE and self.is_from_outside(given))
        if is_tensor and kind != ENTRY:
            self._from_samples[given] = self._side.are_samples(step, f"{key} {own.reached[key]}")
        if kind != ENTRY:
            own.source_checksum = zlib.crc32(np.ascontiguousarray(values), own.source_checksum)
        elif values.ndim:
            own.entry_checksum = zlib.crc32(np.ascontiguousarray(values), own.entry_checksum or 0)
        marks = add_data(
            own.rows.setdefault(name, Data(name, role, is_own_work=is_own_work)),
            values,
            own.first_marks if kind == ENTRY else None,
        )
        if role == INPUT and own.first_marks is None:
            own.first_marks = marks
        return given

    def enter(self, step: int, place: str | None, role: str, batch: Any) -> Any:
        """The arguments of a model, or of a layer that computes a loss."""
        numbers = count(1)
        if role == INPUT:
            self.of(step).first_marks = None

        def take(given: Any) -> Any:
            name = f"{role} {next(numbers)}" + (f" at {place}" if place else "")
            is_data = not isinstance(given, Tensor) or self.is_data(given)
            return self.take(step, ENTRY, name, role, given) if is_data else given

        return _with_data(take, batch)


def _like(tensor: Any, values: Any) -> Any:
    made = tensors.like(tensor, values.copy())
    made.stop_gradient = tensor.stop_gradient
    return made
