"""DataParallel's reducer in Python. Paddle's own is C++, and takes only a C++ process group."""

from functools import partial
from math import prod
from typing import Any

import numpy as np
import paddle

from progdiff.worker.compat import core
from progdiff.worker.failures import CannotRun
from progdiff.worker.gpu.process_group import ProcessGroup, load_of
from progdiff.worker.ops import tensors
from progdiff.worker.ops.dispatch import Dispatch

_WITHIN = "DataParallel's gradients"


def _accumulating_node(parameter: Any) -> int | None:
    if parameter.stop_gradient:
        return None
    with paddle.set_grad_enabled(True):
        copy = core.eager.ops.assign(parameter)
    node = tensors.node_of(copy)
    while earlier := [found for found in node.next_functions if found is not None]:  # AMP puts a cast in between
        node = earlier[0]
    return int(node.node_ptr())


class Reducer:
    """Buckets are averaged in order, each once all of its gradients are there, and are written back at the end."""

    def __init__(
        self,
        dispatch: Dispatch,
        parameters: list[Any],
        buckets: list[list[int]],
        is_sparse: list[bool],
        group: ProcessGroup,
        sizes: list[int],
        finds_unused: bool,
    ) -> None:
        if any(is_sparse):
            raise CannotRun("DataParallel over an embedding with sparse=True has no stand-in on CPUs")
        self._dispatch, self._parameters, self._buckets = dispatch, parameters, buckets
        self._group, self._finds_unused = group, finds_unused
        self._is_armed = self._has_searched = False
        self._used = np.zeros(len(parameters), "int32")
        self._unused: list[int] = []
        self._ready: set[int] = set()
        self._averages: list[Any] = []
        #: Paddle's own holds each bucket in the device's memory until the pass ends, which counts in the peak.
        self._buffers: list[Any] = []
        for index, parameter in enumerate(parameters):
            parameter._register_backward_hook(partial(self._after_gradient, index))

    def prepare_for_backward(self, outputs: list[Any]) -> None:
        if self._ready:
            missing = [found.name for index, found in enumerate(self._parameters) if index not in self._ready]
            raise RuntimeError(
                f"DataParallel's reducer did not finish, as the last backward pass gave no gradient to "
                f"{', '.join(missing[:4])}{', …' * bool(missing[4:])}. Pass find_unused_parameters=True if a parameter "
                "is not used in every step, and let every output of forward count in the loss"
            )
        self._is_armed = True
        # Without find_unused_parameters, what the first pass leaves unused is taken to stay so.
        if self._finds_unused or not self._has_searched:
            self._has_searched, reached = True, tensors.nodes_behind(outputs)
            with self._dispatch.hidden():
                self._unused = [at for at, own in enumerate(self._parameters) if _accumulating_node(own) not in reached]

    def _after_gradient(self, index: int) -> None:
        if self._is_armed:  # as in Paddle's own, a use under no_sync does not count
            self._used[index] = 1
            with self._dispatch.hidden():
                for ready in (*(() if self._ready else self._unused), index):
                    self._mark_ready(ready)

    def _mark_ready(self, index: int) -> None:
        if index in self._ready:
            raise RuntimeError(
                f"DataParallel's reducer marked {self._parameters[index].name} ready twice. It is used outside "
                "forward or in a reentrant recompute, or was unused in the first step without find_unused_parameters"
            )
        self._ready.add(index)
        for bucket in self._buckets[len(self._averages) :]:
            if not self._ready.issuperset(bucket):
                return
            members = [self._parameters[at] for at in bucket]
            self._buffers.append(paddle.empty([sum(prod(own.shape) for own in members)], members[0].dtype))
            self._averages.append(self._average(members))
        self._finish()

    def _average(self, members: list[Any]) -> list[Any]:
        if any(map(tensors.is_hollow, members)):
            self._group.ring.barrier(f"all_reduce (sum) of {load_of(members)}")
            return [tensors.read(own) for own in members]
        parts = [
            tensors.read(own.grad).ravel() if tensors.has_values(own.grad) else np.zeros_like(tensors.read(own).ravel())
            for own in members
        ]
        joined = np.concatenate(parts)
        share = joined * joined.dtype.type(1 / self._group.size())
        total = self._group.ring.all_reduce(share, dtype=tensors.dtype_name(members[0].dtype), within=_WITHIN)
        return list(np.split(total, np.cumsum([part.size for part in parts])[:-1]))

    def _finish(self) -> None:
        used = (
            self._group.ring.all_reduce(self._used, within=_WITHIN) if self._finds_unused else np.zeros_like(self._used)
        )
        for bucket, averages in zip(self._buckets, self._averages):
            for index, average in zip(bucket, averages):
                parameter = self._parameters[index]
                if not tensors.has_values(parameter.grad) and used[index]:
                    parameter._copy_gradient_from(paddle.zeros(parameter.shape, parameter.dtype))
                if tensors.has_values(parameter.grad):
                    tensors.write(parameter.grad, average)
        self._is_armed, self._ready, self._averages, self._buffers = False, set(), [], []
        self._used[:] = 0
