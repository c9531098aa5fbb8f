"""Ops that compute on one rank, with no gradient among their operands."""

from math import isclose

from msgspec.structs import replace

from progdiff.analysis.assume import Assumption
from progdiff.analysis.domain import (
    BATCH,
    OWN_SAMPLES,
    PARTIAL,
    PARTIALS,
    REPLICATED,
    ROUTED,
    SHARDS,
    SLICED,
    SPLIT,
    UNKNOWN,
    VARYING,
    Misuse,
    Placement,
    Tensor,
    Violation,
)
from progdiff.analysis.ops import shards
from progdiff.analysis.state import State
from progdiff.ir import operands
from progdiff.ir.catalogue import Transfer
from progdiff.ir.kinds import Kind
from progdiff.ir.program import Op

_LINEAR = frozenset({Transfer.LINEAR, Transfer.RESHAPE, Transfer.SLICE, Transfer.SUM, Transfer.MEAN})
_BILINEAR = frozenset({Transfer.PRODUCT, Transfer.CONTRACTION, Transfer.LOOKUP})
POOLING = frozenset({Transfer.SUM, Transfer.MEAN, Transfer.POOL})
UNTRACED = "it depends on what the trace does not show, such as paddle.grad or the moves of a buffer's slices"
_KEEPS_THE_TENSOR = frozenset({Kind.CAST, Kind.COPY, Kind.DEPEND, Kind.PUBLISH})
_PARTIAL_KINDS = frozenset(PARTIALS.values())


def why_unknown(op: Op) -> str:
    if op.kind is Kind.UNTRACED:
        return UNTRACED
    if op.spec.transfer is Transfer.UNKNOWN:
        return f"it depends on {op.type}, an op that progdiff does not know"
    return f"progdiff has no rule for {op.type} on the parts of a tensor that it is given"


def partial_used(state: State, position: int, partial: Tensor) -> Violation:
    if partial.missed:
        return state.violation(Misuse.WRONG_GROUP, *partial.missed, position)
    return state.violation(Misuse.PARTIAL_USED, partial.origin, position)


def _on_partial(state: State, op: Op, held: list[Placement]) -> Placement | Misuse:
    """The parts still combine to the whole after an op that is linear in them."""
    partial, *more = [place for place in held if place in _PARTIAL_KINDS]
    others, transfer = set(held) - _PARTIAL_KINDS - {REPLICATED}, op.spec.transfer
    if partial in (PARTIALS["max"], PARTIALS["min"]):
        # A softmax may use each rank's own maximum, and make up for that once it has the largest.
        is_combined_later = any(
            operands.reduction_of(other) == "max" and other.phase == "forward" for other in state.flow.ops
        )
        return partial if op.spec.keeps_elements else UNKNOWN if is_combined_later else Misuse.PARTIAL_USED
    if transfer is Transfer.ADDITIVE:
        return partial if set(more) <= {partial} and others <= {VARYING} else UNKNOWN
    is_linear = (
        (transfer in _LINEAR and held[0] == partial and not (op.attrs.get("bias") and partial == PARTIAL))
        or transfer in _BILINEAR
        or (transfer is Transfer.QUOTIENT and held[0] == partial)
    )
    return partial if is_linear and not more and not others else Misuse.PARTIAL_USED


def _on_own_samples(state: State, op: Op, inputs: list[Tensor], axis: int) -> Placement | Misuse:
    """Whatever a rank does to its own samples, one process can do to each batch in turn."""
    held = [tensor.places[axis] for tensor in inputs]
    if {BATCH, ROUTED} <= {tensor.places[axis] for tensor in inputs if tensor.has_weights}:
        return Misuse.WRONG_SHARDS
    own = ROUTED if ROUTED in held else BATCH
    for tensor in inputs:
        if tensor.places[axis].bare in SHARDS and tensor.has_data:
            return UNKNOWN
        if tensor.places[axis].bare == SPLIT and own == BATCH and op.spec.transfer is Transfer.CONTRACTION:
            if tensor.parameter in state.uses[axis].experts:
                return Misuse.WRONG_SHARDS
            if tensor.parameter and state.group.split_rings:
                return Misuse.NOT_GATHERED
    return own


