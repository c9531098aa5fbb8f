"""Where each result of a step comes from: which earlier state it continues, and which weight it follows."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, NamedTuple

import paddle

from progdiff.ir.catalogue import spec_of
from progdiff.ir.kinds import Kind
from progdiff.worker.ops import tensors
from progdiff.worker.ops.tensors import ByTensor

#: In place of a buffer's name, for a tensor from before this step that the model does not hold.
LOOSE = ""


class Origin(NamedTuple):
    line: str
    #: The name of a buffer, or `LOOSE`.
    continues: str | None
    weight: Any


class Average(NamedTuple):
    weight: Any
    tensor: Any
    line: str


class Origins:
    """One for each step."""

    def __init__(self, parameters: Iterable[Any], is_in_model: Callable[[Any], bool]) -> None:
        self._parameters, self._is_in_model = parameters, is_in_model
        self.made: ByTensor[Origin] = ByTensor()
        self.buffers: ByTensor[str] = ByTensor()
        #: By the id of the weight that it follows.
        self.averages: dict[int, Average] = {}

    def continues(self, tensor: Any) -> str | None:
        if made := self.made.get(tensor):
            return made.continues
        # The parameters of a deep copy of the model still ask for gradients.
        takes_no_gradient = tensor.stop_gradient or (tensor.is_leaf and not paddle.is_grad_enabled())
        return self.buffers.get(tensor) or (LOOSE if takes_no_gradient and not self._is_in_model(tensor) else None)

    def weight_in(self, tensor: Any) -> Any:
        if self._is_in_model(tensor) and not tensor.stop_gradient:
            return tensor
        return made.weight if (made := self.made.get(tensor)) else None

    @cached_property
    def _by_memory(self) -> dict[tuple[int, int] | None, Any]:
        """Where the weights lie after the update."""
        weights = (own for own in self._parameters if self._is_in_model(own) and not own.stop_gradient)
        return {extent: own for own in weights if (extent := tensors.extent(own))}

    def _as_weight(self, tensor: Any) -> Any:
        """`detach()` is no op, and gives a weight's memory under another tensor."""
        weight = self._by_memory.get(tensors.extent(tensor))
        return weight if weight is not None and weight.shape == tensor.shape else tensor

    def _is_averaging(self, op: str, operands: list[Any]) -> bool:
        """A weight less a tensor is how far they are apart, and no average."""
        if spec_of(op).kind is Kind.SUBTRACT:
            return any(self.continues(own) == LOOSE and self.weight_in(own) is not None for own in operands)
        return spec_of(op).kind is Kind.ADD or spec_of(op).name == "lerp"

    def see_op(self, op: str, given: list[Any], result: Any, line: str, has_updated: bool) -> None:
        results = tensors.tensors_in([result])
        if has_updated:
            given, results = list(map(self._as_weight, given)), list(map(self._as_weight, results))
        for tensor in results:
            alike = [own for own in given if own.shape == tensor.shape]
            names = [name for name in map(self.continues, alike) if name is not None]
            weights = [own for own in map(self.weight_in, alike) if own is not None] if has_updated else []
            name = max(names, default=None) if tensor.stop_gradient or has_updated else None
            weight = weights[0] if len(set(map(id, weights))) == 1 else None
            if name == LOOSE and weight is not None and not self._is_in_model(tensor) and self._is_averaging(op, alike):
                self.averages[id(weight)] = Average(weight, tensor, line)
            self.made[tensor] = Origin(line, name, weight)

    def see_assignment(self, tensor: Any, line: str) -> None:
        self.made[tensor] = Origin(line, self.continues(tensor), self.weight_in(tensor))
