"""Collectives, on tensors, on gradients and on summaries of gradients."""

from msgspec.structs import replace

from progdiff.analysis.domain import (
    BATCH,
    DIFFERING,
    OWN_SAMPLES,
    OWNED,
    PARTIAL,
    PARTIALS,
    REPLICATED,
    ROUTED,
    SHARDS,
    SLICED,
    SPLIT,
    UNKNOWN,
    VARYING,
    Excess,
    Gradient,
    Misuse,
    Placement,
    Summary,
    Tensor,
    Term,
    Value,
    placed,
)
from progdiff.analysis.state import State
from progdiff.ir import operands
from progdiff.ir.kinds import REDUCTIONS, Kind
from progdiff.ir.program import Op

_UNPAIRED = "an all-to-all takes its samples to other ranks for good"


def _after_reduction(state: State, op: Op, axis: int) -> Placement:
    if op.kind is Kind.REDUCE_SCATTER:
        return BATCH if state.batch[axis] == BATCH else Placement(SLICED.kind, 0)
    return OWNED if op.kind is Kind.REDUCE else REPLICATED


def _moved(state: State, op: Op, held: Placement) -> Placement | Misuse:
    """For the collectives that only move values."""
    is_identity = op.kind is Kind.SPLIT_INPUT and not op.spec.on_last_dimension
    if held == UNKNOWN or is_identity:
        return held
    if held in PARTIALS.values():
        return Misuse.ONE_PART_KEPT if op.kind is Kind.BROADCAST else Misuse.PARTIAL_USED
    if op.kind is Kind.SPLIT_INPUT:
        rank = len(state.flow.var(op.input_names[0]).shape or ())
        return Placement(SLICED.kind, op.attrs.get("axis", -1) % rank) if rank and held == REPLICATED else UNKNOWN
    if op.kind is Kind.ALL_TO_ALL:
        return BATCH if held == ROUTED else ROUTED if held == BATCH else UNKNOWN
    if op.kind is Kind.BROADCAST and held.bare in SHARDS:
        return UNKNOWN
    return REPLICATED if op.kind is not Kind.BARRIER else held


def _reduce_tensor(state: State, position: int, value: Tensor, axis: int) -> Tensor:
    op, held, size = state.flow.ops[position], value.places[axis], state.mesh.axes[axis].size
    reduction, is_activation = operands.reduction_of(op), value.has_weights and value.has_data
    combines = next((how for how, place in PARTIALS.items() if place == held), None)
    misuse, excess, after = None, 1.0, _after_reduction(state, op, axis)
    if combines in ("sum", "mean") and reduction in ("sum", "avg"):
        excess = (size if combines == "mean" else 1) / (size if reduction == "avg" else 1)
        misuse = None if excess == 1 else Misuse.MEANS_SUMMED if excess > 1 else Misuse.NOT_A_SUM
        if value.overcount is not None and not value.violation:
            value = replace(value, violation=state.violation(Misuse.ADDED_ON_EACH_RANK, value.overcount, position))
    elif combines and combines != reduction:
        misuse = Misuse.NOT_A_SUM
    elif held == REPLICATED and reduction == "sum" and value.has_weights:
        misuse, excess = Misuse.SUMMED_AGAIN, size
    elif held.bare in SHARDS or (held in OWN_SAMPLES and is_activation and not value.is_pooled):
        misuse = Misuse.SHARDS_SUMMED if is_activation else None
        value, after = replace(value, unproven=value.unproven or "the shards of a tensor are added up"), UNKNOWN
    elif held == BATCH:
        weight = value.weight and value.weight * (size if reduction == "sum" and not value.has_weights else 1)
        value = replace(value, pooled_over=value.pooled_over | {axis}, weight=weight)
    elif held == UNKNOWN or (held == VARYING and is_activation):
        value, after = replace(value, unproven=value.unproven or "it depends on a sum of unrelated values"), UNKNOWN
    is_loss = not value.parameter and state.flow.var(op.input_names[0]).elements == 1
    if misuse and excess != 1 and (not is_loss or misuse is Misuse.MEANS_SUMMED):
        earlier = value.excess.factor if value.excess else 1
        value = replace(value, excess=Excess(earlier * excess, None if is_loss else state.violation(misuse, position)))
    elif misuse and excess == 1:
        value = replace(value, violation=value.violation or state.violation(misuse, position))
    return replace(
        value, places=placed(value.places, axis, VARYING if after == OWNED else after), constant=None, overcount=None
    )


