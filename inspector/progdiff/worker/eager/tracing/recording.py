"""Writes each call on the tape, in terms of variables and with its role."""

import linecache
import sys
from collections.abc import Callable, Sequence
from functools import cache
from types import FrameType
from typing import Any

from progdiff.ir.catalogue import spec_of
from progdiff.ir.kinds import COMMUNICATION, Kind
from progdiff.ir.names import differentiated, is_gradient
from progdiff.ir.program import BACKWARD, FORWARD, OPTIMIZE, Op, Slots
from progdiff.worker.eager.parameters import Parameters
from progdiff.worker.eager.tracing.cells import Cell, Cells
from progdiff.worker.eager.tracing.tape import Tape
from progdiff.worker.eager.tracing.wrappers import current_wrapper
from progdiff.worker.ops.calls import Call
from progdiff.worker.ops.group_calls import group_with_id, spans_sequence
from progdiff.worker.ops.meshes import is_on_several_ranks
from progdiff.worker.ops.tensors import checksum, extent, has_values, tensors_in
from progdiff.worker.source_lines import is_shown

_USER_FRAMES = 3
#: Sees each op, with the tensors of those of its results that exist.
Observer = Callable[[Op, dict[str, Any]], None]


@cache
def _described(path: str, line: int, function: str) -> tuple[str, ...]:
    return f'  File "{path}", line {line}, in {function}', f"    {linecache.getline(path, line).strip()}"


def users_stack() -> tuple[str, ...]:
    frame: FrameType | None = sys._getframe(1)
    lines: tuple[str, ...] = ()
    while frame and len(lines) < 2 * _USER_FRAMES:
        if is_shown(path := frame.f_code.co_filename):
            lines = _described(path, frame.f_lineno, frame.f_code.co_name) + lines
        frame = frame.f_back
    return lines


