"""Whether two paired ops read the same things, and if not, what came between."""

from collections.abc import Iterator

from progdiff.diff.causes import Causes
from progdiff.diff.fingerprint import Side
from progdiff.diff.pairing import UNPAIRED, Pairing, by_slot
from progdiff.diff.result import Change
from progdiff.ir.catalogue import plain_name
from progdiff.ir.flow import ENTRY
from progdiff.ir.kinds import MARKERS, UNORDERED, Kind
from progdiff.ir.names import (
    is_borrowed,
)


class InputComparer:
    def __init__(self, pairing: Pairing, causes: Causes) -> None:
        self.pairing, self.a, self.b, self.causes = pairing, pairing.a, pairing.b, causes

    def _settled(self, side: Side, value: int, skip_paired: bool = False) -> int:
        """The value before any in-place ops that only this side has: they leave the reader's wiring as it was."""
        flow = side.flow
        partners = self.pairing.op_in_b if side is self.a else self.pairing.op_in_a
        while (producer := flow.producer[value]) != ENTRY and (skip_paired or partners[producer] == UNPAIRED):
            name = flow.name[value]
            earlier = next((read for read in flow.reads[producer] if flow.name[read] == name), None)
            if earlier is None:
                return flow.entry[name] if name in flow.persistent else value
            value = earlier
        return value

    def compare(self, in_a: int, in_b: int) -> Iterator[Change]:
        flow_a, flow_b, to_b = self.a.flow, self.b.flow, self.pairing.value_in_b
        op = flow_a.ops[in_a]
        same_slots = flow_a.read_slots[in_a] == flow_b.read_slots[in_b]
        if op.kind not in MARKERS and not (
            same_slots and [to_b[value] for value in flow_a.reads[in_a]] == flow_b.reads[in_b]
        ):
            slots_a = by_slot(flow_a.read_slots[in_a], flow_a.reads[in_a])
            slots_b = by_slot(flow_b.read_slots[in_b], flow_b.reads[in_b])
            if len(slots_a) == len(slots_b) == 1:
                slots_a = dict(zip(slots_b, slots_a.values()))  # releases spell the only slot X or x
            for slot in sorted(slots_a.keys() | slots_b.keys()):
                ordered = op.kind not in UNORDERED and not op.sub_blocks
                if change := self._compare_slot(slot, slots_a.get(slot, []), slots_b.get(slot, []), ordered):
                    yield change
        if op.kind not in MARKERS and not self.pairing.has_unordered_list(in_a):
            yield from self._compare_targets(in_a, in_b)

    def _compare_targets(self, in_a: int, in_b: int) -> Iterator[Change]:
        """Writing to another persistent variable, or to more or fewer outputs, is a change too."""
        a, b = self.a, self.b
        writes_a, writes_b = a.flow.writes[in_a], b.flow.writes[in_b]
        if len(writes_a) != len(writes_b):
            yield Change("output", "outputs", len(writes_a), len(writes_b), "has another number of outputs")
            return
        for value_a, value_b in zip(writes_a, writes_b):
            name_a, name_b = a.flow.name[value_a], b.flow.name[value_b]
            both_persist = name_a in a.flow.persistent and name_b in b.flow.persistent
            if both_persist and self.pairing.value_in_b[a.root[value_a]] != b.root[value_b]:
                yield Change("output", "outputs", name_a, name_b, "writes to another variable")
                return

    def _compare_slot(self, slot: str, values_a: list[int], values_b: list[int], ordered: bool) -> Change | None:
        a, b, to_b = self.a, self.b, self.pairing.value_in_b
        settled_a = [self._settled(a, value) for value in values_a]
        settled_b = [self._settled(b, value) for value in values_b]
        expected = [to_b[value] for value in settled_a]
        if expected == settled_b or (not ordered and sorted(expected) == sorted(settled_b)):
            return None
        found, wanted = set(settled_b), set(expected)
        lost = [value for value, settled in zip(values_a, expected) if settled not in found]
        gained = [value for value, settled in zip(values_b, settled_b) if settled not in wanted]
        before = ", ".join(a.flow.name[value] for value in (lost or values_a)[:3]) or None
        after = ", ".join(b.flow.name[value] for value in (gained or values_b)[:3]) or None
        for side, values, verb in ((b, gained, "reads"), (a, lost, "no longer reads")):
            if inserted := self._inserted_suppliers(side, values):
                words = f"{verb} {_describe(side, inserted[0])}"
                if not (values_a and values_b) and side.flow.ops[inserted[0]].kind is not Kind.SEED:
                    words = f"{'gains' if values_b else 'loses'} the input {slot}"
                return Change("input", slot, before, after, words, self.causes.of_inserted(side, inserted))
        same_storage = lost and gained and to_b[self._settled(a, lost[0], True)] == self._settled(b, gained[0], True)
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

    def _inserted_suppliers(self, side: Side, values: list[int]) -> list[int]:
        """The ops that only this side has and that wrote these values, those that made them first."""
        flow = side.flow
        partners = self.pairing.op_in_b if side is self.a else self.pairing.op_in_a
        found: list[int] = []
        for value in values[:3]:
            chain = []
            while (producer := flow.producer[value]) != ENTRY:
                if partners[producer] == UNPAIRED:
                    chain.append(producer)
                earlier = [read for read in flow.reads[producer] if flow.name[read] == flow.name[value]]
                if not earlier:
                    break
                value = earlier[0]
            found += reversed(chain)
        return found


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
