"""Totals for one program: ops by role, communication by ring, persistent memory by kind."""

from collections import Counter
from dataclasses import dataclass

from progdiff.ir import operands
from progdiff.ir.flow import flow_of
from progdiff.ir.gradients import gradients_of
from progdiff.ir.kinds import SYNCS, Kind
from progdiff.ir.names import (
    Origin,
    has_origin,
    is_gradient,
)
from progdiff.ir.program import ROLE_NAMES, Program, derived
from progdiff.ir.schedule import schedules
from progdiff.ir.traffic import messages_of

MEMORY_KINDS = ("parameters", "optimizer state", "accumulators", "snapshots", "other")


@dataclass(frozen=True)
class TrafficRow:
    """Ops of one kind on one ring. `bytes` is for one run of them all; None for syncs and dynamic shapes."""

    ring: int | None
    kind: str
    when: str
    count: int
    bytes: int | None


@derived
def role_counts(program: Program) -> dict[str, Counter[str]]:
    """Live ops by role, then by type."""
    counts: dict[str, Counter[str]] = {name: Counter() for name in ROLE_NAMES}
    by_bits = Counter((op.role, op.type) for op in program.live_ops())
    phases = {op.role: op.phase for op in {op.role: op for op in program.live_ops()}.values()}
    for (role, op_type), count in by_bits.items():
        counts[phases[role]][op_type] += count
    return {name: types for name, types in counts.items() if types}


@derived
def _sizes_by_block(program: Program) -> dict[tuple[int | None, str, int], list[int | None]]:
    flow = flow_of(program)
    sizes: dict[tuple[int | None, str, int], list[int | None]] = {}
    for message in messages_of(program):
        sizes.setdefault((message.ring, message.op.kind.value, message.op.block), []).append(message.bytes)
    for position in flow.of_kind(*SYNCS):
        op = flow.ops[position]
        ring = operands.ring_of(op) if op.kind is Kind.SYNC_COMM else None
        sizes.setdefault((ring, op.kind.value, op.block), []).append(None)
    return sizes


def traffic_table(program: Program, startup: Program | None) -> list[TrafficRow]:
    when = {block: found.description for block, found in schedules(program, startup).items()}
    if program.name == "startup":
        when[0] = "once"
    sizes: dict[tuple[int | None, str, str], list[int | None]] = {}
    for (ring, kind, block), found in _sizes_by_block(program).items():
        sizes.setdefault((ring, kind, when[block]), []).extend(found)
    return [
        TrafficRow(*key, len(found), None if None in found else sum(filter(None, found)))
        for key, found in sizes.items()
    ]


@derived
def state_kinds(program: Program) -> dict[str, str]:
    """What each persistent tensor is for: one of MEMORY_KINDS."""
    flow, gradients = flow_of(program), gradients_of(program)
    kinds = {name: "other" for name in flow.persistent if flow.var(name).dtype and name not in flow.members}
    for position in flow.of_kind(Kind.UPDATE):
        op = flow.ops[position]
        rates = operands.learning_rates(op)
        for name in (*op.input_names, *op.output_names):
            if name in kinds and name not in rates:
                kinds[name] = "optimizer state"
    for name in kinds:
        if name in gradients.parameters:
            kinds[name] = "parameters"
        elif name in gradients.accumulators or is_gradient(name):
            kinds[name] = "accumulators"
        elif has_origin(name, Origin.SNAPSHOT):
            kinds[name] = "snapshots"
    return kinds


def memory_table(program: Program) -> dict[str, int]:
    totals = dict.fromkeys(MEMORY_KINDS, 0)
    for name, kind in state_kinds(program).items():
        totals[kind] += flow_of(program).var(name).bytes or 0
    return totals