def _on_replicas(state: State, position: int, inputs: list[Tensor], axis: int) -> Placement:
    """Equal operands give equal results, unless the ranks are told to do different things or draw numbers."""
    op = state.flow.ops[position]
    if state.layout.peers[axis] and op.phase in ("forward", "none") and state.differs_on(axis, position):
        axes, shape = op.attrs.get("axes", ()), state.flow.var(op.input_names[0]).shape if inputs else None
        if op.spec.transfer is not Transfer.SLICE or len(axes) != 1 or not shape:
            return VARYING
        return BATCH if state.batch[axis] == BATCH else Placement(SLICED.kind, axes[0] % len(shape))
    if operands.draws_random_numbers(op) and not operands.has_fixed_seed(op):
        if state.is_startup or state.batch[axis] == BATCH:
            return VARYING
        state.assumptions.add(Assumption.SHARED_SEEDS)
    return REPLICATED


def _placement_after(state: State, position: int, inputs: list[Tensor], axis: int) -> Placement | Misuse:
    op = state.flow.ops[position]
    held = [tensor.places[axis].bare for tensor in inputs]
    if op.spec.transfer is Transfer.UNKNOWN:
        is_local = op.kind is not Kind.UNTRACED and "ring_id" not in op.attrs
        if not is_local or not set(held) <= {REPLICATED, BATCH}:
            return UNKNOWN
        return BATCH if BATCH in held else REPLICATED
    data = held[:1] if op.spec.transfer is Transfer.SLICE else held  # a slice's other operands are its bounds
    if set(data) <= {REPLICATED} and set(held) <= {REPLICATED, VARYING}:
        replicas = _on_replicas(state, position, inputs, axis)
        return VARYING if replicas == REPLICATED and VARYING in held else replicas
    if UNKNOWN in held:
        return UNKNOWN
    if not _PARTIAL_KINDS.isdisjoint(held):
        return _on_partial(state, op, held)
    if not set(OWN_SAMPLES).isdisjoint(held):
        return _on_own_samples(state, op, inputs, axis)
    if VARYING in held:
        return VARYING if set(SHARDS).isdisjoint(held) else UNKNOWN
    if state.uses[axis].experts and not any(tensor.has_data for tensor in inputs) and op.spec.transfer not in POOLING:
        return SPLIT  # each rank readies its own experts' weights
    return shards.placement_after(state, position, axis)


def _weight(op: Op, inputs: list[Tensor], factor: float | None) -> float | None:
    """Constants scale a count. On a loss they may be the model's own, and are weighed when its gradient arrives."""
    weights, transfer = [tensor.weight for tensor in inputs], op.spec.transfer
    if all(weight == 1 for weight in weights) and not any(tensor.pooled_over for tensor in inputs):
        return 1.0
    if op.kind is Kind.CLIP or transfer not in (*_LINEAR, Transfer.ADDITIVE, Transfer.PRODUCT, Transfer.QUOTIENT):
        return weights[0] if inputs[0].pooled_over and not inputs[0].has_weights else 1.0  # a count is kept from zero
    first, second = (*weights, 1.0)[:2]
    if first is None or second is None:
        return None
    if transfer is Transfer.ADDITIVE:
        of_data = {tensor.weight for tensor in inputs if tensor.has_data}
        return of_data.pop() if len(of_data) == 1 else None
    if len(inputs) > 1 and op.kind is not Kind.SCALE:
        factor = inputs[1].constant
    second *= factor if factor and not inputs[0].has_weights else 1
    return first / second if transfer is Transfer.QUOTIENT else first if transfer is Transfer.SUM else first * second


def constant_factor(state: State, position: int, inputs: list[Tensor]) -> float | None:
    """What a scale, a product or a quotient multiplies its first operand by, if that is a constant."""
    kind, second = state.flow.ops[position].kind, inputs[1].constant if inputs[1:] else None
    if kind is Kind.SCALE:
        return second if inputs[1:] else state.flow.scale_factor(position)
    return second if kind is Kind.MULTIPLY else 1 / second if kind is Kind.DIVIDE and second else None


