"""Whether two paired ops read the same things, and if not, what came between."""

from collections.abc import Iterable, Iterator
from functools import cache, cached_property

from progdiff.diff.causes import Causes
from progdiff.diff.fingerprint import Side
from progdiff.diff.pairing import UNPAIRED, Pairing, by_slot
from progdiff.diff.result import Change
from progdiff.ir.catalogue import plain_name
from progdiff.ir.flow import ENTRY
from progdiff.ir.kinds import CONTROL, MARKERS, UNORDERED, Kind
from progdiff.ir.names import NO_VARIABLE, is_borrowed
from progdiff.ir.program import Op

#: How many of the ops that overwrote an operand are looked at for the cause of its change.
_SUPPLIERS_WEIGHED = 16


class _Versions:
    """One side's values, as versions of what ops overwrite in place."""

    def __init__(self, side: Side, partners: list[int]) -> None:
        self._flow, self._partners = side.flow, partners
        self._lone = [position for position, partner in enumerate(partners) if partner == UNPAIRED]
        self._read_by_name = cache(self._names_read)
        self._inserted: dict[int, tuple[int, ...]] = {}

    def _names_read(self, position: int) -> dict[str, int]:
        return {self._flow.name[read]: read for read in reversed(self._flow.reads[position])}

    def _earlier(self, value: int) -> int | None:
        """The version that the op overwrote to make this one."""
        producer = self._flow.producer[value]
        return None if producer == ENTRY else self._read_by_name(producer).get(self._flow.name[value])

    def _walked_back(self, positions: Iterable[int]) -> list[int]:
        """Earlier versions have lower numbers, so one pass does for all."""
        flow, found = self._flow, list(range(len(self._flow.name)))
        for position in positions:
            for value in flow.writes[position]:
                if (earlier := self._earlier(value)) is not None:
                    found[value] = found[earlier]
                elif flow.name[value] in flow.persistent:
                    found[value] = flow.entry[flow.name[value]]
        return found

    @cached_property
    def settled(self) -> list[int]:
        """Each value before any in-place ops that only this side has: they leave the reader's wiring as it was."""
        return self._walked_back(self._lone)

    @cached_property
    def first(self) -> list[int]:
        return self._walked_back(range(len(self._flow.ops)))

    def inserted(self, value: int) -> tuple[int, ...]:
        """The ops that only this side has and that wrote a value, the one that made it first."""
        unknown: list[int] = []
        version: int | None = value
        while version is not None and version not in self._inserted:
            unknown.append(version)
            version = self._earlier(version)
        found = () if version is None else self._inserted[version]
        for version in reversed(unknown):
            producer = self._flow.producer[version]
            if producer != ENTRY and self._partners[producer] == UNPAIRED and len(found) < _SUPPLIERS_WEIGHED:
                found = (*found, producer)
            self._inserted[version] = found
        return found


def _gaps(op: Op) -> list[tuple[str, int]]:
    return [
        (slot, at)
        for slot, names in op.outputs.items()
        if NO_VARIABLE in names
        for at, name in enumerate(names)
        if name == NO_VARIABLE
    ]


