"""Changes a PIR program, once it is dumped, so that CPUs can run it. Collectives become calls of the stand-in group."""

from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

import numpy as np
import paddle

from progdiff.ir import operands
from progdiff.ir.kinds import COMMUNICATION, SYNCS, Kind
from progdiff.ir.program import Op
from progdiff.runner.worker.eager import tensors
from progdiff.runner.worker.eager.cpu.process_group import ProcessGroup
from progdiff.runner.worker.eager.cpu.transport import Transport
from progdiff.runner.worker.failures import CannotRun
from progdiff.runner.worker.pir.cpu import process_groups
from progdiff.runner.worker.rank import Rank

_STREAM_ATTRS = {"events_to_wait", "event_to_record", "force_record_event", "execution_stream"}
_NUMBERS = count()
#: Paddle keeps only their addresses.
_FUNCTIONS: list[Any] = []


def ops_in(block: Any) -> Iterator[Any]:
    for op in list(block.ops):
        yield op
        for inner in op.blocks() if op.num_regions() else ():
            yield from ops_in(inner)


def described(op: Any) -> Op:
    attrs = {name: value for name, value in op.attrs().items() if isinstance(value, (int, float))}
    return Op(op.name(), {}, {}, attrs)


def _python_op(function: Callable[[Any], Any], given: Any, like: Any) -> Any:
    def infer(meta: Any) -> Any:
        return paddle.static.MetaTensor(shape=like.shape, dtype=like.dtype)

    def run(tensor: Any) -> Any:
        with paddle.base.dygraph.base.guard():
            return function(tensor)

    _FUNCTIONS.append((infer, run))
    attrs = {"infer_meta_fn_ptr": infer, "fn_ptr": run}
    names = {"input_names": ["x"], "output_names": ["out"], "inplace_map": {}}
    return paddle._C_ops._run_python_op(given, name=f"exchange_{next(_NUMBERS)}", attrs=attrs, **names)[0]


class Lowering:
    def __init__(self, rank: Rank) -> None:
        self._rank, self._transport = rank, Transport(rank)
        self._groups: dict[int, ProcessGroup] = {}

    def _group(self, ring: int) -> ProcessGroup:
        if ring not in self._groups:
            members = list(process_groups().get_process_group(ring).ranks)
            place = members.index(self._rank.number)
            self._groups[ring] = group = ProcessGroup(self._transport, place, len(members), ring)
            group.members = members
        return self._groups[ring]

    def _exchange(self, op: Op, shape: list[int], dtype: Any) -> Callable[[Any], Any]:
        group, peer, root = self._group(operands.ring_of(op)), operands.peer_of(op), operands.root_of(op)
        reduction = {"max": 1, "min": 2, "prod": 3, "avg": 4}.get(operands.reduction_of(op) or "", 0)
        axis = -1 if op.spec.on_last_dimension else 0

        def run(tensor: Any) -> Any:
            values = tensors.read(tensor)
            if op.kind is Kind.SEND:
                group.send_array(peer or 0, values)
            elif op.kind is Kind.RECV:
                values = group.receive_array(peer or 0)
            elif op.kind is Kind.ALL_GATHER:
                values = np.concatenate([np.atleast_1d(part) for part in group.gathered(values)], axis)
            elif op.kind is Kind.ALL_TO_ALL:
                values = np.concatenate([part for (part,) in group.swapped(np.split(values, group.size()), dtype)])
            elif op.kind is Kind.BROADCAST:
                (values,) = group.share(f"broadcast from place {root} of {values.size:,}", values)[root or 0]
            elif op.kind is Kind.REDUCE_SCATTER:
                values = np.split(group.reduced(values, op="reduce_scatter"), group.size())[group.rank()]
            else:
                total = group.reduced(values, reduction, op=op.spec.name)
                values = total if root in (None, group.rank()) else values
            if op.is_in_place:
                tensors.write(tensor, values)
            return tensors.made_of(values, dtype)

        return run

    def lower(self, program: Any) -> dict[int, int]:
        """The ids of the ops that it puts in, by those of the ops that they replace."""
        replaced = {}
        for op in ops_in(program.global_block()):
            own = described(op)
            for name in op.attrs().keys() & _STREAM_ATTRS:
                op.erase_attr(name)
            if own.kind not in COMMUNICATION | SYNCS and not (
                own.kind is Kind.SPLIT_INPUT and not own.spec.on_last_dimension
            ):
                continue
            if own.kind in (Kind.SPLIT_LOSS, Kind.FUSED_COLLECTIVE) or not own.spec.is_even:
                raise CannotRun(f"{op.name()} has no stand-in on CPUs in a PIR program")
            with paddle.static.program_guard(program):
                paddle.pir.set_insertion_point(op)
                given = op.operand_source(0) if op.num_operands() else paddle.full([1], 0.0)
                result = op.result(0) if op.num_results() else given
                new = given
                if own.kind in COMMUNICATION:
                    new = _python_op(self._exchange(own, result.shape, result.dtype), given, result)
                    replaced[op.id()] = new.get_defining_op().id()
                if own.kind in COMMUNICATION and (not op.num_results() or result.use_empty()):
                    # The executor drops an op whose result nothing reads.
                    paddle._C_ops.set_persistable_value(new, f"exchanged_{next(_NUMBERS)}")
                if op.num_results():
                    result.replace_all_uses_with(new)
                paddle.pir.reset_insertion_point_to_end()
            op.erase()
        return replaced
