"""The state that the matchers build up: which ops and which values of two programs are the same."""

from collections.abc import Iterator, Sequence

from progdiff.diff.fingerprint import Side
from progdiff.ir.flow import ENTRY
from progdiff.ir.kinds import UNORDERED, Kind

UNPAIRED = -1


def by_slot(slots: Sequence[str], values: Sequence[int]) -> dict[str, list[int]]:
    grouped: dict[str, list[int]] = {}
    for slot, value in zip(slots, values):
        grouped.setdefault(slot, []).append(value)
    return grouped


def aligned(
    slots_a: Sequence[str], values_a: Sequence[int], slots_b: Sequence[str], values_b: Sequence[int]
) -> Iterator[tuple[int, int]]:
    """The values that stand in the same place in two ops."""
    if slots_a == slots_b or (len(values_a) == len(values_b) == 1):
        return zip(values_a, values_b)
    in_a, in_b = by_slot(slots_a, values_a), by_slot(slots_b, values_b)
    return (pair for slot in in_a.keys() & in_b.keys() for pair in zip(in_a[slot], in_b[slot]))


class Pairing:
    def __init__(self, a: Side, b: Side) -> None:
        self.a, self.b = a, b
        self.op_in_b = [UNPAIRED] * len(a.flow.ops)
        self.op_in_a = [UNPAIRED] * len(b.flow.ops)
        self.value_in_b = [UNPAIRED] * len(a.flow.name)
        self.value_in_a = [UNPAIRED] * len(b.flow.name)
        #: Which matcher made each pair, by position in A.
        self.matcher: dict[int, str] = {}
        #: Many ops paired with one, or with fewer.
        self.groups: list[tuple[list[int], list[int]]] = []
        #: Ops that are in a group, or wait for the matcher that makes groups.
        self.held_a: set[int] = set()
        self.held_b: set[int] = set()

    def mirrored(self) -> "Pairing":
        other = Pairing(self.b, self.a)
        other.op_in_a, other.op_in_b = self.op_in_b, self.op_in_a
        other.value_in_a, other.value_in_b = self.value_in_b, self.value_in_a
        other.matcher = {self.op_in_b[position]: name for position, name in self.matcher.items()}
        other.groups = [(in_b, in_a) for in_a, in_b in self.groups]
        other.held_a, other.held_b = self.held_b, self.held_a
        return other

    def is_free_a(self, position: int) -> bool:
        return self.op_in_b[position] == UNPAIRED and position not in self.held_a

    def is_free_b(self, position: int) -> bool:
        return self.op_in_a[position] == UNPAIRED and position not in self.held_b

    def bind(self, value_a: int, value_b: int) -> None:
        if self.value_in_b[value_a] == UNPAIRED and self.value_in_a[value_b] == UNPAIRED:
            self.value_in_b[value_a], self.value_in_a[value_b] = value_b, value_a

    def bind_names(self, names: dict[str, str]) -> None:
        entry_a, entry_b = self.a.flow.entry, self.b.flow.entry
        for name_a, name_b in names.items():
            if name_a in entry_a and name_b in entry_b:
                self.bind(entry_a[name_a], entry_b[name_b])

    def names(self) -> dict[str, str]:
        """B's name for each of A's inputs and persistent variables that has a counterpart."""
        bound = ((name, self.value_in_b[value]) for name, value in self.a.flow.entry.items())
        return {name: self.b.flow.name[value] for name, value in bound if value != UNPAIRED}

    def link(self, in_a: int, in_b: int, matcher: str, learn: bool = True) -> None:
        """Pair two ops and what they write. With `learn`, also the variables they use in the same place."""
        a, b = self.a, self.b
        self.op_in_b[in_a], self.op_in_a[in_b], self.matcher[in_a] = in_b, in_a, matcher
        for value_a, value_b in aligned(
            a.flow.write_slots[in_a], a.flow.writes[in_a], b.flow.write_slots[in_b], b.flow.writes[in_b]
        ):
            self.bind(value_a, value_b)
        if learn and not self.has_unordered_list(in_a):
            for value_a, value_b in aligned(
                a.anchor_slots[in_a], a.anchors[in_a], b.anchor_slots[in_b], b.anchors[in_b]
            ):
                if a.flow.producer[value_a] == b.flow.producer[value_b] == ENTRY and self._alike(value_a, value_b):
                    self.bind(value_a, value_b)

    def has_unordered_list(self, in_a: int) -> bool:
        op = self.a.flow.ops[in_a]
        return op.kind is Kind.SYNC_COMM or (op.kind in UNORDERED and max(map(len, op.inputs.values()), default=0) > 1)

    def _alike(self, value_a: int, value_b: int) -> bool:
        name_a, name_b = self.a.flow.name[value_a], self.b.flow.name[value_b]
        is_parameter_a, is_parameter_b = name_a in self.a.parameters, name_b in self.b.parameters
        # A shard or an inference program may not say which variables are parameters.
        return is_parameter_a == is_parameter_b or self.a.flow.var(name_a).shape == self.b.flow.var(name_b).shape