def _move_tensor(state: State, position: int, value: Tensor, axis: int) -> Tensor:
    op, held, is_activation = state.flow.ops[position], value.places[axis], value.has_data and value.has_weights
    after = _moved(state, op, held)
    if op.kind is Kind.ALL_GATHER and held == REPLICATED and is_activation and op.phase == "forward":
        after = Misuse.COPIES_GATHERED
    elif (
        op.kind is Kind.ALL_GATHER and held == BATCH and op.phase == "backward" and state.program.traits.is_partitioned
    ):
        value = replace(value, gathered=value.gathered * state.mesh.axes[axis].size)
    elif op.kind is Kind.ALL_TO_ALL and not is_activation:
        after = BATCH
    elif op.kind is Kind.ALL_TO_ALL and not state.uses[axis].is_routing_paired:
        after, value = UNKNOWN, replace(value, unproven=_UNPAIRED)
    elif op.kind is Kind.BROADCAST and held in OWN_SAMPLES and is_activation:
        after = UNKNOWN
    if isinstance(after, Misuse):
        shown = (value.origin, position) if after is Misuse.PARTIAL_USED else (position,)
        value, after = replace(value, violation=value.violation or state.violation(after, *shown)), UNKNOWN
    elif after == UNKNOWN:
        value = replace(
            value, unproven=value.unproven or f"progdiff has no rule for {op.type} on a value that is {held}"
        )
    return replace(value, places=placed(value.places, axis, after))


def _on_tensor(state: State, position: int, value: Tensor, axes: tuple[int, ...]) -> Tensor:
    op = state.flow.ops[position]
    if value.parameter and op.kind is Kind.BROADCAST and not state.is_startup:
        return value  # shards lend each other their parameters
    if op.kind is Kind.BROADCAST and op.phase == "forward" and value.constant is not None and not state.is_startup:
        value = replace(value, places=state.batch, constant=None, has_data=True)  # it was room for the root's batch
    if op.kind in REDUCTIONS and PARTIAL in value.places and all(value.places[axis] != PARTIAL for axis in axes):
        return replace(value, missed=(*value.missed, position))
    for axis in axes:
        value = (_reduce_tensor if op.kind in REDUCTIONS else _move_tensor)(state, position, value, axis)
    return value


def _is_root_of_both(state: State, first: int | None, second: int) -> bool:
    """An owner may accumulate over several reduces. Each other rank's own program shows whether it starts from zero."""

    def is_root(rank: int, op: Op) -> bool:
        ring, root = state.ranks.communicators.of(rank, operands.ring_of(op)), operands.root_of(op) or 0
        return op.kind is Kind.REDUCE and ring is not None and ring.members[root : root + 1] == (rank,)

    ops = state.flow.ops
    return first is not None and all(is_root(rank, ops[at]) for rank in state.group.ranks for at in (first, second))


def _reduce_term(state: State, position: int, term: Term, axis: int) -> Term | Misuse:
    op, held, size = state.flow.ops[position], term.places[axis], state.mesh.axes[axis].size
    reduction = operands.reduction_of(op)
    if held in DIFFERING and term.seed is None and term.source < 0:  # it is no gradient, but was added to one
        return replace(term, places=placed(term.places, axis, REPLICATED), factor=None)
    if reduction not in ("sum", "avg") and held != REPLICATED:
        return Misuse.NOT_A_SUM
    if held == OWNED and not _is_root_of_both(state, term.reduced_to, position):
        return Misuse.SUMMED_AGAIN
    if held in DIFFERING and not (term.seed and not term.owner and state.flow.var(op.input_names[0]).elements == 1):
        return Misuse.SPLIT_WEIGHTS_SUMMED if term.owner and held == SPLIT else Misuse.SHARDS_SUMMED
    factor = (1 if held in (PARTIAL, OWNED) else size) / (1 if reduction == "sum" else size)
    return replace(
        term,
        places=placed(term.places, axis, _after_reduction(state, op, axis).bare),
        factor=term.factor and term.factor * factor,
        repeated=position if held == REPLICATED and term.repeated is None else term.repeated,
        reduced_to=position if op.kind is Kind.REDUCE else term.reduced_to,
    )


