"""AMP in a PIR program on a CPU, for which Paddle cannot even write an op in float16.

The program stays in float32. The ops that AMP's lists would run in half precision get their operands and results
rounded, so values lose digits and overflow as on a GPU.
"""

import importlib
from typing import Any

import paddle

from progdiff.ir.kinds import Kind
from progdiff.ir.program import OPTIMIZE, Op
from progdiff.worker.gpu.half import computes, kernel_names
from progdiff.worker.pir.lowering import described, ops_in
from progdiff.worker.scopes import number_in

_NEVER_ROUNDED = (Kind.DECLARE, Kind.PUBLISH, Kind.PACK, Kind.UNPACK, Kind.UPDATE, Kind.BRANCH, Kind.LOOP)


def _is_float(value: Any) -> bool:
    return bool(value.initialized() and value.is_dense_tensor_type() and value.dtype == paddle.float32)


def _is_handed_over(value: Any, reader: Any) -> bool:
    """From a schedule's forward job to its backward one, which may get only the value's shape."""
    maker = value.get_defining_op()
    return described(reader).spec.forward is not None and (maker is None or described(maker).kind is Kind.FEED)


class LossScale:
    """Make it just before a step, and ask it just after."""

    _SCALE, _BAD_STEPS = 2, 4

    def __init__(self, op: Any) -> None:
        self._names = [op.operand_source(at).name for at in (self._SCALE, self._BAD_STEPS)]
        self.before, self._bad_steps = self._read()

    @classmethod
    def of(cls, program: Any) -> "LossScale | None":
        ops = ops_in(program.global_block())
        return next((cls(op) for op in ops if Op(op.name(), {}, {}, {}).kind is Kind.LOSS_SCALE_UPDATE), None)

    def _read(self) -> list[float]:
        return [number_in(paddle.static.global_scope(), name) for name in self._names]

    def was_skipped(self) -> bool:
        scale, bad_steps = self._read()
        return scale < self.before or bad_steps > self._bad_steps


class Rounding:
    def __init__(self, amp: Any) -> None:
        """`amp` is that part of a semi-automatic strategy."""
        lists = vars(importlib.import_module("paddle.amp.auto_cast"))["_update_list"]
        chosen = lists(amp.custom_white_list, amp.custom_black_list, amp.level.upper(), amp.dtype)
        self._allowed, self._blocked = (kernel_names(frozenset(names)) for names in chosen)
        self._dtype, self._is_pure = getattr(paddle, amp.dtype), amp.level.upper() == "O2"
        #: The ids of the values that would be in half precision.
        self._halves: set[int] = set()

    def _is_half(self, op: Any) -> bool:
        own = described(op)
        name = (own.spec.forward or own.spec).name
        floats = list(filter(_is_float, op.operands_source()))
        if not floats or own.kind in _NEVER_ROUNDED or own.attrs.get("op_role") == OPTIMIZE or own.is_in_place:
            return False
        if name in self._allowed or name in self._blocked:
            return name in self._allowed
        return (self._is_pure and computes(own.type)) or all(value.id in self._halves for value in floats)

    def _rounded(self, value: Any) -> tuple[Any, Any]:
        """The new value, and the op that reads the old one."""
        narrow = paddle._C_ops.cast(value, self._dtype)
        wide = paddle._C_ops.cast(narrow, paddle.float32)
        self._halves.add(wide.id)
        return wide, narrow.get_defining_op()

    def apply(self, program: Any) -> None:
        with paddle.static.program_guard(program):
            for op in filter(self._is_half, list(ops_in(program.global_block()))):
                paddle.pir.set_insertion_point(op)
                for operand in op.operands():
                    source = operand.source()
                    if _is_float(source) and source.id not in self._halves and not _is_handed_over(source, op):
                        operand.set_source(self._rounded(operand.source())[0])
                paddle.pir.set_insertion_point_after(op)
                for result in filter(_is_float, op.results()):
                    if not result.use_empty():
                        wide, reader = self._rounded(result)
                        result.replace_all_uses_with(wide)
                        reader.operand(0).set_source(result)
            paddle.pir.reset_insertion_point_to_end()
