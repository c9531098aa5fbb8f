"""Dataflow: the live ops in execution order, and which write each read sees.

Ops are referred to by *position* in that order. A *value* is one version of a variable: what one op
wrote, or what the variable held when the step began (an entry value).
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from itertools import repeat

from progdiff.ir.kinds import CONTROL, MARKERS, Kind
from progdiff.ir.names import (
    NO_VARIABLE,
)
from progdiff.ir.operands import conditions, constant_value, data_inputs, result, second_input
from progdiff.ir.program import Op, Program, Slots, Var, derived, variables

ENTRY = -1
_UNDECLARED = Var("")


class Flow:
    def __init__(self, program: Program) -> None:
        self.vars = variables(program)
        self.ops: list[Op] = []
        #: For each live block, the positions of the control ops around it, outermost first.
        self.guards: dict[int, tuple[int, ...]] = {}
        self.reads: list[list[int]] = []
        self.read_slots: list[tuple[str, ...]] = []
        self.writes: list[list[int]] = []
        self.write_slots: list[tuple[str, ...]] = []
        self.name: list[str] = []
        self.producer: list[int] = []
        self.entry: dict[str, int] = {}
        self.writers: dict[str, list[int]] = {}
        #: Each fused buffer's members, which alias parts of it.
        self.members: dict[str, tuple[str, ...]] = {}
        self.buffer_of: dict[str, str] = {}
        self.persistent = {name for name, var in self.vars.items() if var.persistable}
        self._lists_are_summaries = program.traits.lists_block_operands
        self._order(program, 0, ())
        self._connect()

    def _order(self, program: Program, block: int, guards: tuple[int, ...]) -> None:
        self.guards[block] = guards
        for op in program.blocks[block].ops:
            position = len(self.ops)
            self.ops.append(op)
            for inner in op.sub_blocks:
                if inner not in self.guards and inner < len(program.blocks):
                    self._order(program, inner, (*guards, position))

    def _effects(self, op: Op) -> tuple[Slots, Slots]:
        if op.kind in CONTROL and self._lists_are_summaries:
            return {"Cond": conditions(op)}, {}
        if op.kind is Kind.DECLARE:
            return op.outputs, {}
        if op.kind in MARKERS and set(op.output_names) <= set(op.input_names):
            return op.inputs, {}
        if op.kind is Kind.COALESCE:
            for buffer in result(op, "buffer"):
                self.members[buffer] = result(op, "members")
                self.buffer_of.update(dict.fromkeys(self.members[buffer], buffer))
        return op.inputs, op.outputs

    def _connect(self) -> None:
        current: dict[str, int] = {}
        value_names, producers, persistent, entry = self.name, self.producer, self.persistent, self.entry
        writers, layouts = self.writers, dict[tuple[str, ...], tuple[str, ...]]()
        special = CONTROL | MARKERS | {Kind.DECLARE, Kind.COALESCE}
        for position, op in enumerate(self.ops):
            inputs, outputs = self._effects(op) if op.kind in special else (op.inputs, op.outputs)
            values, slots = [], []
            for slot in inputs:
                for name in inputs[slot]:
                    if name not in current:
                        current[name] = self.entry_value(name)
                    values.append(current[name])
                    slots.append(slot)
            self.reads.append(values)
            layout = tuple(slots)
            self.read_slots.append(layouts[layout] if layout in layouts else layouts.setdefault(layout, layout))
            values, slots = [], []
            for slot in outputs:
                for name in outputs[slot]:
                    if name in writers:
                        writers[name].append(position)
                    elif name == NO_VARIABLE:
                        continue
                    else:
                        writers[name] = [position]
                        if name in persistent and name not in entry:
                            self.entry_value(name)
                    value = current[name] = len(value_names)
                    value_names.append(name)
                    producers.append(position)
                    values.append(value)
                    slots.append(slot)
            self.writes.append(values)
            layout = tuple(slots)
            self.write_slots.append(layouts[layout] if layout in layouts else layouts.setdefault(layout, layout))

    def entry_value(self, name: str) -> int:
        if name not in self.entry:
            self.entry[name] = len(self.name)
            self.name.append(name)
            self.producer.append(ENTRY)
        return self.entry[name]

    @cached_property
    def position(self) -> dict[Op, int]:
        return {op: position for position, op in enumerate(self.ops)}

    @cached_property
    def consumers(self) -> dict[int, list[int]]:
        """The positions that read each value."""
        found: dict[int, list[int]] = {}
        for position, values in enumerate(self.reads):
            for value in values:
                found.setdefault(value, []).append(position)
        return found

    @cached_property
    def _by_kind(self) -> dict[Kind, list[int]]:
        found: defaultdict[Kind, list[int]] = defaultdict(list)
        for position, op in enumerate(self.ops):
            found[op.kind].append(position)
        return found

    def of_kind(self, *kinds: Kind) -> list[int]:
        return sorted([position for kind in kinds for position in self._by_kind.get(kind, ())])

    def var(self, name: str) -> Var:
        return self.vars.get(name, _UNDECLARED)

    def declarations(self) -> Iterator[Var]:
        """The variable of each value."""
        return map(self.vars.get, self.name, repeat(_UNDECLARED))

    def guards_of(self, position: int) -> tuple[int, ...]:
        return self.guards[self.ops[position].block]

    def last_writer(self, name: str, before: int) -> int:
        writers = self.writers.get(name)
        if not writers:
            return ENTRY
        at = bisect_left(writers, before)
        return writers[at - 1] if at else ENTRY

    def users(self, position: int, most: int | None = None) -> list[int]:
        """The positions that read anything this op writes."""
        return [user for value in self.writes[position][:most] for user in self.consumers.get(value, ())[:most]][:most]

    def suppliers(self, position: int) -> Iterator[int]:
        return (self.producer[value] for value in self.reads[position] if self.producer[value] != ENTRY)

    def with_members(self, names: tuple[str, ...]) -> list[str]:
        """These names and whatever they alias as fused buffers."""
        return [alias for name in names for alias in (name, *self.members.get(name, ()))]

    def constant(self, name: str | None, before: int) -> float | None:
        """The number that a variable certainly holds just before a position."""
        writer = ENTRY if name is None else self.last_writer(name, before)
        return None if writer == ENTRY else self.filled_value(writer)

    def filled_value(self, position: int) -> float | None:
        """The number that an op fills its output with, whether it is an attribute or a constant operand."""
        op = self.ops[position]
        if op.kind is Kind.FILL and (supplied := second_input(op)) is not None:
            writer = self.last_writer(supplied, position)
            return None if writer == ENTRY else constant_value(self.ops[writer])
        return constant_value(op)

    def scale_factor(self, position: int) -> float | None:
        op = self.ops[position]
        if (tensor := second_input(op)) is not None:
            return self.constant(tensor, position)
        factor = op.attrs.get("scale")
        return float(factor) if isinstance(factor, (int, float)) else None

    def works_in_place(self, position: int) -> bool:
        op = self.ops[position]
        return any(name in op.output_names for name in data_inputs(op))


@derived
def flow_of(program: Program) -> Flow:
    return Flow(program)
