"""Tracing a value that every rank must agree on, like the overflow flag, back to the gradients it sums up."""

from dataclasses import dataclass, field

from progdiff.checks import replicas
from progdiff.checks.context import Context, RankGroup
from progdiff.ir import operands
from progdiff.ir.flow import ENTRY
from progdiff.ir.kinds import Kind


@dataclass
class Summary:
    """How a scalar is made."""

    #: The ops that read gradients for it, each with the rings that their results are then reduced over.
    leaves: dict[int, frozenset[int]] = field(default_factory=dict)
    reductions: list[int] = field(default_factory=list)
    #: Whether part of it comes from another pipeline stage.
    received: bool = False
    #: Whether a constant factor is applied on the way, which may undo a repeated count.
    rescaled: bool = False


def summarise(group: RankGroup, name: str, before: int, leaf: Kind) -> Summary:
    flow, summary = group.flow, Summary()
    seen: set[int] = set()
    pending = [(flow.last_writer(name, before), frozenset[int]())]
    while pending:
        position, rings = pending.pop()
        if position == ENTRY or position in seen:
            continue
        seen.add(position)
        op = flow.ops[position]
        if op.kind is leaf:
            summary.leaves[position] = rings
        elif op.kind is Kind.RECV:
            summary.received = True
        elif op.phase == "optimize" or op.kind is not Kind.GRADIENT:
            if op.kind is Kind.ALL_REDUCE:
                summary.reductions.append(position)
                rings |= {operands.ring_of(op)}
            summary.rescaled |= op.kind in (Kind.SCALE, Kind.DIVIDE)
            pending += [(supplier, rings) for supplier in flow.suppliers(position)]
    return summary


def covers_different_gradients(context: Context, rings: dict[RankGroup, frozenset[int]]) -> bool:
    """Whether a scalar reduced over these rings takes in every rank that holds other gradients."""
    for group, own in rings.items():
        needed = set(group.split_rings)
        needed |= {
            operands.ring_of(group.flow.ops[at])
            for at in group.gradients.carried
            if group.flow.ops[at].kind is not Kind.ALL_REDUCE
        }
        if (needed or group.is_stage) and not own:
            return False
    # Replicas already agree, so their gradient rings count as joined.
    with_replicas = {
        group: own
        | {operands.ring_of(group.flow.ops[at]) for at in group.gradients.carried if _is_usual_all_reduce(group, at)}
        for group, own in rings.items()
    }
    differ = (
        any(group.split_rings for group in rings) or len({frozenset(group.gradients.updated) for group in rings}) > 1
    )
    return not differ or replicas.are_joined(context, dict(with_replicas))


def _is_usual_all_reduce(group: RankGroup, position: int) -> bool:
    return group.flow.ops[position].kind is Kind.ALL_REDUCE and replicas.usual_reduction_count(group.main) > 0
