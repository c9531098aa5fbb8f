"""Reads AMP's loss scale, and tells from it whether a step's update was skipped."""

from typing import Any

import numpy as np

from progdiff.ir import operands
from progdiff.worker.scopes import number_in, tensor_in
from progdiff.worker.static.programs import ScriptProgram


class LossScale:
    """Make it just before a step, and ask it just after."""

    def __init__(self, program: ScriptProgram, scope: Any) -> None:
        assert program.loss_scaling is not None
        self._op, self._scope = program.loss_scaling, scope
        # With a fixed scale, only the optimizer's count of its steps shows a skip.
        counts = [name for op in program.update_of.values() for name in operands.operand(op, "step count")]
        self._counters = operands.operand(self._op, "bad steps") or counts[:1]
        self.scale, self._counts = self._read()

    def _read(self) -> tuple[float, list[Any]]:
        scale = number_in(self._scope, operands.operand(self._op, "loss scale")[0])
        return scale, [np.array(tensor_in(self._scope, name)).ravel()[0] for name in self._counters]

    def was_skipped(self) -> bool:
        scale, counts = self._read()
        if operands.operand(self._op, "bad steps"):
            return bool(scale < self.scale or counts > self._counts)
        return bool(counts and counts == self._counts)