def _adds_a_whole(state: State, position: int, inputs: list[Tensor], axis: int) -> bool:
    """A bias may be added to each part only if it is divided between them, or is zero on all ranks but one."""
    flow, transfer = state.flow, state.flow.ops[position].spec.transfer
    added = inputs if transfer is Transfer.ADDITIVE else inputs[2:] if transfer is Transfer.CONTRACTION else []
    if flow.ops[position].kind is Kind.OTHER and transfer is Transfer.ADDITIVE:
        added = [tensor for tensor in added if tensor.has_data or tensor.has_weights]  # not a concatenation's axis
    if not any(tensor.places[axis] == REPLICATED and tensor.constant != 0 for tensor in added):
        return False
    factors = [flow.scale_factor(at) for at in flow.suppliers(position) if flow.ops[at].kind is Kind.SCALE]
    return not any(factor == 0 or isclose((factor or 0) * state.mesh.axes[axis].size, 1) for factor in factors)


def _settle_excess(
    state: State, position: int, inputs: list[Tensor], factor: float | None
) -> Tensor | Violation | None:
    """The tensor with its excess divided out, or else the violation that the excess is."""
    op = state.flow.ops[position]
    for tensor in inputs:
        if tensor.excess and tensor is inputs[0] and factor and isclose(factor * tensor.excess.factor, 1, rel_tol=1e-4):
            state.corrections[op.output_names[0]] = factor
            return replace(tensor, excess=None)
        if tensor.excess and tensor.excess.violation:
            return tensor.excess.violation
    if op.kind is Kind.SCALE and op.phase == "forward":
        state.model_factors.add(factor)
    return None


def compute(state: State, position: int, inputs: list[Tensor]) -> Tensor:
    """`inputs` has the op's data operand first."""
    op, transfer = state.flow.ops[position], state.flow.ops[position].spec.transfer
    if op.kind in _KEEPS_THE_TENSOR and inputs:
        return inputs[0]
    if op.kind is Kind.CONSTANT or transfer is Transfer.SHAPE:
        places = tuple(_on_replicas(state, position, [], axis) for axis in range(len(state.whole)))
        return Tensor(places, constant=state.flow.filled_value(position), origin=position)
    factor = constant_factor(state, position, inputs)
    if isinstance(settled := _settle_excess(state, position, inputs, factor), Tensor):
        return settled
    violation = next((tensor.violation for tensor in inputs if tensor.violation), settled)
    unproven = next((tensor.unproven for tensor in inputs if tensor.unproven), None)
    first = next((tensor for tensor in inputs if not _PARTIAL_KINDS.isdisjoint(tensor.places)), None)
    overcount = next((tensor.overcount for tensor in inputs if tensor.overcount is not None), None)
    after = []
    for axis in range(len(state.whole)):
        place = _placement_after(state, position, inputs, axis)
        if isinstance(place, Misuse):
            violation = violation or (
                partial_used(state, position, first) if first else state.violation(place, position)
            )
            place = UNKNOWN
        elif place == UNKNOWN and not any(tensor.places[axis] == UNKNOWN for tensor in inputs):
            unproven = why_unknown(op)
        elif place == PARTIAL and overcount is None and _adds_a_whole(state, position, inputs, axis):
            overcount = position
        after.append(place)
    if transfer is Transfer.UNKNOWN and not (unproven and UNKNOWN in after):
        unproven = why_unknown(op)
    batched = [tensor for tensor in inputs if tensor.has_data]
    earlier = first or next((tensor for tensor in inputs if VARYING in tensor.places), None)
    is_constant = factor is not None and inputs[0].constant is not None
    return Tensor(
        tuple(after),
        violation,
        unproven,
        has_data=bool(batched),
        has_weights=any(tensor.has_weights for tensor in inputs),
        constant=(inputs[0].constant or 0) * (factor or 0) + (operands.as_number(op.attrs.get("bias")) or 0)
        if is_constant
        else None,
        origin=earlier.origin if earlier else position,
        missed=first.missed if first and PARTIAL in after else (),
        overcount=overcount if PARTIAL in after else None,
        is_pooled=transfer in POOLING or all(tensor.is_pooled for tensor in batched),
        pooled_over=frozenset().union(*(tensor.pooled_over for tensor in batched)),
        weight=_weight(op, inputs, factor if op.kind is Kind.SCALE else None),
        gathered=max(tensor.gathered for tensor in inputs)
        if inputs and transfer in (Transfer.RESHAPE, Transfer.ADDITIVE)
        else 1,
    )
