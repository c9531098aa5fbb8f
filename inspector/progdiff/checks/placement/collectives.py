"""The transfer functions of collectives."""

from msgspec.structs import replace

from progdiff.checks.placement.frame import Frame
from progdiff.checks.placement.values import (
    BATCH,
    OWNED,
    PARTIAL,
    REPLICATED,
    ROUTED,
    SHARDED,
    SPLIT,
    VARYING,
    Doubt,
    Gradient,
    Placement,
    Slip,
    Summary,
    Tensor,
    Term,
    Value,
    placed,
)
from progdiff.ir import operands
from progdiff.ir.kinds import REDUCTIONS, Kind
from progdiff.ir.program import Op

_AFTER_REDUCTION = {Kind.ALL_REDUCE: REPLICATED, Kind.REDUCE: OWNED, Kind.REDUCE_SCATTER: BATCH}
_UNPAIRED = Doubt("an all-to-all takes its samples to other ranks for good", is_total=True)


def _moved(op: Op, held: Placement) -> Placement | Slip:
    """For the collectives that only move values."""
    if op.kind is Kind.BROADCAST:
        return Slip.ONE_PART_KEPT if held is PARTIAL else REPLICATED
    if held is PARTIAL:
        return PARTIAL if op.kind is Kind.SPLIT_INPUT and not op.spec.on_last_dimension else Slip.PARTIAL_USED
    if op.kind is Kind.SPLIT_INPUT:
        return held if not op.spec.on_last_dimension else BATCH if op.attrs.get("axis") == 0 else SPLIT
    if op.kind is Kind.ALL_TO_ALL:
        return BATCH if held is ROUTED else ROUTED
    return REPLICATED if op.kind in (Kind.ALL_GATHER, Kind.SPLIT_LOSS, Kind.FUSED_COLLECTIVE) else held


def _reduce_tensor(frame: Frame, position: int, value: Tensor, axis: int) -> Tensor:
    op, held, size = frame.flow.ops[position], value.places[axis], frame.mesh.axes[axis].size
    reduction, slip = operands.reduction_of(op), None
    if held is PARTIAL:
        slip = Slip.NOT_A_SUM if reduction != "sum" and not (reduction == "avg" and value.is_pooled) else None
        if value.overcount is not None and not slip:
            value = replace(value, flaw=value.flaw or frame.flaw(Slip.ADDED_ON_EACH_RANK, value.overcount, position))
    elif held is REPLICATED:
        slip = Slip.SUMMED_AGAIN if reduction == "sum" and value.has_weights and value.has_data else None
    elif value.has_weights and value.has_data and not value.is_pooled and held is not VARYING:
        slip = Slip.SHARDS_SUMMED
    elif held is BATCH:
        weight = value.weight and value.weight * (size if reduction == "sum" and not value.has_weights else 1)
        value = replace(value, pooled_over=value.pooled_over | {axis}, weight=weight)
    flaw = frame.flaw(slip, position) if slip and not (value.doubt and value.doubt.is_total) else None
    after = _AFTER_REDUCTION[op.kind]
    places = placed(value.places, axis, VARYING if after is OWNED else after)
    return replace(value, places=places, flaw=value.flaw or flaw, constant=None, overcount=None, is_split_on_last=False)


def _on_tensor(frame: Frame, position: int, value: Tensor, axes: tuple[int, ...]) -> Tensor:
    op = frame.flow.ops[position]
    if value.parameter and op.kind is Kind.ALL_GATHER:
        return replace(value, places=tuple(REPLICATED if at in axes else own for at, own in enumerate(value.places)))
    if value.parameter and op.kind is not Kind.SPLIT_INPUT:
        return value  # shards lend each other their parameters, and LocalSGD averages them
    if op.kind is Kind.BROADCAST and op.phase == "forward" and value.constant is not None:
        value = replace(
            value, places=frame.batch, constant=None, has_data=True
        )  # it was only room for the root's batch
    if op.kind in REDUCTIONS and PARTIAL in value.places and all(value.places[axis] is not PARTIAL for axis in axes):
        return replace(value, missed=(*value.missed, position))
    for axis in axes:
        if op.kind in REDUCTIONS:
            value = _reduce_tensor(frame, position, value, axis)
            continue
        held, is_activation = value.places[axis], value.has_data and value.has_weights
        found = _moved(op, held)
        if op.kind is Kind.ALL_GATHER and held is REPLICATED and is_activation and op.phase == "forward":
            found = Slip.COPIES_GATHERED
        elif (
            op.kind is Kind.ALL_GATHER
            and held is BATCH
            and op.phase == "backward"
            and frame.group.main.dialect == "pir"
        ):
            value = replace(value, gathered=value.gathered * frame.mesh.axes[axis].size)
        elif op.kind is Kind.ALL_TO_ALL and not (is_activation and frame.uses[axis].is_routing_paired):
            found, value = BATCH, replace(value, doubt=_UNPAIRED if is_activation else value.doubt)
        if isinstance(found, Slip):
            shown = (value.origin, position) if found is Slip.PARTIAL_USED else (position,)
            is_known = not (value.doubt and value.doubt.is_total)
            value = replace(value, flaw=value.flaw or (frame.flaw(found, *shown) if is_known else None))
            found = frame.batch[axis]
        value = replace(value, places=placed(value.places, axis, found), is_split_on_last=found is SPLIT)
    return value


