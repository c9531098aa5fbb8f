"""The parameters of the programs that a script trains: their values, and why one might not move."""

from functools import cached_property
from typing import Any

import numpy as np

from progdiff.analysis.assume.splits import split_by_use
from progdiff.ir import operands
from progdiff.ir.flow import flow_of
from progdiff.ir.gradients import gradients_of
from progdiff.ir.kinds import Kind
from progdiff.ir.names import (
    base_name,
)
from progdiff.recording.records import Key
from progdiff.worker.scopes import copy_of, tensor_in, widened
from progdiff.worker.static.programs import ScriptProgram

#: A weight behind one that starts at zero has no gradient at first, and a warm-up starts from a rate of zero.
_UPDATES_NEEDED = 3


class Parameters:
    def __init__(self, program: ScriptProgram, scope: Any, part: int, optimised: set[str] | None) -> None:
        """`part` tells this rank's pieces of split parameters from other ranks'."""
        self.program, self.scope, self._optimised = program, scope, optimised
        self._declared = {found.name: found for found in program.whole.all_parameters()}
        computed = gradients_of(program.ir).computed
        # A shard computes gradients of parameters that it does not keep, and a stage can hold other stages'.
        without_gradient = [
            name
            for name, found in self._declared.items()
            if found.trainable
            and not found.stop_gradient
            and name not in computed
            and (name in program.inputs or not program.is_pipeline)
        ]
        split = split_by_use(program.ir) | {name for name, found in self._declared.items() if found.is_distributed}
        #: The variable that holds each most finely.
        self.sources: dict[Key, str] = {}
        for name in dict.fromkeys([*program.update_of, *without_gradient]):
            masters = operands.operand(program.update_of[name], "master") if name in program.update_of else ()
            self.sources[Key(name, str(part) if name in split else "")] = masters[0] if len(masters) == 1 else name
        self.largest_rate: float | None = None

    def __contains__(self, key: Key) -> bool:
        return key in self.sources

    def values(self) -> dict[Key, Any]:
        tensors = {key: tensor_in(self.scope, name) for key, name in self.sources.items()}
        return {key: widened(copy_of(tensor)) for key, tensor in tensors.items() if tensor is not None}

    @cached_property
    def _leading_to_loss(self) -> set[str]:
        needed = {self.program.loss or ""}
        for op in reversed(flow_of(self.program.ir).ops):
            if op.phase == "forward" and (op.kind is Kind.SEND or not needed.isdisjoint(op.output_names)):
                needed.update(op.input_names)
        return set(map(base_name, needed))

    def _is_zero(self, names: tuple[str, ...]) -> bool:
        tensors = [tensor_in(self.scope, name) for name in names]
        return bool(tensors) and all(tensor is not None and not np.array(tensor).any() for tensor in tensors)

    def why_unmoved(self, key: Key) -> tuple[int, str] | None:
        name, updates = key.name, self.program.updates_made
        update = self.program.update_of.get(name)
        if update is None:
            if name not in self._leading_to_loss:
                return updates, "unused"
            return (
                updates,
                "no gradient" if self._optimised is None else "cut off" if name in self._optimised else "not optimised",
            )
        if updates < _UPDATES_NEEDED:
            return None
        if getattr(self._declared.get(name), "optimize_attr", {}).get("learning_rate") == 0:
            return updates, "own rate is zero"
        if self.largest_rate == 0 or (self.largest_rate is None and self._is_zero(operands.learning_rates(update))):
            return updates, "rate is zero"
        return updates, "zero gradient" if self._is_zero(operands.operand(update, "gradient memory")) else "too small"