class InputComparer:
    def __init__(self, pairing: Pairing, causes: Causes, with_markers: bool) -> None:
        self.pairing, self.a, self.b, self.causes = pairing, pairing.a, pairing.b, causes
        self._with_markers = with_markers
        self._versions = {self.a: _Versions(self.a, pairing.op_in_b), self.b: _Versions(self.b, pairing.op_in_a)}

    def compare(self, in_a: int, in_b: int) -> list[Change]:
        flow_a, flow_b, to_b = self.a.flow, self.b.flow, self.pairing.value_in_b
        op, changes = flow_a.ops[in_a], list[Change]()
        if op.kind in MARKERS:
            return list(self._compare_names(op, flow_b.ops[in_b])) if self._with_markers else []
        same_slots = flow_a.read_slots[in_a] == flow_b.read_slots[in_b]
        if not (same_slots and [to_b[value] for value in flow_a.reads[in_a]] == flow_b.reads[in_b]):
            slots_a = by_slot(flow_a.read_slots[in_a], flow_a.reads[in_a])
            slots_b = by_slot(flow_b.read_slots[in_b], flow_b.reads[in_b])
            if not same_slots and [slot.lower() for slot in slots_a] == [slot.lower() for slot in slots_b]:
                slots_a = dict(zip(slots_b, slots_a.values()))  # releases spell a slot X or x
            for slot in sorted(slots_a.keys() | slots_b.keys()):
                values_a, values_b = slots_a.get(slot, []), slots_b.get(slot, [])
                if [to_b[value] for value in values_a] != values_b and (
                    change := self._compare_slot(slot, values_a, values_b, op.kind not in UNORDERED)
                ):
                    changes.append(change)
        if op.kind in CONTROL and self.a.program.traits.lists_block_operands and not changes:
            changes += self._compare_names(op, flow_b.ops[in_b])
        elif not self.pairing.has_unordered_list(in_a):
            changes += self._compare_targets(in_a, in_b, zip(flow_a.writes[in_a], flow_b.writes[in_b]))
        elif not changes:
            changes += self._compare_rows(in_a, in_b)
        return changes

    @cached_property
    def _names_in_b(self) -> dict[str, set[str]]:
        found: dict[str, set[str]] = {}
        for name, value in zip(self.a.flow.name, self.pairing.value_in_b):
            if value != UNPAIRED:
                found.setdefault(name, set()).add(self.b.flow.name[value])
        return found

    def _compare_names(self, op_a: Op, op_b: Op) -> Iterator[Change]:
        """Syncs and branches only name variables, and the executor orders them by those names."""
        known_a, known_b, in_b = self.a.flow.writers, self.b.flow.writers, self._names_in_b
        for aspect, slots_a, slots_b in (("input", op_a.inputs, op_b.inputs), ("output", op_a.outputs, op_b.outputs)):
            for slot in sorted(slots_a.keys() | slots_b.keys()):
                names_a, names_b = set(slots_a.get(slot, ())), set(slots_b.get(slot, ()))
                # What only one side computes is a difference already. Scopes have generated names, and no value.
                lost = [name for name in names_a if name in in_b and in_b[name].isdisjoint(names_b)]
                gained = (names_b & self._paired_in_b).difference(*(in_b.get(name, ()) for name in names_a))
                idle_a, idle_b = names_a.difference(known_a).difference(in_b), names_b.difference(known_b)
                if lost or gained or len(idle_a) != len(idle_b - self._paired_in_b):
                    before, after = (", ".join(sorted(names)[:3]) or None for names in (lost, gained))
                    yield Change(aspect, slot, before, after, "names other variables")
                    return

    @cached_property
    def _paired_in_b(self) -> set[str]:
        return set[str]().union(*self._names_in_b.values())

    def _rows(self, side: Side, position: int) -> list[tuple[int, ...]]:
        """An op on lists works on their first items together, then on their second, and so on."""
        flow = side.flow
        lists = sorted(by_slot(flow.read_slots[position], flow.reads[position]).items())
        length = max((len(values) for _, values in lists), default=0)
        return list(zip(*(values for _, values in lists if len(values) == length)))

    def outputs_by_input(self, in_a: int, in_b: int, aligned: Iterable[tuple[int, int]]) -> Iterator[tuple[int, int]]:
        """The outputs that belong together, where the input lists may be in another order."""
        flow_a, flow_b, to_b = self.a.flow, self.b.flow, self.pairing.value_in_b
        settled_a, settled_b = self._versions[self.a].settled, self._versions[self.b].settled
        rows_a, rows_b = self._rows(self.a, in_a), self._rows(self.b, in_b)
        expected = [to_b[settled_a[row[0]]] for row in rows_a]
        place_in_b = {settled_b[row[0]]: at for at, row in enumerate(rows_b)}
        if expected == [settled_b[row[0]] for row in rows_b]:
            yield from aligned
            return
        slots_b = by_slot(flow_b.write_slots[in_b], flow_b.writes[in_b])
        for slot, values_a in by_slot(flow_a.write_slots[in_a], flow_a.writes[in_a]).items():
            values_b = slots_b.get(slot, [])
            if (len(values_a), len(values_b)) == (len(rows_a), len(rows_b)):
                yield from (
                    (own, values_b[place_in_b[key]]) for own, key in zip(values_a, expected) if key in place_in_b
                )
            elif len(values_a) == len(values_b) == 1:
                yield values_a[0], values_b[0]

    def _compare_rows(self, in_a: int, in_b: int) -> Iterator[Change]:
        to_b, flow_a, flow_b = self.pairing.value_in_b, self.a.flow, self.b.flow
        settled_a, settled_b = self._versions[self.a].settled, self._versions[self.b].settled
        rows_a = sorted([to_b[settled_a[value]] for value in row] for row in self._rows(self.a, in_a))
        if rows_a != sorted([settled_b[value] for value in row] for row in self._rows(self.b, in_b)):
            yield Change("input", "inputs", None, None, "pairs the items of its lists differently")
        else:
            written = self.outputs_by_input(in_a, in_b, zip(flow_a.writes[in_a], flow_b.writes[in_b]))
            yield from self._compare_targets(in_a, in_b, written)

    def _compare_targets(self, in_a: int, in_b: int, written: Iterable[tuple[int, int]]) -> Iterator[Change]:
        """Writing to another persistent variable, or to other outputs, is a change too."""
        a, b = self.a, self.b
        slots_a, slots_b = a.flow.write_slots[in_a], b.flow.write_slots[in_b]
        if len(slots_a) != len(slots_b):
            yield Change("output", "outputs", len(slots_a), len(slots_b), "has another number of outputs")
            return
        has_other_slots = slots_a != slots_b and [*map(str.lower, slots_a)] != [*map(str.lower, slots_b)]
        if has_other_slots or (len(slots_a) and _gaps(a.flow.ops[in_a]) != _gaps(b.flow.ops[in_b])):
            yield Change("output", "outputs", ", ".join(slots_a[:4]), ", ".join(slots_b[:4]), "has other outputs")
            return
        for value_a, value_b in written:
            name_a, name_b = a.flow.name[value_a], b.flow.name[value_b]
            if name_a in a.flow.persistent and name_b in b.flow.persistent:
                is_other = self.pairing.value_in_b[a.root[value_a]] != b.root[value_b]
            else:
                is_other = (name_a in a.flow.buffer_of) != (name_b in b.flow.buffer_of) and self._has_same_buffers
            if is_other:
                yield Change("output", "outputs", name_a, name_b, "writes to another variable")
                return

    @cached_property
    def _has_same_buffers(self) -> bool:
        return len(self.a.flow.buffer_of) == len(self.b.flow.buffer_of)

    def _compare_slot(self, slot: str, values_a: list[int], values_b: list[int], ordered: bool) -> Change | None:
        a, b, to_b = self.a, self.b, self.pairing.value_in_b
        of_a, of_b = self._versions[a], self._versions[b]
        settled_a, settled_b = [of_a.settled[value] for value in values_a], [of_b.settled[value] for value in values_b]
        expected = [to_b[value] for value in settled_a]
        if expected == settled_b or (not ordered and sorted(expected) == sorted(settled_b)):
            return None
        found, wanted = set(settled_b), set(expected)
        lost = [value for value, settled in zip(values_a, expected) if settled not in found]
        gained = [value for value, settled in zip(values_b, settled_b) if settled not in wanted]
        before = ", ".join(a.flow.name[value] for value in (lost or values_a)[:3]) or None
        after = ", ".join(b.flow.name[value] for value in (gained or values_b)[:3]) or None
        for side, values, verb in ((b, gained, "reads"), (a, lost, "no longer reads")):
            if inserted := [at for value in values[:3] for at in self._versions[side].inserted(value)]:
                words = f"{verb} {_describe(side, inserted[0])}"
                if not (values_a and values_b) and side.flow.ops[inserted[0]].kind is not Kind.SEED:
                    words = f"{'gains' if values_b else 'loses'} the input {slot}"
                return Change("input", slot, before, after, words, self.causes.of_inserted(side, inserted))
        same_storage = lost and gained and to_b[of_a.first[lost[0]]] == of_b.first[gained[0]]
        if same_storage:
            return Change("input", slot, before, after, "reads its input before or after other writes to it")
        words = (
            f"gains the input {slot}"
            if not values_a
            else f"loses the input {slot}"
            if not values_b
            else "input rewired"
        )
        return Change("input", slot, before, after, words)


def _describe(side: Side, position: int) -> str:
    flow = side.flow
    op = flow.ops[position]
    if position in side.original:
        return "a recomputed value"
    if any(is_borrowed(name) for name in op.output_names):
        return "a parameter borrowed from another rank"
    if op.kind in (Kind.ADD, Kind.CONSTANT) and any(name in flow.persistent for name in op.output_names):
        return "an accumulator"
    return {Kind.CAST: "a cast", Kind.SEED: "a seed"}.get(op.kind) or f"the result of {plain_name(op.type)}"
