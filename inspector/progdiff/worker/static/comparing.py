"""What a static job and its one card both need for a compared step."""

import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from progdiff.ir import operands
from progdiff.ir.program import Op
from progdiff.recording.compared import INPUT, Compared, Data
from progdiff.worker.one_card.held import Held, held_array
from progdiff.worker.one_card.summaries import add_data
from progdiff.worker.scopes import tensor_of, widened
from progdiff.worker.static.programs import ScriptProgram
from progdiff.worker.static.rewriting import Feed, Rewrite, declare, python_op, tensor_type

#: On the tape, before the name of a variable that is no parameter.
OTHER_STATE = "state "


def batch_label(step: int, batch: int, micro_batch: int = 0) -> str:
    return f"{step} {batch} {micro_batch}"


def add_feed(report: Compared, feed: Feed) -> None:
    first_marks = None
    for name in sorted(feed, key=lambda name: (-np.size(feed[name]), name)):
        if (data := next((known for known in report.data if known.name == f"feed {name}"), None)) is None:
            report.data.append(data := Data(f"feed {name}", INPUT))
        marks = add_data(data, widened(feed[name]), first_marks)
        first_marks = marks if first_marks is None else first_marks
        report.entry_checksum = zlib.crc32(np.ascontiguousarray(feed[name]), report.entry_checksum or 0)


class TapGradients(Rewrite):
    """Shows each gradient just before its update. With `replaces`, the update reads what has been written to it."""

    def __init__(self, program: ScriptProgram, see: Callable[[Held], None], replaces: bool = False) -> None:
        self._see, self._replaces = see, replaces
        self._parameter_of = {op: name for name, op in program.update_of.items()}

    def begin(self, desc: Any) -> None:
        self._dense = {var.name: tensor_type(var) for block in desc.blocks for var in block.vars if tensor_type(var)}

    def _tap(self, parameter: str, tensor: Any) -> tuple[Any]:
        values = [widened(np.array(tensor))]
        self._see(held_array(parameter, values[0], write=values.append))
        return (tensor_of(values[-1].astype(values[0].dtype)) if self._replaces else None,)

    def op(self, op: Op, descs: list[Any], block: Any) -> list[Any]:
        gradients = operands.operand(op, "gradient") if op in self._parameter_of else ()
        if len(gradients) != 1 or gradients[0] not in self._dense:
            return descs
        given, declared = [f"{gradients[0]}@GIVEN"] * self._replaces, self._dense[gradients[0]]
        for name in given:
            declare(block, name, declared.data_type, declared.dims)
            for slot in descs[0].inputs:
                slot.arguments[:] = [name if own == gradients[0] else own for own in slot.arguments]
        return [python_op(partial(self._tap, self._parameter_of[op]), gradients, given), *descs]
