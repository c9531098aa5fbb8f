"""Collectives over Gloo, as Python functions for the lowered program to call.

Paddle's own CPU collectives all use the first communicator that any of them met, whatever their ring_id says,
and sends and receives have no CPU kernel.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from paddle.base import core
from paddle.base.proto import framework_pb2

from progdiff.ir import operands
from progdiff.ir.kinds import Kind, plain_name
from progdiff.ir.program import DTYPE_CODES, Op
from progdiff.ir.traffic import Ring
from progdiff.runner.worker import exchange
from progdiff.runner.worker.rank import CannotRun

_REDUCTIONS = {
    "sum": core.ReduceOp.SUM,
    "max": core.ReduceOp.MAX,
    "min": core.ReduceOp.MIN,
    "prod": core.ReduceOp.PRODUCT,
}
_TRACER = core.Tracer()


def python_op(function: Callable[..., tuple[Any]], inputs: tuple[str, ...], outputs: tuple[str, ...]) -> Any:
    """A py_func op. The function returns `(None,)` if it has no output."""
    desc = framework_pb2.OpDesc(type="py_func")
    desc.inputs.add(parameter="X", arguments=inputs)
    desc.outputs.add(parameter="Out", arguments=outputs)
    for name, value in (
        ("forward_callable_id", core._append_python_callable_object_and_return_id(function)),
        ("backward_callable_id", -1),
    ):
        desc.attrs.add(name=name, type=framework_pb2.INT, i=value)
    desc.attrs.add(name="backward_skip_vars", type=framework_pb2.STRINGS)
    return desc


def _eager(values: Any) -> Any:
    core._switch_tracer(_TRACER)  # making an eager tensor on a thread without a tracer crashes
    return core.eager.Tensor(np.ascontiguousarray(values), core.CPUPlace())


class GlooRings:
    def __init__(self, rings: dict[int, Ring]) -> None:
        self._rings = rings
        self._groups: dict[int, Any] = {}

    def connect(self) -> None:
        for ring in self._rings.values():
            store = exchange.store_for(f"{ring.id}/{ring.endpoints[0]}", ring.place == 0)
            self._groups[ring.id] = core.ProcessGroupGloo.create(store, ring.place, ring.size, 1 + ring.id)

    def replacement(self, op: Op) -> Any:
        ring = self._rings.get(operands.ring_of(op))
        if ring is None:
            raise RuntimeError(f"{op.type} uses ring {operands.ring_of(op)}, which the startup program never creates")
        if (
            op.kind in (Kind.ALL_TO_ALL, Kind.SPLIT_LOSS, Kind.BARRIER)
            or op.type.startswith("partial_")
            or op.attrs.get("dynamic_shape")
        ):
            raise CannotRun(f"{op.type} has no CPU kernel")
        inputs, outputs = operands.data_inputs(op), operands.data_outputs(op)

        def run(*tensors: Any) -> tuple[Any]:
            given = np.array(tensors[0]) if tensors else np.empty(op.attrs["out_shape"], DTYPE_CODES[op.attrs["dtype"]])
            result = self._exchange(op, ring, given)
            if not outputs:
                return (None,)
            # Writing into the same memory keeps a fused buffer's members aliased.
            target = (
                tensors[0]
                if inputs == outputs
                else core.LoDTensor()
                if hasattr(core, "LoDTensor")
                else core.DenseTensor()
            )
            target.set(result, core.CPUPlace())
            return (target,)

        return python_op(run, inputs, outputs)

    def _exchange(self, op: Op, ring: Ring, values: Any) -> Any:
        group, tensor = self._groups[ring.id], _eager(values)
        reduction = _REDUCTIONS.get(operands.reduction_of(op) or "")
        if op.kind is Kind.ALL_GATHER:
            gathered = _eager(np.empty((ring.size, *values.shape), values.dtype))
            group.all_gather_into_tensor(gathered, tensor, True).wait()
            return np.concatenate(list(gathered.numpy()), axis=-1 if plain_name(op.type) == "c_concat" else 0)
        if op.kind is Kind.BROADCAST:
            group.broadcast(tensor, operands.root_of(op), True).wait()
        elif op.kind in (Kind.SEND, Kind.RECV):
            (group.send if op.kind is Kind.SEND else group.recv)(tensor, operands.peer_of(op), True).wait()
        else:
            group.all_reduce(tensor, reduction, True).wait()
        result = tensor.numpy().reshape(values.shape)
        if op.kind is Kind.REDUCE_SCATTER:
            return np.split(result, ring.size)[ring.place]
        # NCCL's reduce leaves every rank but the root as it was.
        return values if op.kind is Kind.REDUCE and operands.root_of(op) != ring.place else result