def _is_root_of_both(frame: Frame, first: int | None, second: int) -> bool:
    """An owner may accumulate over several reduces. Each other rank's own program shows whether it starts from zero."""

    def is_root(rank: int, op: Op) -> bool:
        found, root = frame.context.communicators.of(rank, operands.ring_of(op)), operands.root_of(op) or 0
        return op.kind is Kind.REDUCE and found is not None and found.members[root : root + 1] == (rank,)

    ops = frame.flow.ops
    return first is not None and all(is_root(rank, ops[at]) for rank in frame.group.ranks for at in (first, second))


def _reduce_term(frame: Frame, position: int, term: Term, axis: int) -> Term | Slip:
    op, held, size = frame.flow.ops[position], term.places[axis], frame.mesh.axes[axis].size
    reduction = operands.reduction_of(op)
    if reduction not in ("sum", "avg") and held is not REPLICATED:
        return Slip.NOT_A_SUM
    if held is OWNED and not _is_root_of_both(frame, term.reduced_to, position):
        return Slip.SUMMED_AGAIN
    if held in SHARDED and not (term.seed and not term.owner and frame.flow.var(op.input_names[0]).elements == 1):
        return Slip.SPLIT_WEIGHTS_SUMMED if term.owner and held is SPLIT else Slip.SHARDS_SUMMED
    factor = (1 if held in (PARTIAL, OWNED) else size) / (1 if reduction == "sum" else size)
    return replace(
        term,
        places=placed(term.places, axis, _AFTER_REDUCTION[op.kind]),
        factor=term.factor and term.factor * factor,
        repeated=position if held is REPLICATED and term.repeated is None else term.repeated,
        reduced_to=position if op.kind is Kind.REDUCE else term.reduced_to,
    )


def _move_term(frame: Frame, position: int, term: Term, axis: int) -> Term | Slip:
    op, held = frame.flow.ops[position], term.places[axis]
    if op.kind is Kind.BROADCAST and held is OWNED and term.reduced_to is not None:
        if operands.root_of(op) != operands.root_of(frame.flow.ops[term.reduced_to]):
            return Slip.WRONG_ROOT
        term = replace(term, reduced_to=None)
    if op.kind is Kind.ALL_TO_ALL and not frame.uses[axis].is_routing_paired:
        return replace(term, doubt=_UNPAIRED)
    found = _moved(op, held)
    if isinstance(found, Slip):
        return Slip.PARTIAL_GRADIENT_USED if found is Slip.PARTIAL_USED else found
    return replace(term, places=placed(term.places, axis, found))


def _on_term(frame: Frame, position: int, term: Term, axes: tuple[int, ...]) -> Term:
    op = frame.flow.ops[position]
    for axis in axes:
        found = (_reduce_term if op.kind in REDUCTIONS else _move_term)(frame, position, term, axis)
        if isinstance(found, Slip):
            shown = (
                (position, term.reduced_to or -1)
                if found is not Slip.PARTIAL_GRADIENT_USED
                else (term.origin, position)
            )
            flaw = (
                None
                if term.doubt and term.doubt.is_total
                else frame.flaw(found, *shown, is_of_parameter=bool(term.owner))
            )
            found = replace(term, flaw=term.flaw or flaw, places=placed(term.places, axis, REPLICATED))
        term = found
    crosses = op.kind is Kind.ALL_REDUCE and operands.ring_of(op) in frame.mesh.across_stages
    return replace(
        term, trail=(*term.trail, position) if term.owner else (), crosses_stages=term.crosses_stages or crosses
    )


def owned(value: Value, axes: tuple[int, ...]) -> Value:
    """A member of a scattered buffer that has come to one rank whole."""

    def term_of(term: Term) -> Term:
        places = (OWNED if axis in axes and place is BATCH else place for axis, place in enumerate(term.places))
        return replace(term, places=tuple(places))

    return Gradient(tuple(map(term_of, value.terms))) if isinstance(value, Gradient) else value


def communicate(frame: Frame, position: int, value: Value, axes: tuple[int, ...]) -> Value:
    if isinstance(value, list):
        return [communicate(frame, position, member, axes) for member in value]
    if isinstance(value, Tensor):
        return _on_tensor(frame, position, value, axes)
    if isinstance(value, Gradient):
        return Gradient(tuple(_on_term(frame, position, term, axes) for term in value.terms))
    if value.root is not None and frame.flow.ops[value.root].spec.is_norm:  # the ranks' norms are combined afterwards
        frame.outcome.norms.pop(value.root, None)
    if value.root is not None or frame.flow.ops[position].kind is not Kind.ALL_REDUCE:
        return replace(value, is_incomplete=True)
    return Summary(
        tuple(part._replace(reductions=(*part.reductions, position)) for part in value.parts), None, value.is_incomplete
    )
