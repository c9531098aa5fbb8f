"""Stage 3: say how each pair differs, and give every difference its cause."""

from collections.abc import Iterator
from functools import cache

from progdiff.diff.attributes import AttributeView
from progdiff.diff.causes import Causes
from progdiff.diff.declarations import OF_THE_VALUE, Declarations
from progdiff.diff.fingerprint import Side
from progdiff.diff.inputs import InputComparer
from progdiff.diff.order import reordered
from progdiff.diff.pairing import UNPAIRED, Pairing, aligned
from progdiff.diff.result import Change, Entry, ProgramDiff
from progdiff.ir.program import LOSS, Op


def classify(pairing: Pairing, view: AttributeView, causes: Causes) -> ProgramDiff:
    return _Classifier(pairing, view, causes).run()


def _role_text(op: Op) -> str:
    return op.phase + ("+loss" if (op.role or 0) & LOSS else "")


class _Classifier:
    def __init__(self, pairing: Pairing, view: AttributeView, causes: Causes) -> None:
        self.pairing, self.a, self.b, self.view, self.causes = pairing, pairing.a, pairing.b, view, causes
        self.result = ProgramDiff(self.a.program, self.b.program, [])
        self.declarations = Declarations(pairing, self.result)
        self.declarations.compare_state()
        # Fleet orders some collectives and syncs by parameter name, so a rename rearranges them harmlessly.
        keeps_names = not self.result.renamed_parameters
        self.inputs = InputComparer(pairing, causes, with_markers=keeps_names)
        self.out_of_order = reordered(pairing, with_exchanges=keeps_names)
        self._move = cache(self._move_between)

    def run(self) -> ProgramDiff:
        """Entries follow B's order, with each removed op after the pair that it follows in A."""
        pairing, ops_a, ops_b = self.pairing, self.a.flow.ops, self.b.flow.ops
        removed_after: dict[int, list[Entry]] = {}
        last = UNPAIRED
        for in_a, in_b in enumerate(pairing.op_in_b):
            if in_b != UNPAIRED:
                last = in_b
            elif in_a not in pairing.held_a:
                removed_after.setdefault(last, []).append(self._lone(self.a, in_a))
        groups = {group_b[0]: (group_a, group_b) for group_a, group_b in pairing.groups}
        entries = self.result.entries
        entries += removed_after.get(UNPAIRED, ())
        for in_b, in_a in enumerate(pairing.op_in_a):
            if in_a != UNPAIRED:
                entries.append(self._pair(in_a, in_b))
                entries += removed_after.get(in_b, ())
            elif in_b in groups:
                many_a, many_b = (tuple(ops[at] for at in group) for ops, group in zip((ops_a, ops_b), groups[in_b]))
                status = "fused" if len(many_a) > len(many_b) else "split"
                entries.append(
                    Entry(status, many_a, many_b, self.causes.of_fusion(many_a[0], many_b[0]), matcher="payload")
                )
            elif in_b not in pairing.held_b:
                entries.append(self._lone(self.b, in_b))
        self.result.not_compared = sorted(self.view.not_compared | self.declarations.not_compared)
        return self.result

    def _lone(self, side: Side, position: int) -> Entry:
        op, original = side.flow.ops[position], side.original.get(position)
        cause, purpose = self.causes.of_lone_op(side, position)
        entry = Entry("removed", (op,), ()) if side is self.a else Entry("added", (), (op,))
        entry.cause, entry.purpose = cause, purpose
        entry.original = None if original is None else side.flow.ops[original]
        return entry

    def _pair(self, in_a: int, in_b: int) -> Entry:
        op_a, op_b = self.a.flow.ops[in_a], self.b.flow.ops[in_b]
        entry = Entry("same", (op_a,), (op_b,), matcher=self.pairing.matcher[in_a])
        if self._is_plainly_the_same(in_a, in_b):
            return entry
        changes = [*self._placement(in_a, in_b), *self.inputs.compare(in_a, in_b), *self._own_changes(in_a, in_b)]
        if changes:
            entry.changes = tuple(self.causes.explain(change, in_a, in_b) for change in changes)
            entry.status = "moved" if changes[0].aspect in ("block", "order") else "changed"
            entry.cause = next((change.cause for change in entry.changes if change.cause), None)
        return entry

    def _is_plainly_the_same(self, in_a: int, in_b: int) -> bool:
        """Most pairs are one line of text, with the same variables behind its names."""
        flow_a, flow_b, to_b = self.a.flow, self.b.flow, self.pairing.value_in_b
        op_a, op_b = flow_a.ops[in_a], flow_b.ops[in_b]
        if op_a.outputs is not op_b.outputs or op_a.inputs is not op_b.inputs or op_a.attrs is not op_b.attrs:
            return False
        if op_a.role != op_b.role or not flow_a.writes[in_a] or in_a in self.out_of_order:
            return False
        for value_a, value_b in zip(flow_a.reads[in_a], flow_b.reads[in_b]):
            if to_b[value_a] != value_b:
                return False
        for value_a, value_b in zip(flow_a.writes[in_a], flow_b.writes[in_b]):
            name = flow_a.name[value_a]
            if flow_a.vars.get(name) is not flow_b.vars.get(name) or to_b[self.a.root[value_a]] != self.b.root[value_b]:
                return False
        return not self._move(op_a.block, op_b.block)

    def _move_between(self, block_a: int, block_b: int) -> Change | None:
        guards_a, guards_b = self.a.flow.guards[block_a], self.b.flow.guards[block_b]
        if not (guards_a or guards_b) or (
            guards_a
            and guards_b
            and self.pairing.op_in_b[guards_a[-1]] == guards_b[-1]
            and self.a.flow.ops[guards_a[-1]].sub_blocks.index(block_a)
            == self.b.flow.ops[guards_b[-1]].sub_blocks.index(block_b)
        ):
            return None
        where = "into a" if not guards_a else "out of a" if not guards_b else "to another"
        cause = self.causes.of_inserted(self.b, guards_b) or self.causes.of_inserted(self.a, guards_a)
        return Change("block", "block", block_a, block_b, f"moved {where} conditional block", cause)

    def _placement(self, in_a: int, in_b: int) -> Iterator[Change]:
        op_a, op_b = self.a.flow.ops[in_a], self.b.flow.ops[in_b]
        if move := self._move(op_a.block, op_b.block):
            yield move
        elif in_a in self.out_of_order:
            subject, words = self.out_of_order[in_a]
            yield Change("order", subject, op_a.index, op_b.index, words)

    def _own_changes(self, in_a: int, in_b: int) -> Iterator[Change]:
        flow_a, flow_b = self.a.flow, self.b.flow
        op_a, op_b = flow_a.ops[in_a], flow_b.ops[in_b]
        if op_a.type != op_b.type:
            yield Change("type", "type", op_a.type, op_b.type, f"was {op_a.type}")
        lacks_role = op_a.role_inferred or op_b.role_inferred or None in (op_a.role, op_b.role)
        if lacks_role and not self.view.across_formats:
            if (roles := [op.attrs.get("op_role") for op in (op_a, op_b)])[0] != roles[1]:
                yield Change("attribute", "op_role", roles[0], roles[1], "attribute op_role differs")
        elif op_a.role != op_b.role and not lacks_role:
            before, after = _role_text(op_a), _role_text(op_b)
            subject = "loss" if op_a.phase == op_b.phase else "phase"
            yield Change("role", subject, op_a.role, op_b.role, f"role {before} → {after}")
        if self.a.settings[in_a] != self.b.settings[in_b]:
            for name, before, after in self.view.differences(op_a, op_b):
                yield Change("attribute", name, before, after, f"attribute {name} differs")
        written = aligned(flow_a.write_slots[in_a], flow_a.writes[in_a], flow_b.write_slots[in_b], flow_b.writes[in_b])
        if self.pairing.has_unordered_list(in_a):
            written = self.inputs.outputs_by_input(in_a, in_b, written)
        stops_a, stops_b = op_a.attrs.get("stop_gradient"), op_b.attrs.get("stop_gradient")
        if stops_a != stops_b and ((stops_a and stops_b) or not self.view.across_formats):
            self.declarations.note(next(iter(op_b.output_names), op_b.type), ("stop_gradient", stops_a, stops_b))
        seen: set[str] = set()
        for value_a, value_b in written:
            name = flow_b.name[value_b]
            for difference in self.declarations.differences(flow_a.var(flow_a.name[value_a]), flow_b.var(name)):
                what, old, new = difference
                if what not in OF_THE_VALUE:
                    self.declarations.note(name, difference)
                elif what not in seen:
                    seen.add(what)
                    words = "output shape differs" if what == "shape" else f"output {what} {old} → {new}"
                    yield Change("variable", what, old, new, words)
