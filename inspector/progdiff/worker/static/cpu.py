"""What CPUs need in place of a static program's NCCL ops: Python functions, for a copy of the program to call."""

import ctypes
import os
from functools import cache
from math import prod
from typing import Any

import numpy as np

from progdiff.ir import operands
from progdiff.ir.kinds import COMMUNICATION, MARKERS, SETUP, Kind
from progdiff.ir.program import DTYPE_CODES, HALF_DTYPES, Op, Program, variables
from progdiff.ir.run import OpPlace
from progdiff.ir.traffic import rings_of
from progdiff.worker.failures import CannotRun
from progdiff.worker.gpu.ring import Ring
from progdiff.worker.rank import Rank
from progdiff.worker.scopes import tensor_of
from progdiff.worker.source_lines import line_of_op
from progdiff.worker.static.rewriting import Rewrite, op_desc, python_op

_line_of = cache(line_of_op)


class Rings:
    def __init__(self, rank: Rank) -> None:
        self.rank = rank
        self._rings: dict[int, Ring] = {}

    def connect(self, ring: int, members: list[int]) -> None:
        """Paddle keeps the first communicator that is made for an id."""
        if ring not in self._rings:
            self._rings[ring] = Ring(self.rank, ring, members)
            self._rings[ring].barrier(f"the set-up with ranks {members}")

    def connect_those_of(self, program: Program) -> None:
        endpoints = os.environ["PADDLE_TRAINER_ENDPOINTS"].split(",")
        for ring in rings_of(program).values():
            members = [endpoints.index(endpoint) for endpoint in ring.endpoints]
            self.connect(ring.id, members or list(range(len(endpoints))))

    def exchange(self, op: Op, place: OpPlace, values: Any, dtype: str) -> Any:
        ring = self._rings.get(operands.ring_of(op))
        if ring is None:
            raise RuntimeError(f"{op.type} uses ring {operands.ring_of(op)}, which was never created")
        tensor = next(iter(operands.data_inputs(op) or operands.data_outputs(op)), "")
        made_at = op.phase == "forward" and _line_of(op)
        doing = f"waits in {op.type} of {tensor} ({values.size:,} {dtype} on ring {ring.id}"
        doing += f", added at {made_at})" if made_at else ")"
        return ring.run_op(op, values, dtype, doing, place, in_order=True)


def _has_no_stand_in(op: Op) -> bool:
    is_fused = op.kind in (Kind.SPLIT_LOSS, Kind.FUSED_COLLECTIVE)
    return is_fused or not op.spec.is_even or bool(op.attrs.get("dynamic_shape"))


def _values_of(tensor: Any) -> Any:
    """`np.array(tensor)` takes its copy from Paddle's allocator, where it would count in the rank's peak."""
    shape, dtype = tensor.shape(), np.dtype(DTYPE_CODES[int(tensor._dtype())].replace("bfloat16", "uint16"))
    if not prod(shape):
        return np.empty(shape, dtype)
    memory = (ctypes.c_char * (prod(shape) * dtype.itemsize)).from_address(tensor._ptr())
    return np.frombuffer(memory, dtype).reshape(shape).copy()


class OnCpu(Rewrite):
    """The rings are made in Python, and nothing runs on another stream or device."""

    def __init__(self, rings: Rings, program: Program, name: str) -> None:
        self._rings, self._vars, self._name = rings, variables(program), name

    def op(self, op: Op, descs: list[Any], block: Any) -> list[Any]:
        inputs, outputs = operands.data_inputs(op), operands.data_outputs(op)
        if op.kind in SETUP | MARKERS:
            return []
        if op.kind in COMMUNICATION:
            return [self._collective(op, inputs, outputs)]
        if op.kind is Kind.SPLIT_INPUT and not op.spec.on_last_dimension:
            return [op_desc("assign", {"X": inputs}, {"Out": outputs})]
        if op.kind is Kind.SPLIT_INPUT:
            parts, own = op.attrs["nranks"], op.attrs["rank"]

            def own_part(whole: Any) -> tuple[Any]:
                return (tensor_of(np.split(_values_of(whole), parts, -1)[own]),)

            return [python_op(own_part, inputs, outputs)]
        for attr in descs[0].attrs:
            if attr.name == "op_device":
                attr.s = ""
        return descs

    def _collective(self, op: Op, inputs: tuple[str, ...], outputs: tuple[str, ...]) -> Any:
        if _has_no_stand_in(op):
            raise CannotRun(f"{op.type} has no CPU kernel")
        place = OpPlace(rank=self._rings.rank.number, program=self._name, block=op.block, index=op.index)
        var = self._vars.get((*inputs, *outputs, "")[0])
        dtype = DTYPE_CODES[op.attrs["dtype"]] if op.kind is Kind.RECV else (var and var.dtype) or "float32"

        def run(*tensors: Any) -> tuple[Any]:
            if op.kind is Kind.RECV:
                given = np.empty(op.attrs["out_shape"], "float32" if dtype in HALF_DTYPES else dtype)
            else:
                given = _values_of(tensors[0]) if tensors and tensors[0] is not None else np.empty(0, "float32")
            result = self._rings.exchange(op, place, given, dtype if dtype in HALF_DTYPES else given.dtype.name)
            if not outputs:
                return (None,)
            # Writing into the same memory keeps a fused buffer's members aliased.
            return (tensor_of(result, tensors[0] if inputs == outputs else None),)

        return python_op(run, inputs, outputs)
