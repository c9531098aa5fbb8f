"""How a compared step treats the tensors that outlive it: who writes and reads them."""

from typing import Any

import numpy as np

from progdiff.ir.catalogue import spec_of
from progdiff.ir.kinds import Kind
from progdiff.ir.values import ROUNDING
from progdiff.recording.compared import Compared
from progdiff.worker.eager.parameters import Parameters
from progdiff.worker.one_card.origins import LOOSE, Origins
from progdiff.worker.ops import tensors

_ARITHMETIC = (Kind.ADD, Kind.SUBTRACT, Kind.MULTIPLY, Kind.DIVIDE, Kind.MATMUL)
#: If this share of what is added to a tensor is under half its last digit, the tensor has stopped following.
_MOSTLY = 0.9


class Writes:
    """One for each step."""

    def __init__(self, parameters: Parameters, report: Compared) -> None:
        self._parameters, self._report = parameters, report
        self.origins = Origins(parameters, parameters.__contains__)
        self._before_backward: dict[str, int] = {}
        self.meet()

    def _buffers(self) -> list[tuple[str, Any]]:
        frozen = (
            (self._parameters.known(own).name, own) for own in self._parameters if own.stop_gradient and own.ndim < 2
        )
        return [(name, own) for name, own in (*self._parameters.buffers(), *frozen) if tensors.has_values(own)]

    def meet(self) -> None:
        for name, tensor in self._buffers():
            self.origins.buffers[tensor] = name

    def _see_sum(self, given: list[Any], line: str) -> None:
        kept, added = given if self.origins.continues(given[0]) is not None else given[::-1]
        name, weight = self.origins.continues(kept), self.origins.weight_in(added)
        if (
            not tensors.is_half(kept)
            or kept.shape != added.shape
            or not (name or (name == LOOSE and weight is not None))
        ):
            return
        old, more = np.abs(tensors.read(kept)), np.abs(tensors.read(added))
        lost = more[more > 0] < old[more > 0] * ROUNDING[tensors.dtype_name(kept.dtype)] / 4
        if lost.size and lost.mean() >= _MOSTLY:
            what = name or f"the average of {self._parameters.known(weight).name}"
            self._report.lost_steps = self._report.lost_steps or (what, tensors.dtype_name(kept.dtype), line)

    def before_op(self, op: str, given: list[Any], line: str, is_differentiated: bool) -> None:
        kind = spec_of(op).kind
        if kind is Kind.ADD and len(given) == 2 and not is_differentiated:
            self._see_sum(given, line)
        if kind in _ARITHMETIC and is_differentiated:
            for name in filter(None, map(self.origins.continues, given)):
                self._report.read_state.setdefault(name, line)

    def lines(self) -> dict[str, str]:
        """Where each buffer was written."""
        return {name: made.line for name, tensor in self._buffers() if (made := self.origins.made.get(tensor))}

    def begins_backward(self) -> None:
        self._before_backward = {name: tensors.checksum(own) for name, own in self._buffers() if self._is_small(own)}

    @staticmethod
    def _is_small(tensor: Any) -> bool:
        return bool(tensor.stop_gradient and tensor.is_dense() and tensor._numel() <= 2**20)

    def ends_backward(self) -> None:
        for name, tensor in self._buffers():
            is_written = name in self._before_backward and self._before_backward[name] != tensors.checksum(tensor)
            if is_written and name not in self._report.written_in_backward:
                self._report.written_in_backward.append(name)
