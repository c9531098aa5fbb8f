"""Changes a PIR program, once it is dumped, so that CPUs can run it. Collectives become Python calls."""

from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

import paddle

from progdiff.ir import operands
from progdiff.ir.kinds import COMMUNICATION, SYNCS, Kind
from progdiff.ir.program import Op
from progdiff.worker.compat import HAS_PYTHON_OPS_IN_PIR
from progdiff.worker.failures import CannotRun
from progdiff.worker.gpu.ring import Ring, load_of
from progdiff.worker.ops import tensors
from progdiff.worker.pir.cpu import process_groups
from progdiff.worker.rank import Rank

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
    if not HAS_PYTHON_OPS_IN_PIR:
        raise CannotRun("before Paddle 3.3, a PIR program's collectives have no stand-ins", "Use GPUs, or Paddle 3.3")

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
        self._rank = rank

    def _exchange(self, op: Op, dtype: Any) -> Callable[[Any], Any]:
        ring_id, dtype_name = operands.ring_of(op), tensors.dtype_name(dtype)
        ring = Ring(self._rank, ring_id, list(process_groups().get_process_group(ring_id).ranks))

        def run(tensor: Any) -> Any:
            values = tensors.read(tensor)
            doing = f"waits in {op.spec.name} of {load_of(values, dtype_name)} on ring {ring_id}"
            if op.kind is Kind.RECV:
                doing = f"waits to receive from rank {ring.members[operands.peer_of(op) or 0]} on ring {ring_id}"
            values = ring.run_op(op, values, dtype_name, doing, None, in_order=False)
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
                    new = _python_op(self._exchange(own, result.dtype), given, result)
                    replaced[op.id()] = new.get_defining_op().id()
                if own.kind in COMMUNICATION and (not op.num_results() or result.use_empty()):
                    # The executor drops an op whose result nothing reads.
                    paddle._C_ops.set_persistable_value(new, f"exchanged_{next(_NUMBERS)}")
                if op.num_results():
                    result.replace_all_uses_with(new)
                paddle.pir.reset_insertion_point_to_end()
            op.erase()
        return replaced
