"""The tensors that an eager script keeps from step to step: parameters, buffers and the optimizers' state."""

from collections.abc import Iterator
from functools import partial
from math import prod
from typing import Any

from progdiff.worker.eager.parameters import Parameters, given_to, stored
from progdiff.worker.one_card.data import is_summable
from progdiff.worker.one_card.held import MASTER, Held
from progdiff.worker.one_card.tape import Place
from progdiff.worker.ops import tensors
from progdiff.worker.ops.meshes import offsets_on_mesh


def _unpadded(tensor: Any, count: int) -> Iterator[Any]:
    for piece in tensors.pieces(tensor):
        if count > 0:
            yield piece[:count]
        count -= piece.size


class Holdings:
    def __init__(self, parameters: Parameters, rank: int) -> None:
        self._parameters, self._rank = parameters, rank
        self.optimizers: list[Any] = []
        #: Where each layer is called.
        self.lines: dict[str, str | None] = {}

    def of(self, parameter: Any, tensor: Any, is_slice: bool, slot: str = "") -> Held | None:
        """`tensor` is the parameter, its gradient or its optimizer's state; or sharding's slice of that."""
        known, part = self._parameters.known(parameter), self._parameters.part(parameter)
        if part is None or not is_summable(tensor) or tensor.is_selected_rows():
            return None
        place, read = Place(tuple(tensors.local(tensor).shape), part), partial(tensors.pieces, tensor)
        if tensor.is_dist() != parameter.is_dist() or (tensor.is_dist() and tensor.placements != parameter.placements):
            return None
        if tensor.is_dist():
            place.offsets = tuple(offsets_on_mesh(tensor, self._rank))
        elif is_slice:
            if (start := self._parameters.slice_starts.get(parameter)) is None:
                return None
            place.shape, place.start = tuple(known.shape or ()), start
            read = partial(_unpadded, tensor, prod(place.shape) - start)
        elif prod(place.shape) == prod(known.shape or ()):  # a fused buffer's members may have been flattened
            place.shape = tuple(known.shape or ())
        line, dtype = self.lines.get(known.name.rpartition(".")[0]), tensors.dtype_name(tensor.dtype)
        write = partial(tensors.overwrite, tensor)
        return Held(known.name, place, read, write, slot, dtype, True, not parameter.stop_gradient, line)

    def weights(self, parameters: list[Any]) -> list[Held]:
        held = (self.of(own, stored(own), stored(own) is not own) for own in parameters)
        return list(filter(None, held))

    def buffers(self) -> list[Held]:
        held, unsaved = [], self._parameters.unsaved_buffers()
        for name, tensor in self._parameters.buffers():
            if is_summable(tensor) and tensor.is_dense() and tensor.stop_gradient and not tensor.is_complex():
                read, write = partial(tensors.pieces, tensor), partial(tensors.overwrite, tensor)
                line, dtype = self.lines.get(name.rpartition(".")[0]), tensors.dtype_name(tensor.dtype)
                held.append(Held(name, Place(tuple(tensor.shape)), read, write, "", dtype, False, False, line))
                held[-1].is_saved = name not in unsaved
        return held

    def _slots(self, optimizer: Any) -> Iterator[Held | None]:
        masters = getattr(optimizer, "_master_weights", None) or {}
        for holder in given_to(optimizer):
            master = masters.get(holder.name)
            slots = {
                slot: own.get((holder if master is None else master).name)
                for slot, own in optimizer._accumulators.items()
            }
            for slot, tensor in ({MASTER: master} | slots).items():
                if tensors.has_values(tensor):
                    yield from (self._slot(*member, holder, slot, tensor) for member in self._members(holder))

    def _members(self, holder: Any) -> list[tuple[Any, int | None]]:
        """The parameters that an optimizer's tensor stands for, with where each lies in a fused buffer."""
        members: list[tuple[Any, int | None]] = [(self._parameters.whole_of(holder), None)]
        if fusion := next((own for own in self._parameters.fusions if own.buffer is holder), None):
            inside = (own for own in fusion.members if all(own is not detached for detached in fusion.detached()))
            members = [(own, (own.data_ptr() - holder.data_ptr()) // holder.element_size()) for own in inside]
        return [member for member in members if member[0] in self._parameters]

    def _slot(self, parameter: Any, offset: int | None, holder: Any, slot: str, tensor: Any) -> Held | None:
        if slot.endswith("_pow_acc") and tensor._numel() == 1:
            name, write = self._parameters.known(parameter).name, partial(tensors.overwrite, tensor)
            return Held(name, Place((1,)), partial(tensors.pieces, tensor), write, slot, is_count=True)
        if tensor._numel() != holder._numel():
            return None
        if offset is not None:
            return self.of(parameter, tensor._slice(offset, offset + parameter._numel()), False, slot)
        return self.of(parameter, tensor, holder is not parameter, slot)

    def state(self) -> list[Held]:
        slots = [held for optimizer in self.optimizers for held in self._slots(optimizer) if held]
        return self.weights(list(self._parameters)) + self.buffers() + slots

    def gradients(self, pairs: Any) -> Iterator[Held | None]:
        for holder, gradient in pairs["params"] if isinstance(pairs, dict) else pairs:
            parameter = self._parameters.whole_of(holder)
            if fusion := next((own for own in self._parameters.fusions if own.buffer is holder), None):
                members = (member for member in fusion.members if member in self._parameters)
                yield from (self.of(member, tensors.gradient_of(member), False) for member in members)
            elif parameter in self._parameters:
                yield self.of(parameter, gradient, holder is not parameter)
