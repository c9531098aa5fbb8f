"""Stage 3: say how each pair differs, and give every difference its cause."""

from bisect import bisect_left
from collections.abc import Iterator

from progdiff.diff.attributes import AttributeView
from progdiff.diff.causes import Causes
from progdiff.diff.fingerprint import Side
from progdiff.diff.inputs import InputComparer
from progdiff.diff.pairing import UNPAIRED, Pairing, aligned
from progdiff.diff.result import Change, Entry, ProgramDiff, VarChange
from progdiff.ir import operands
from progdiff.ir.catalogue import plain_name
from progdiff.ir.inventory import state_kinds
from progdiff.ir.kinds import COMMUNICATION, Kind
from progdiff.ir.program import LOSS, Op, Var

_VAR_PROPERTIES = ("dtype", "shape", "persistable")


def classify(pairing: Pairing, view: AttributeView, causes: Causes) -> ProgramDiff:
    return _Classifier(pairing, view, causes).run()


def _var_differences(a: Var, b: Var) -> Iterator[tuple[str, object, object]]:
    if a.dtype and b.dtype and (a.dtype != b.dtype or a.shape != b.shape or a.persistable != b.persistable):
        for name in _VAR_PROPERTIES:
            if getattr(a, name) != getattr(b, name):
                yield name, getattr(a, name), getattr(b, name)


def _role_text(op: Op) -> str:
    return op.phase + ("+loss" if (op.role or 0) & LOSS else "")


class _Classifier:
    def __init__(self, pairing: Pairing, view: AttributeView, causes: Causes) -> None:
        self.pairing, self.a, self.b, self.view, self.causes = pairing, pairing.a, pairing.b, view, causes
        self.inputs = InputComparer(pairing, causes)
        self.result = ProgramDiff(self.a.program, self.b.program, [])
        self._compare_variables()
        # Fleet orders some collectives by parameter name, so a rename reorders them harmlessly.
        self.out_of_order = set() if self.result.renamed_parameters else self._reordered_communication()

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
        changes = [*self._placement(in_a, in_b), *self.inputs.compare(in_a, in_b), *self._own_changes(in_a, in_b)]
        if changes:
            entry.changes = tuple(self.causes.explain(change, in_a, in_b) for change in changes)
            entry.status = "moved" if changes[0].aspect in ("block", "order") else "changed"
            entry.cause = next((change.cause for change in entry.changes if change.cause), None)
        return entry

    def _placement(self, in_a: int, in_b: int) -> Iterator[Change]:
        op_a, op_b = self.a.flow.ops[in_a], self.b.flow.ops[in_b]
        if op_a.block or op_b.block:
            guards_a, guards_b = self.a.flow.guards_of(in_a), self.b.flow.guards_of(in_b)
            stays = (
                guards_a
                and guards_b
                and self.pairing.op_in_b[guards_a[-1]] == guards_b[-1]
                and self.a.flow.ops[guards_a[-1]].sub_blocks.index(op_a.block)
                == self.b.flow.ops[guards_b[-1]].sub_blocks.index(op_b.block)
            )
            if not stays:
                where = "into a" if not guards_a else "out of a" if not guards_b else "to another"
                cause = self.causes.of_inserted(self.b, guards_b) or self.causes.of_inserted(self.a, guards_a)
                yield Change("block", "block", op_a.block, op_b.block, f"moved {where} conditional block", cause)
                return
        if in_a in self.out_of_order:
            yield Change("order", "ring", op_a.index, op_b.index, "takes another turn on its ring")

    def _own_changes(self, in_a: int, in_b: int) -> Iterator[Change]:
        flow_a, flow_b = self.a.flow, self.b.flow
        op_a, op_b = flow_a.ops[in_a], flow_b.ops[in_b]
        if op_a.type != op_b.type and (op_a.kind in COMMUNICATION or plain_name(op_a.type) == plain_name(op_b.type)):
            yield Change("type", "type", op_a.type, op_b.type, f"was {op_a.type}")
        if op_a.role != op_b.role and not (op_a.role_inferred or op_b.role_inferred or None in (op_a.role, op_b.role)):
            before, after = _role_text(op_a), _role_text(op_b)
            subject = "loss" if op_a.phase == op_b.phase else "phase"
            yield Change("role", subject, op_a.role, op_b.role, f"role {before} → {after}")
        if self.a.settings[in_a] != self.b.settings[in_b]:
            for name, before, after in self.view.differences(op_a, op_b):
                yield Change("attribute", name, before, after, f"attribute {name} differs")
        seen: set[str] = set()
        for value_a, value_b in aligned(
            flow_a.write_slots[in_a], flow_a.writes[in_a], flow_b.write_slots[in_b], flow_b.writes[in_b]
        ):
            for name, old, new in _var_differences(flow_a.var(flow_a.name[value_a]), flow_b.var(flow_b.name[value_b])):
                if name not in seen and not self.pairing.has_unordered_list(in_a):
                    seen.add(name)
                    yield Change(
                        "variable",
                        name,
                        old,
                        new,
                        f"output {name} differs" if name == "shape" else f"output {name} {old} → {new}",
                    )

    def _compare_variables(self) -> None:
        a, b = self.a, self.b
        names = self.pairing.names()
        taken = set(names.values())
        unused = {
            name: name for name in a.flow.persistent if name in b.flow.vars and name not in names and name not in taken
        }
        for name_a, name_b in sorted((names | unused).items()):
            for difference in _var_differences(a.flow.var(name_a), b.flow.var(name_b)):
                self.result.var_changes.append(VarChange(name_b, *difference))
            if name_a == name_b or "%" in (name_a[:1], name_b[:1]):
                continue
            if name_a in a.parameters or name_b in b.parameters:
                self.result.renamed_parameters[name_a] = name_b
            elif state_kinds(a.program).get(name_a) == "optimizer state":
                self.result.renamed_state[name_a] = name_b

    def _reordered_communication(self) -> set[int]:
        """The fewest ops of A whose moving explains any change of order on a ring."""
        flow, to_b = self.a.flow, self.pairing.op_in_b
        rings: dict[tuple[int, ...], list[int]] = {}
        for position in flow.of_kind(Kind.SYNC_COMM, *COMMUNICATION):
            if to_b[position] != UNPAIRED:
                op_a, op_b = flow.ops[position], self.b.flow.ops[to_b[position]]
                queue = (operands.ring_of(op_a), operands.ring_of(op_b), op_a.block, op_b.block)
                rings.setdefault(queue, []).append(position)
        moved: set[int] = set()
        for positions in rings.values():
            kept = set(longest_increasing([to_b[position] for position in positions]))
            moved.update(position for at, position in enumerate(positions) if at not in kept)
        return moved


def longest_increasing(numbers: list[int]) -> list[int]:
    """The indices of a longest increasing subsequence."""
    tails: list[int] = []
    tail_indices: list[int] = []
    previous = []
    for at, number in enumerate(numbers):
        length = bisect_left(tails, number)
        previous.append(tail_indices[length - 1] if length else -1)
        tails[length : length + 1], tail_indices[length : length + 1] = [number], [at]
    chain, at = [], tail_indices[-1] if tail_indices else -1
    while at != -1:
        chain.append(at)
        at = previous[at]
    return chain[::-1]
