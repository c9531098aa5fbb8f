"""The variables and ops of one stretch of an eager script, and their form in a trace file."""

import json
from collections.abc import Iterable
from itertools import count
from math import isfinite
from typing import Any

import numpy as np
import paddle

from progdiff.ir.kinds import COMMUNICATION
from progdiff.ir.names import differentiated
from progdiff.ir.program import Op, Slots, Var
from progdiff.readers.trace import FLAGS, FORMAT, VERSION
from progdiff.worker.ops.tensors import dtype_name

_LONGEST_LIST = 64


def plain_value(value: Any) -> Any:
    """As JSON has it, and the same in every run."""
    if isinstance(value, (np.generic, np.ndarray)):
        value = value.tolist() if value.size <= _LONGEST_LIST else f"{value.size} values"
    if isinstance(value, (list, tuple)):
        return [plain_value(item) for item in value]
    if isinstance(value, float) and not isfinite(value):
        return str(value)
    if isinstance(value, (bool, int, float, str, type(None))):
        return value
    if isinstance(value, (paddle.dtype, paddle.framework.core.VarDesc.VarType)):
        return dtype_name(value)
    return getattr(value, "name", None) if hasattr(value, "__members__") else type(value).__name__


class Tape:
    def __init__(self) -> None:
        self.vars: dict[str, Var] = {}
        self.ops: list[Op] = []
        #: The ops that say which tensors live in which buffer. They hold from the start.
        self.declarations: list[Op] = []
        #: Whether the ops act on whole semi-automatic tensors, and Paddle moves the parts out of sight.
        self.is_global_view = False
        self._numbers = count()

    def number(self) -> int:
        return next(self._numbers)

    def declare(self, like: Any, name: str | None = None, **flags: Any) -> str:
        """`like` is a tensor or a variable."""
        name = name or f"%{self.number()}"
        dtype = like.dtype if isinstance(like, Var) else dtype_name(like.dtype)
        self.vars.setdefault(name, Var(name, dtype, tuple(map(int, like.shape or ())), **flags))
        return name

    def add(self, op: str, inputs: Slots, outputs: Slots, attrs: dict[str, Any], role: int, stack: Iterable[str]) -> Op:
        attrs = {name: plain_value(value) for name, value in attrs.items()}
        self.ops.append(Op(f"pd_op.{op}", inputs, outputs, attrs, role, callstack=tuple(stack)))
        return self.ops[-1]

    def drop_idle_tail(self) -> None:
        """What follows the last op that communicates or changes state prepares the next batch, or logs."""
        while self.ops and self.ops[-1].kind not in COMMUNICATION:
            if any(self.vars[name].persistable for name in self.ops[-1].output_names if name in self.vars):
                return
            self.ops.pop()

    def _renamed(self, name: str, prefix: str) -> str:
        """The prefix goes before state, and before the gradients of parameters."""
        var = self.vars.get(differentiated(name))
        return prefix + name if var and var.persistable else name

    def _described(self, op: Op, prefix: str, stacks: dict[tuple[str, ...], int]) -> dict[str, Any]:
        described: dict[str, Any] = {
            "type": op.type,
            "role": op.role,
            "inputs": op.inputs,
            "outputs": op.outputs,
            "attrs": op.attrs,
        }
        described["callstack"] = stacks.setdefault(op.callstack, len(stacks))
        if op.layer is not None:
            described["layer"] = op.layer
        if op.wrapper:
            described["wrapper"] = op.wrapper
        for key in ("inputs", "outputs") if prefix else ():
            described[key] = {
                slot: [self._renamed(name, prefix) for name in names] for slot, names in described[key].items()
            }
        return described

    def as_text(self, prefix: str, end: int | None = None, partial: str | None = None) -> str:
        ops = [*self.declarations, *self.ops[:end]]
        used = {name for op in ops for name in (*op.input_names, *op.output_names)}
        variables = (
            {"name": self._renamed(var.name, prefix), "dtype": var.dtype, "shape": var.shape}
            | {f: True for f in FLAGS if getattr(var, f)}
            for var in self.vars.values()
            if var.name in used
        )
        stacks: dict[tuple[str, ...], int] = {}
        described = [self._described(op, prefix, stacks) for op in ops]
        head = {"format": FORMAT, "version": VERSION, "partial": partial, "global_view": self.is_global_view}
        lists = (",\n".join(map(json.dumps, items)) for items in (stacks, variables, described))
        return json.dumps(head)[:-1] + ',\n"callstacks": [\n{}\n],\n"vars": [\n{}\n],\n"ops": [\n{}\n]}}\n'.format(
            *lists
        )
