"""All ranks are simulated together: no exchange may, through others, wait for itself."""

from collections import Counter
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

from progdiff.analysis.ranks import Place
from progdiff.checks.context import Context
from progdiff.checks.exchanges import was_outrun
from progdiff.checks.findings import ERROR
from progdiff.checks.rule import ONE_RANK, Fault, Reports, Rule
from progdiff.ir import operands
from progdiff.ir.flow import flow_of
from progdiff.ir.kinds import COMMUNICATION, MARKERS, TRANSFERS, Kind
from progdiff.ir.program import Op, Program, derived
from progdiff.ir.traffic import phase_order, runs_by_role

CYCLE = Fault(
    ERROR,
    "Ranks wait for each other in a cycle: {cycle}",
    "The job hangs.",
    "Put the exchanges in the same order on every rank; of two ranks that swap data, one must receive first.",
)
_MEETINGS = COMMUNICATION | {Kind.COMM_INIT}


@derived
def _waits(program: Program) -> list[tuple[Op, list[int]]]:
    """Each exchange, with the earlier ones that must finish before this rank reaches it."""
    ops = program.blocks[0].ops if len(program.blocks) == 1 else flow_of(program).ops
    if runs_by_role(program):
        ops = sorted(ops, key=phase_order)
    meetings: list[tuple[Op, list[int]]] = []
    blocked_on: list[int] = []
    last_on_ring: dict[int, int] = {}
    in_flight: dict[str, int] = {}
    for op in ops:
        if op.kind in TRANSFERS and op.attrs.get("with_previous") and meetings:
            # The transfers of a batch start together.
            meetings.append((op, meetings[-1][1]))
            blocked_on = [*blocked_on, len(meetings) - 1]
        elif op.kind in _MEETINGS:
            ring = operands.ring_of(op)
            meetings.append((op, [*blocked_on, *([last_on_ring[ring]] if ring in last_on_ring else [])]))
            last_on_ring[ring] = len(meetings) - 1
            if operands.is_asynchronous(op):
                in_flight.update(dict.fromkeys(op.output_names, last_on_ring[ring]))
            else:
                blocked_on = [last_on_ring[ring]]
        elif op.kind is Kind.SYNC_COMM:
            if (ring := operands.ring_of(op)) in last_on_ring:
                blocked_on = _latest_per_ring(meetings, [*blocked_on, last_on_ring[ring]])
        elif (
            in_flight
            and op.kind not in MARKERS
            and (awaited := [in_flight.pop(name) for name in op.input_names if name in in_flight])
        ):
            blocked_on = _latest_per_ring(meetings, blocked_on + awaited)
    return meetings


def _latest_per_ring(meetings: list[tuple[Op, list[int]]], indices: list[int]) -> list[int]:
    return list({operands.ring_of(meetings[index][0]): index for index in sorted(indices)}.values())


def _simulate(context: Context, programs: dict[int, Program]) -> Reports:
    graph: dict[object, set[object]] = {}
    #: For each "this waits for that", the rank that waits and the op where it does.
    waiting: dict[tuple[object, object], tuple[Place, Place]] = {}
    numbers: dict[object, int] = {}
    for rank, program in programs.items():
        turns: Counter[object] = Counter()
        nodes: list[object] = []
        meetings = _waits(program)
        rings = {operands.ring_of(op) for op, _ in meetings}
        communicators = {ring: context.communicators.of(rank, ring) for ring in rings}
        ids = {
            ring: numbers.setdefault(communicator or (rank, ring), len(numbers))
            for ring, communicator in communicators.items()
        }
        for op, earlier in meetings:
            ring = operands.ring_of(op)
            channel: tuple[object, ...] = (ids[ring], op.kind is Kind.COMM_INIT)
            if op.kind in TRANSFERS:
                communicator, peer = communicators[ring], operands.peer_of(op) or 0
                other = communicator.members[peer] if communicator and 0 <= peer < len(communicator.members) else None
                channel = (ids[ring], "from", rank, other) if op.kind is Kind.SEND else (ids[ring], "from", other, rank)
            turns[channel] += 1
            nodes.append((*channel, turns[channel]))
            for index in earlier:
                if nodes[index] not in graph.setdefault(nodes[-1], set()):
                    graph[nodes[-1]].add(nodes[index])
                    waiting[nodes[-1], nodes[index]] = (
                        Place(rank, program.name, meetings[index][0]),
                        Place(rank, program.name, op),
                    )
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        cycle = error.args[1]
        edges = [waiting[later, earlier] for earlier, later in pairwise(cycle)]
        # Each rank is stuck at the first of its consecutive ops in the cycle.
        stuck = sorted(
            (edge[0] for at, edge in enumerate(edges) if edges[at - 1][0].rank != edge[0].rank),
            key=lambda place: place.rank,
        )
        steps = [f"rank {place.rank} in {place.op.type} on ring {operands.ring_of(place.op)}" for place in stuck]
        variable = next((name for place in stuck for name in place.op.input_names + place.op.output_names), None)
        yield CYCLE.at([*stuck, *(edge[1] for edge in edges)], variable, cycle=", ".join(steps[:6]))


def check(context: Context) -> Reports:
    for programs in (context.startups, context.mains):
        if len(programs) == 1:
            if any(op.kind in _MEETINGS for program in programs.values() for op in program.live_ops()):
                yield ONE_RANK
        elif len(context.groups) != 1 or context.groups[0].is_stage:
            # Ranks that run one program of collectives cannot disagree about their order.
            yield from _simulate(context, programs)


RULE = Rule("wait-cycle", check, is_refuted=was_outrun)
