"""Half precision on CPUs: each such variable is stored as float32, and every write to it is rounded.

So values overflow and vanish as they would on a GPU, though the arithmetic inside an op is wider.
"""

from typing import Any

import numpy as np

from progdiff.ir import operands
from progdiff.ir.kinds import Kind
from progdiff.ir.program import DTYPE_CODES, HALF_DTYPES, Op, Program, variables
from progdiff.worker.compat import core
from progdiff.worker.static.rewriting import Rewrite, declare, op_desc, tensor_type

_CODES = {name: code for code, name in DTYPE_CODES.items()}
_HALF_CODES, _FLOAT32 = {_CODES[name] for name in HALF_DTYPES}, _CODES["float32"]
_DTYPE_ATTRS = ("dtype", "in_dtype", "out_dtype")


def half_variables(program: Program) -> dict[str, int]:
    return {
        name: _CODES[var.dtype] for name, var in variables(program).items() if var.dtype in HALF_DTYPES and var.dtype
    }


def widen(tensor: Any) -> None:
    """For weights that Python has cast, as `amp_init` does."""
    if int(tensor._dtype()) in _HALF_CODES:
        values = np.array(tensor)
        is_bfloat = values.dtype == np.uint16
        tensor.set(
            (values.astype("uint32") << 16).view("float32") if is_bfloat else values.astype("float32"), core.CPUPlace()
        )


class EmulateHalf(Rewrite):
    def __init__(self, program: Program) -> None:
        self._half = half_variables(program)
        self._dense: set[str] = set()

    def begin(self, desc: Any) -> None:
        for var in (var for block in desc.blocks for var in block.vars if var.name in self._half):
            (tensor_type(var) or var.type.selected_rows).data_type = _FLOAT32
            self._dense.update([var.name] * (tensor_type(var) is not None))

    def op(self, op: Op, descs: list[Any], block: Any) -> list[Any]:
        for attr in descs[0].attrs:
            if attr.name in _DTYPE_ATTRS and attr.i in _HALF_CODES:
                attr.i = _FLOAT32
        if op.kind is Kind.UPDATE and operands.operand(op, "master"):
            descs += _update_master_weights(op, descs[0])
        if op.sub_blocks or op.kind in (Kind.COALESCE, Kind.DEPEND, Kind.FEED):
            return descs
        written = operands.filled_outputs(op)
        for name in dict.fromkeys(name for name in written if name in self._dense):
            narrow, code = f"{name}@HALF{op.block}.{op.index}", self._half[name]
            declare(block, narrow, code, [-1])
            descs.append(op_desc("cast", {"X": [name]}, {"Out": [narrow]}, in_dtype=_FLOAT32, out_dtype=code))
            descs.append(op_desc("cast", {"X": [narrow]}, {"Out": [name]}, in_dtype=code, out_dtype=_FLOAT32))
        return descs


def _update_master_weights(op: Op, desc: Any) -> list[Any]:
    """CPU kernels ignore master weights. So the op updates those, and the parameters are copied from them."""
    masters = operands.operand(op, "master")
    for slot in (*desc.inputs, *desc.outputs):
        if slot.parameter in ("Param", "ParamOut", "MasterParam", "MasterParamOut"):
            slot.arguments[:] = [] if slot.parameter.startswith("Master") else masters
    for attr in desc.attrs:
        if attr.name == "multi_precision":
            attr.b = False
    return [
        op_desc("assign", {"X": [master]}, {"Out": [name]})
        for master, name in zip(masters, operands.updated_parameters(op))
    ]
