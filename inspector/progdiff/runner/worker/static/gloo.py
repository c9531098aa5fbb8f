"""Collectives over Gloo, as Python functions for a copy of the program to call.

Paddle's own CPU collectives all use the first communicator that any of them met, whatever their ring_id says,
and sends and receives have no CPU kernel.
"""

import os
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from progdiff.ir import operands
from progdiff.ir.kinds import COMMUNICATION, MARKERS, SETUP, TRANSFERS, Kind
from progdiff.ir.program import DTYPE_CODES, HALF_DTYPES, Op, Program, variables
from progdiff.ir.run import OpPlace
from progdiff.ir.traffic import rings_of
from progdiff.runner.worker import exchange, meetings
from progdiff.runner.worker.compat import Tensor, core
from progdiff.runner.worker.failures import CannotRun
from progdiff.runner.worker.rank import Rank
from progdiff.runner.worker.source_lines import line_of_op
from progdiff.runner.worker.static.rewriting import Rewrite, op_desc, python_op

_REDUCTIONS = {"sum": "SUM", "max": "MAX", "min": "MIN", "prod": "PRODUCT"}
_line_of = cache(line_of_op)


@cache
def _tracer() -> Any:
    return core.Tracer()


def _eager(values: Any) -> Any:
    core._switch_tracer(_tracer())  # making an eager tensor on a thread without a tracer crashes
    return core.eager.Tensor(np.ascontiguousarray(values), core.CPUPlace())


@dataclass
class _Ring:
    name: str
    members: list[int]
    place: int
    group: Any


class Rings:
    def __init__(self, rank: Rank) -> None:
        self.rank = rank
        self._rings: dict[int, _Ring] = {}

    def connect(self, ring: int, members: list[int]) -> None:
        """Paddle keeps the first communicator that is made for an id."""
        if ring not in self._rings:
            name, place, group = f"{ring}/{members}", members.index(self.rank.number), None
            if len(members) > 1:
                meetings.agree(self.rank, name, members, "create", f"waits for ranks {members} to create ring {ring}")
                store = exchange.store_for(self.rank, name, place == 0)
                group = core.ProcessGroupGloo.create(store, place, len(members), 1 + ring)
            self._rings[ring] = _Ring(name, members, place, group)

    def connect_those_of(self, program: Program) -> None:
        endpoints = os.environ["PADDLE_TRAINER_ENDPOINTS"].split(",")
        for ring in rings_of(program).values():
            members = [endpoints.index(endpoint) for endpoint in ring.endpoints]
            self.connect(ring.id, members or list(range(len(endpoints))))

    def _meet(self, ring: _Ring, op: Op, place: OpPlace, values: Any, dtype: str) -> None:
        reduction, root = operands.reduction_of(op), operands.root_of(op)
        group, members, kind = ring.name, ring.members, op.kind.value
        if op.kind in TRANSFERS:
            pair = [self.rank.number, ring.members[operands.peer_of(op) or 0]]
            members = pair if op.kind is Kind.SEND else pair[::-1]
            group, kind = f"{ring.name}/{members}", "transfer"
        tensor = next(iter(operands.data_inputs(op) or operands.data_outputs(op)), "")
        made_at = op.phase == "forward" and _line_of(op)
        doing = f"waits in {op.type} of {tensor} ({values.size:,} {dtype} on ring {operands.ring_of(op)}"
        doing += f", added at {made_at})" if made_at else ")"
        meetings.agree(self.rank, group, members, f"{kind} {values.size} {dtype} {reduction} {root}", doing, place)

    def exchange(self, op: Op, place: OpPlace, values: Any, dtype: str) -> Any:
        ring = self._rings.get(operands.ring_of(op))
        if ring is None:
            raise RuntimeError(f"{op.type} uses ring {operands.ring_of(op)}, which was never created")
        if ring.group is None:
            return values
        self._meet(ring, op, place, values, dtype)
        if op.kind is Kind.BARRIER or not values.size:
            return values
        size, tensor = len(ring.members), _eager(values.view("uint8") if values.dtype == bool else values)
        if op.kind in (Kind.ALL_GATHER, Kind.ALL_TO_ALL):
            gathered = _eager(np.empty((size, *tensor.shape), tensor.numpy().dtype))
            ring.group.all_gather_into_tensor(gathered, tensor, True).wait()
            parts = list(gathered.numpy().view(values.dtype))
            parts = [np.split(part, size)[ring.place] for part in parts] if op.kind is Kind.ALL_TO_ALL else parts
            return np.concatenate(parts, axis=-1 if op.spec.on_last_dimension else 0)
        if op.kind is Kind.BROADCAST:
            ring.group.broadcast(tensor, operands.root_of(op), True).wait()
        elif op.kind in TRANSFERS:
            (ring.group.send if op.kind is Kind.SEND else ring.group.recv)(tensor, operands.peer_of(op), True).wait()
        else:
            reduction = _REDUCTIONS.get(operands.reduction_of(op) or "", "SUM")
            ring.group.all_reduce(tensor, getattr(core.ReduceOp, reduction), True).wait()
        result = tensor.numpy().astype(values.dtype, copy=False).reshape(values.shape)
        result = result / size if operands.reduction_of(op) == "avg" else result
        if op.kind is Kind.REDUCE_SCATTER:
            return np.split(result, size)[ring.place]
        # NCCL's reduce leaves every rank but the root as it was.
        return values if op.kind is Kind.REDUCE and operands.root_of(op) != ring.place else result


def _has_no_stand_in(op: Op) -> bool:
    is_fused = op.kind in (Kind.SPLIT_LOSS, Kind.FUSED_COLLECTIVE)
    return is_fused or not op.spec.is_even or bool(op.attrs.get("dynamic_shape"))


def _as_tensor(values: Any, target: Any = None) -> Any:
    target = Tensor() if target is None else target
    target.set(np.ascontiguousarray(values).reshape(values.shape), core.CPUPlace())
    return target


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
            return [python_op(lambda whole: (_as_tensor(np.split(np.array(whole), parts, -1)[own]),), inputs, outputs)]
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
                given = np.array(tensors[0]) if tensors and tensors[0] is not None else np.empty(0, "float32")
            result = self._rings.exchange(op, place, given, dtype if dtype in HALF_DTYPES else given.dtype.name)
            if not outputs:
                return (None,)
            # Writing into the same memory keeps a fused buffer's members aliased.
            return (_as_tensor(result, tensors[0] if inputs == outputs else None),)

        return python_op(run, inputs, outputs)