class Recording:
    def __init__(self, parameters: Parameters, observer: Observer | None = None) -> None:
        self.tape, self.parameters, self.observer = Tape(), parameters, observer
        self.cells = Cells(self.tape, parameters, self.emit)
        self.phase = FORWARD
        #: The role of what is computed from each variable that comes from the backward pass.
        self._roles: dict[str, int] = {}
        #: The variables that come from random numbers and constants alone, and those of them that are random.
        self._made_up: set[str] = set()
        self._drawn: set[str] = set()
        #: The checksums of what the forward pass's dropouts made, by those of what they were given.
        self._draws: dict[int, set[int]] = {}

    def see_batch(self, given: Any) -> None:
        """What a model is called with is a batch, even if the script drew it at random in the middle of a step."""
        for tensor in tensors_in(given):
            if tensor.stop_gradient and (cell := self.cells.known(tensor)) and cell.name in self._drawn:
                self.cells.assign(tensor, Cell(self.tape.declare(tensor, fed=True)))

    def set_phase(self, phase: int) -> None:
        self.phase, self.cells.expects_batch = phase, phase == FORWARD

    def _role_after(self, name: str) -> int:
        var = self.tape.vars.get(differentiated(name))
        is_finished = is_gradient(name) and not name[-1].isdigit() and not name.startswith("%")
        return OPTIMIZE if is_finished and (var is None or var.parameter) else self._roles.get(name, FORWARD)

    def emit(self, op: str, inputs: Slots, outputs: Slots, attrs: Any = None, role: int = 0, stack: Any = None) -> Op:
        given = max((self._role_after(name) for names in inputs.values() for name in names), default=FORWARD)
        is_overlapped = self.phase == BACKWARD and spec_of(op).kind in COMMUNICATION
        role = role or (BACKWARD if is_overlapped else max(self.phase, given))
        added = self.tape.add(op, inputs, outputs, attrs or {}, role, users_stack() if stack is None else stack)
        added.layer, added.wrapper = self.parameters.paths.of(self.parameters.current_layer), current_wrapper()
        if added.kind in COMMUNICATION and spans_sequence(added.attrs.get("ranks")):
            added.attrs["sep"] = True
        if self._made_up.issuperset(added.input_names) and added.kind not in COMMUNICATION | {Kind.UNTRACED}:
            self._made_up.update(added.output_names)
            if added.kind is Kind.RANDOM or not self._drawn.isdisjoint(added.input_names):
                self._drawn.update(added.output_names)
        if given or spec_of(op).forward or is_gradient("".join(added.output_names[:1])):
            kept = (name for name in added.output_names if not getattr(self.tape.vars.get(name), "persistable", True))
            self._roles.update(dict.fromkeys(kept, max(given, BACKWARD)))
        return added

    def mark_as_gradient(self, name: str) -> None:
        """A pipeline stage learns what it has received only when it starts a backward pass from it."""
        while (op := next((op for op in reversed(self.tape.ops) if name in op.output_names), None)) and not op.role:
            op.role = BACKWARD
            name = next(iter(op.input_names), "")

    def _target(self, call: Call, cells: dict[str, list[Cell]], result: Any) -> tuple[str, Cell] | None:
        """The operand that a result was written into. Older ops are handed their results as later arguments."""
        writes_first = call.op.endswith("_") or spec_of(call.op).kind is Kind.UNSCALE
        for slot, operands in reversed(call.operands.items()):
            for operand, cell in zip(operands, cells[slot]) if writes_first or (call.is_legacy and slot != "0") else ():
                if operand is result or (extent(result) is not None and extent(operand) == extent(result)):
                    return slot, cell
        return None

    def _take_stretch_for_buffer(self, stretch: Any, buffer: Any) -> None:
        """Sharding scatters a buffer into this rank's stretch of it, and gathers it from there."""
        inner, outer = extent(stretch), extent(buffer)
        if inner and outer and outer[0] <= inner[0] < outer[1]:
            self.cells.assign(stretch, self.cells.find(buffer))

    def before(self, call: Call, filled: Sequence[Any] = ()) -> Callable[[Any], tuple[Op, dict[str, Any]]]:
        """The function that it returns is to be given the result. It gives the op, and each output's tensor.

        `filled` are the tensors that a collective writes its result into.
        """
        operands = tensors_in(call.operands)
        if self.parameters.are_sliced and len(filled) == len(operands) == 1:
            self._take_stretch_for_buffer(*sorted([*filled, *operands], key=lambda tensor: tensor._numel()))
        if spec_of(call.op).kind is Kind.UPDATE and self.parameters.whole_of(operands[0]) is not operands[0]:
            call.attrs["on_slice"] = True
        rooms = {id(found): self.cells.find(found) for found in filled if has_values(found)}
        self.tape.is_global_view |= any(map(is_on_several_ranks, operands))
        cells = {slot: [self.cells.find(found) for found in given] for slot, given in call.operands.items()}
        inputs = {slot: tuple(map(self.cells.read, given)) for slot, given in call.operands.items()}
        if isinstance(ring := call.attrs.get("ring_id"), int) and ring >= 0 and "ranks" not in call.attrs:
            call.attrs["ranks"] = list(group_with_id(ring).ranks)

        def after(result: Any) -> tuple[Op, dict[str, Any]]:
            outputs: Slots = {}
            made: dict[str, Any] = {}
            written: list[Cell] = []
            for at, part in enumerate(result if isinstance(result, tuple) else (result,)):
                for tensor in tensors_in(part):
                    if target := ("0", rooms[id(tensor)]) if id(tensor) in rooms else self._target(call, cells, tensor):
                        name = self.cells.overwrite(target[1], tensor)
                        self.cells.assign(tensor, target[1])
                        written.append(target[1])
                        if target[0] != "0" and (call.is_legacy or spec_of(call.op).kind is Kind.COPY):
                            inputs.pop(target[0], None)
                    elif has_values(tensor) or tensor.is_dist():
                        name = self.cells.create(tensor, operands)
                    else:
                        continue
                    outputs[str(at)], made[name] = (*outputs.get(str(at), ()), name), tensor
            op = self.emit(call.op, inputs, outputs, call.attrs)
            if op.kind is Kind.DROPOUT and made:
                self._compare_draws(op, operands[0], next(iter(made.values())))
            self.observe(op, made)
            for cell in written:
                self.cells.write_through(cell)
            return op, made

        return after

    def _compare_draws(self, op: Op, given: Any, result: Any) -> None:
        """No op shows whether recompute has restored the generator, but the values do."""
        before, after = checksum(given), checksum(result)
        if self.phase == FORWARD:
            self._draws.setdefault(before, set()).add(after)
        elif after not in self._draws.get(before, {after}):
            op.attrs["draws_anew"] = True

    def observe(self, op: Op, made: dict[str, Any]) -> None:
        if self.observer:
            self.observer(op, made)

    def copy(self, source: str, target: Cell, op: str = "assign") -> Op:
        """`add_` adds to what is there."""
        inputs: Slots = {"0": (source,)} if op == "assign" else {"0": (target.name,), "1": (source,)}
        outputs: Slots = {"0": (self.cells.overwrite(target, self.tape.vars[target.name]),)}
        return self.emit(op, inputs, outputs, role=self.phase if self.phase == BACKWARD else 0)
