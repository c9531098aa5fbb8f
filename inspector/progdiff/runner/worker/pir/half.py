"""Half precision in a PIR program on a CPU: each op computes in float32, and its result is rounded."""

from typing import Any

import paddle

from progdiff.ir.kinds import Kind
from progdiff.runner.worker.eager.tensors import HALF
from progdiff.runner.worker.pir.lowering import described, ops_in

_pir = paddle.base.libpaddle.pir


def _is_half(value: Any) -> bool:
    return value.initialized() and value.is_dense_tensor_type() and value.dtype in HALF


def _cast(value: Any, dtype: Any) -> Any:
    """Paddle's own function leaves out a cast that changes nothing."""
    return paddle._C_ops.cast(value, dtype)


def _redirect(value: Any, new: Any, own: Any) -> None:
    """Every user of a value but `own` gets the new one."""
    value.replace_all_uses_with(new)
    own.operand(0).set_source(value)


def _use_master_weight(op: Any) -> None:
    """CPU kernels ignore it, so it takes the parameter's place."""
    names = op.get_input_names()
    if op.attrs().get("multi_precision") and (master := op.operand(names.index("master_param"))).source().initialized():
        op.operand(0).set_source(master.source())
        master.set_source(_pir.fake_value())
        op.set_bool_attr("multi_precision", False)


def emulate_half_precision(program: Any) -> bool:
    """Whether it has any."""
    #: The half tensors that hold state, by the id of their float32 copies.
    stored: dict[int, Any] = {}
    ops = list(ops_in(program.global_block()))
    if not any(_is_half(result) for op in ops for result in op.results()):
        return False
    with paddle.static.program_guard(program):
        for op in ops:
            kind = described(op).kind
            paddle.pir.set_insertion_point_after(op)
            if kind is Kind.PACK:
                op.result(0).set_type(_pir.create_vec_type([value.type() for value in op.operands_source()]))
            is_stored_in_place = op.name().endswith("_") and op.num_operands() and op.operand_source(0).id in stored
            target = stored[op.operand_source(0).id] if is_stored_in_place else None
            if kind is Kind.UPDATE and target is not None:
                _use_master_weight(op)
            for result in filter(_is_half, op.results()):
                half, makes_half = result.dtype, kind is Kind.DECLARE or op.attrs().get("dtype") in HALF
                wide = first = _cast(result, paddle.float32)
                if not makes_half:
                    result.set_type(wide.type())
                    wide.get_defining_op().erase()
                    paddle.pir.set_insertion_point_after(op)
                    first = _cast(result, half)
                    wide = _cast(first, paddle.float32)
                _redirect(result, wide, first.get_defining_op())
                if kind is Kind.DECLARE:
                    stored[wide.id] = result
                elif target is not None and result.is_same(op.result(0)):
                    paddle._C_ops.assign_out_(first, target)
                    stored[wide.id] = target
        paddle.pir.reset_insertion_point_to_end()
    return True
