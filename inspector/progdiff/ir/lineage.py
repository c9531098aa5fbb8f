"""Which tensor each value really is, behind casts, collectives and recomputation."""

from bisect import bisect_left
from dataclasses import dataclass, field

from progdiff.ir.catalogue import is_namespaced
from progdiff.ir.flow import ENTRY, Flow, flow_of
from progdiff.ir.kinds import CARRIERS, COMMUNICATION, CONTROL, MARKERS, Kind
from progdiff.ir.names import (
    base_name,
    before_recompute,
    is_borrowed,
    is_recomputed,
)
from progdiff.ir.operands import carried_input, data_inputs, data_outputs, dropout_seed
from progdiff.ir.program import BACKWARD, Op, Program, derived

_NEVER_RECOMPUTED = COMMUNICATION | MARKERS | CONTROL | {Kind.GRADIENT, Kind.COALESCE, Kind.DEPEND, Kind.DECLARE}
_MOST_TWINS = 32
PLACEMENT_ATTRS = frozenset(
    {
        "op_role",
        "op_role_var",
        "op_namescope",
        "op_device",
        "fwd_recompute_id",
        "bwd_recompute_id",
        "stop_gradient",
        "struct_name",
        "origin_id",
        "chunk_id",
        "seed",
        "fix_seed",
    }
)


@dataclass
class Lineage:
    #: For each value, the value it stands for. Every version of a persistent variable stands for its entry value.
    root: list[int]
    #: For each recomputed op, the position of the forward op that it repeats.
    original: dict[int, int] = field(default_factory=dict)


@derived
def lineage_of(program: Program) -> Lineage:
    return _Tracer(flow_of(program)).trace()


def _settings(op: Op) -> dict[str, object]:
    return {name: value for name, value in op.attrs.items() if name not in PLACEMENT_ATTRS}


class _Tracer:
    def __init__(self, flow: Flow) -> None:
        self.flow = flow
        # Sharding receives other ranks' parameters under new names, and never mentions the real ones.
        self.stand_ins = {name: flow.entry_value(base_name(name)) for name in flow.writers if is_borrowed(name)}
        self.lineage = Lineage(list(range(len(flow.name))))
        self.forward: dict[tuple[object, ...], list[int]] = {}
        #: For a value that is made of constants alone, a label that all values made in the same way share.
        self.constants: dict[int, str] = {}
        self._labels: dict[tuple[object, ...], str] = {}
        self.repeated: set[int] = set()

    def trace(self) -> Lineage:
        flow, root = self.flow, self.lineage.root
        names, persistent, stand_ins = flow.name, flow.persistent, self.stand_ins
        for position, op in enumerate(flow.ops):
            writes = flow.writes[position]
            original = self._find_original(position, op) if self._may_be_repeated(op) else None
            if original is not None:
                self._record_copy(position, original)
            elif op.kind in CARRIERS or (op.kind is Kind.SCALE and flow.works_in_place(position)):
                seen = {names[value]: value for value in flow.reads[position]}
                for value in writes:
                    source = carried_input(op, names[value])
                    if source in seen:
                        root[value] = root[seen[source]]
            for value in writes:
                name = names[value]
                if name in persistent:
                    root[value] = flow.entry[name]
                elif name in stand_ins:
                    root[value] = stand_ins[name]
        return self.lineage

    @staticmethod
    def _may_be_repeated(op: Op) -> bool:
        if op.kind in _NEVER_RECOMPUTED and op.kind is not Kind.FUSED_COLLECTIVE:
            # A split layer's forward collective is recomputed with the rest of its segment.
            return (
                op.kind in (Kind.ALL_REDUCE, Kind.ALL_GATHER)
                and not is_namespaced(op.type)
                and data_inputs(op) != data_outputs(op)
            )
        return op.role is None or not op.role & 0xFE

    def _find_original(self, position: int, op: Op) -> int | None:
        flow, root = self.flow, self.lineage.root
        writes, reads = flow.writes[position], flow.reads[position]
        if not writes:
            return None
        if not reads:
            if op.kind is Kind.CONSTANT:
                self.constants[writes[0]] = repr(_settings(op))
            elif op.kind is Kind.RANDOM and is_recomputed(flow.name[writes[0]]):
                writer = flow.last_writer(before_recompute(flow.name[writes[0]]), position)
                return None if writer == ENTRY else writer
            return None
        if op.spec.is_random:
            # A copy that lost its seed is still a copy, and the checks need to find it.
            reads = [value for value in reads if flow.name[value] not in dropout_seed(op)]
        key = (op.type, *[self.constants.get(root[value], root[value]) for value in reads])
        name = flow.name[writes[-1]]
        if not ((op.role or 0) & BACKWARD or is_recomputed(name)):
            self.forward.setdefault(key, []).append(position)
            if not op.spec.is_random and all(root[value] in self.constants for value in reads):
                # Every layer may build the same mask. What reads it shows which layer's a copy is.
                label = self._labels.setdefault((*key, repr(_settings(op))), str(position))
                self.constants |= {value: f"{label}.{at}" for at, value in enumerate(writes)}
            return None
        twins = self.forward.get(key)
        if not twins:
            return None
        settings = _settings(op)
        plain = before_recompute(name)
        namesake = flow.last_writer(plain, position)
        if len(twins) > _MOST_TWINS:
            at = bisect_left(twins, namesake)
            twins = twins[at : at + 1] + twins[:_MOST_TWINS]
        twins = [twin for twin in twins if _settings(flow.ops[twin]) == settings]
        return min(
            twins, key=lambda twin: (flow.name[flow.writes[twin][-1]] != plain, twin in self.repeated), default=None
        )

    def _record_copy(self, position: int, original: int) -> None:
        flow, lineage = self.flow, self.lineage
        lineage.original[position] = original
        self.repeated.add(original)
        for value, first in zip(flow.writes[position], flow.writes[original]):
            lineage.root[value] = lineage.root[first]
        for value, first in zip(flow.reads[position], flow.reads[original]):
            supplier, first_supplier = flow.producer[value], flow.producer[first]
            repeats_an_input = (
                ENTRY not in (supplier, first_supplier)
                and supplier != first_supplier
                and (not flow.reads[supplier] or first in self.constants)
                and flow.ops[supplier].type == flow.ops[first_supplier].type
            )
            if repeats_an_input and flow.name[value] not in self.stand_ins:
                self._record_copy(supplier, first_supplier)