def _move_term(state: State, position: int, term: Term, axis: int) -> Term | Misuse:
    op, held = state.flow.ops[position], term.places[axis]
    if op.kind is Kind.BROADCAST and held == OWNED and term.reduced_to is not None:
        if operands.root_of(op) != operands.root_of(state.flow.ops[term.reduced_to]):
            return Misuse.WRONG_ROOT
        term = replace(term, reduced_to=None)
    if op.kind is Kind.ALL_TO_ALL and not state.uses[axis].is_routing_paired:
        return replace(term, places=placed(term.places, axis, UNKNOWN), unproven=_UNPAIRED)
    if isinstance(after := _moved(state, op, held), Misuse):
        return Misuse.PARTIAL_GRADIENT_USED if after is Misuse.PARTIAL_USED else after
    if after == UNKNOWN:
        term = replace(
            term, unproven=term.unproven or f"progdiff has no rule for {op.type} on a gradient that is {held}"
        )
    return replace(term, places=placed(term.places, axis, after.bare))


def scattered_on(term: Term) -> set[int]:
    """The axes on which each rank has only a slice of this gradient."""
    return {axis for axis, place in enumerate(term.places) if place == SLICED or (term.owner and place == BATCH)}


def _on_term(state: State, position: int, term: Term, axes: tuple[int, ...]) -> Term:
    op, scattered = state.flow.ops[position], scattered_on(term)
    if op.kind is Kind.ALL_GATHER and axes and scattered and scattered.isdisjoint(axes):
        term = replace(term, unproven=term.unproven or "a gradient is gathered from other ranks than hold its slices")
    for axis in axes:
        if term.places[axis] == UNKNOWN:
            continue
        after = (_reduce_term if op.kind in REDUCTIONS else _move_term)(state, position, term, axis)
        if isinstance(after, Misuse):
            shown = (
                (term.origin, position) if after is Misuse.PARTIAL_GRADIENT_USED else (position, term.reduced_to or -1)
            )
            violation = term.violation or state.violation(after, *shown, is_of_parameter=bool(term.owner))
            after = replace(term, violation=violation, places=placed(term.places, axis, UNKNOWN))
        term = after
    crosses = term.crosses_stages or (op.kind is Kind.ALL_REDUCE and operands.ring_of(op) in state.mesh.across_stages)
    return replace(term, trail=(*term.trail, position) if term.owner else (), crosses_stages=crosses)


def owned(value: Value, axes: tuple[int, ...]) -> Value:
    """A member of a scattered buffer that has come to one rank whole."""

    def whole(term: Term) -> Term:
        places = (
            OWNED if axis in axes and place in (BATCH, SLICED) else place for axis, place in enumerate(term.places)
        )
        return replace(term, places=tuple(places))

    return value.changed(whole) if isinstance(value, Gradient) else value


def communicate(state: State, position: int, value: Value, axes: tuple[int, ...]) -> Value:
    if isinstance(value, list):
        return [communicate(state, position, member, axes) for member in value]
    if isinstance(value, Tensor):
        return _on_tensor(state, position, value, axes)
    if isinstance(value, Gradient):
        return value.changed(lambda term: _on_term(state, position, term, axes))
    if value.root is not None and state.flow.ops[value.root].spec.is_norm:  # the ranks' norms are combined afterwards
        state.norms.pop(value.root, None)
    if value.root is not None or state.flow.ops[position].kind is not Kind.ALL_REDUCE:
        return replace(value, is_incomplete=True)
    shares = tuple(share._replace(reductions=(*share.reductions, position)) for share in value.shares)
    return Summary(shares, None, value.is_incomplete)
