"""Questions that several strategies ask of a program."""

from collections.abc import Iterable

from progdiff.ir import operands
from progdiff.ir.flow import Flow, flow_of
from progdiff.ir.gradients import gradients_of, steps_of_kind
from progdiff.ir.kinds import Kind
from progdiff.ir.program import Program, derived
from progdiff.ir.traffic import rings_of


def updates_of(program: Program, strategy: str) -> list[int]:
    flow = flow_of(program)
    return [at for at in flow.of_kind(Kind.UPDATE) if flow.ops[at].spec.strategy == strategy]


def users_of_state(flow: Flow, names: Iterable[str]) -> list[int]:
    """The ops that write these variables or read their entry values."""
    return [
        position
        for name in names
        for position in (*flow.writers.get(name, ()), *flow.consumers.get(flow.entry.get(name, -1), ()))
    ]


def ring_size(main: Program, startup: Program | None, positions: Iterable[int]) -> int | None:
    """The size of the ring that the first of these ops uses."""
    first = next(iter(positions), None)
    if first is None or startup is None:
        return None
    ring = rings_of(startup).get(operands.ring_of(flow_of(main).ops[first]))
    return ring.size if ring else None


@derived
def scalar_reductions(program: Program) -> list[int]:
    """All-reduces in the optimizer that carry no gradient: an overflow flag or a global norm."""
    flow, carried = flow_of(program), gradients_of(program).carried
    return [
        position
        for position in flow.of_kind(Kind.ALL_REDUCE)
        if flow.ops[position].phase == "optimize"
        and position not in carried
        and all(flow.var(name).elements == 1 for name in flow.ops[position].input_names)
    ]


def accumulation_ops(program: Program, accumulators: Iterable[str]) -> Iterable[tuple[int, str]]:
    """The ops that fill, average and reset these accumulators."""
    flow = flow_of(program)
    purposes = {
        Kind.ADD: "gradients added to accumulators",
        Kind.SCALE: "accumulators averaged",
        Kind.CONSTANT: "accumulators reset",
        Kind.FILL: "accumulators reset",
    }
    branches = gradients_of(program).accumulators
    for name in accumulators:
        later = (
            [step for step in branches[name].steps if step > (branches[name].accumulation or 0)]
            if name in branches
            else []
        )
        for position in (*flow.writers.get(name, ()), *steps_of_kind(flow, later, Kind.SCALE)):
            if purpose := purposes.get(flow.ops[position].kind):
                yield position, purpose
