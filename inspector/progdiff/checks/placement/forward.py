"""The transfer functions of ops that compute on one rank, with no gradient among their inputs."""

from math import isclose

from msgspec.structs import replace

from progdiff.checks.placement.frame import Frame
from progdiff.checks.placement.values import (
    BATCH,
    PARTIAL,
    REPLICATED,
    ROUTED,
    SPLIT,
    VARYING,
    Doubt,
    Flaw,
    Placement,
    Slip,
    Tensor,
    placed,
)
from progdiff.ir import operands
from progdiff.ir.catalogue import Transfer
from progdiff.ir.kinds import Kind
from progdiff.ir.program import Op

_LINEAR = frozenset({Transfer.LINEAR, Transfer.RESHAPE, Transfer.SLICE, Transfer.SUM, Transfer.MEAN})
_REARRANGES = frozenset({Transfer.RESHAPE, Transfer.ADDITIVE})
_BILINEAR = frozenset({Transfer.PRODUCT, Transfer.CONTRACTION, Transfer.LOOKUP})
POOLING = frozenset({Transfer.SUM, Transfer.MEAN, Transfer.POOL})
UNTRACED = "the trace does not show how the slices of its buffer are moved"
_KEEPS_THE_TENSOR = frozenset({Kind.CAST, Kind.COPY, Kind.DEPEND, Kind.PUBLISH})


def doubt_about(op: Op, inputs: list[Tensor]) -> Doubt:
    """An op outside the catalogue is taken to work on each rank's samples alone, unless there is more to it."""
    if op.kind is Kind.UNTRACED:
        return Doubt(UNTRACED, is_total=True)
    is_plain = "ring_id" not in op.attrs and all(
        place in (REPLICATED, BATCH) for found in inputs for place in found.places
    )
    return Doubt(f"it depends on {op.type}, an op that progdiff does not know", not is_plain)


def partial_used(frame: Frame, position: int, partial: Tensor) -> Flaw:
    if partial.missed:
        return frame.flaw(Slip.WRONG_GROUP, *partial.missed, position)
    return frame.flaw(Slip.PARTIAL_USED, partial.origin, position)


def _contracted(frame: Frame, op: Op, inputs: list[Tensor], axis: int) -> Placement | Slip | None:
    """What a product of an input and a weight gives. None if the op is no such product."""
    weights = [found for found in inputs if found.has_weights and not found.has_data]
    activations = [found for found in inputs if found.has_data and found.places[axis] is not REPLICATED]
    if op.spec.transfer not in (Transfer.CONTRACTION, Transfer.LOOKUP) or not weights:
        return None
    given, is_split = next((found.places[axis] for found in activations), REPLICATED), weights[0].places[axis] is SPLIT
    if op.spec.transfer is Transfer.LOOKUP:
        return (
            PARTIAL
            if is_split and op.kind is Kind.SPLIT_LAYER
            else VARYING
            if is_split and given is REPLICATED
            else None
        )
    if not is_split:
        return Slip.NOT_GATHERED if given is SPLIT and activations[0].is_split_on_last else None
    if weights[0].parameter in frame.uses[axis].experts:
        return Slip.WRONG_SHARDS if given is BATCH else given
    if given is BATCH and weights[0].parameter and frame.group.split_rings:
        return Slip.NOT_GATHERED
    return PARTIAL if given in (SPLIT, VARYING) else None


def _works_on_last_dimension(frame: Frame, op: Op) -> bool:
    axis, shape = op.attrs.get("axis"), frame.flow.var(op.input_names[0]).shape
    return not isinstance(axis, int) or not shape or axis % len(shape) == len(shape) - 1


def placement_after(frame: Frame, op: Op, inputs: list[Tensor], axis: int) -> Placement | Slip:
    """Of the op's results, on one axis."""
    held, transfer = [found.places[axis] for found in inputs], op.spec.transfer
    if PARTIAL in held:
        is_linear = (
            transfer is Transfer.ADDITIVE
            or (transfer in _LINEAR and not op.attrs.get("bias"))
            or (transfer in _BILINEAR and held.count(PARTIAL) == 1)
            or (transfer is Transfer.QUOTIENT and PARTIAL not in held[1:])
        )
        return PARTIAL if is_linear else Slip.PARTIAL_USED
    if (contracted := _contracted(frame, op, inputs, axis)) is not None:
        return contracted
    if SPLIT in held:
        is_split_on_last = any(found.is_split_on_last and found.has_data for found in inputs)
        if transfer is Transfer.NORMALISATION and is_split_on_last and _works_on_last_dimension(frame, op):
            return Slip.NOT_GATHERED
        if transfer in POOLING and not any(found.has_data for found in inputs):
            return VARYING
        return next((place for place in (ROUTED, BATCH) if place in held), SPLIT)
    if {BATCH, ROUTED} <= {found.places[axis] for found in inputs if found.has_weights}:
        return Slip.WRONG_SHARDS
    return next((place for place in (ROUTED, BATCH, VARYING) if place in held), REPLICATED)


def _weight(op: Op, inputs: list[Tensor], factor: float | None) -> float | None:
    """Constants scale a count. On a loss they may be the model's own, and are weighed when its gradient arrives."""
    weights, transfer = [found.weight for found in inputs], op.spec.transfer
    if all(weight == 1 for weight in weights) and not any(found.pooled_over for found in inputs):
        return 1.0
    if op.kind is Kind.CLIP or not (
        transfer in _LINEAR or transfer in (Transfer.ADDITIVE, Transfer.PRODUCT, Transfer.QUOTIENT)
    ):
        # A count is often kept from zero.
        return weights[0] if inputs[0].pooled_over and not inputs[0].has_weights else 1.0
    first, second = (*weights, 1.0)[:2]
    if first is None or second is None:
        return None
    if transfer is Transfer.ADDITIVE:
        found = {tensor.weight for tensor in inputs if tensor.has_data}
        return found.pop() if len(found) == 1 else None
    if len(inputs) > 1 and op.kind is not Kind.SCALE:
        factor = inputs[1].constant
    scaled = second * (factor if factor and not inputs[0].has_weights else 1)
    return (
        first / scaled if transfer is Transfer.QUOTIENT else first * scaled if transfer is not Transfer.SUM else first
    )


def _constant(op: Op, inputs: list[Tensor], factor: float | None) -> float | None:
    numbers = [found.constant for found in inputs]
    if not numbers or numbers[0] is None:
        return None
    if op.kind is Kind.SCALE:
        return None if factor is None else numbers[0] * factor + (operands.as_number(op.attrs.get("bias")) or 0)
    if op.kind is Kind.MULTIPLY and len(numbers) == 2 and numbers[1] is not None:
        return numbers[0] * numbers[1]
    return numbers[0] if op.kind in _KEEPS_THE_TENSOR else None


def _adds_a_whole(frame: Frame, position: int, inputs: list[Tensor], axis: int) -> bool:
    """A bias may be added to each part only if it is divided between them, or is zero on all ranks but one."""
    flow, op = frame.flow, frame.flow.ops[position]
    if op.kind not in (Kind.ADD, Kind.SUBTRACT) or not any(
        found.places[axis] is REPLICATED and found.constant != 0 for found in inputs
    ):
        return False
    factors = [flow.scale_factor(at) for at in flow.suppliers(position) if flow.ops[at].kind is Kind.SCALE]
    is_shared_out = any(
        factor is not None and (not factor or isclose(factor * frame.mesh.axes[axis].size, 1)) for factor in factors
    )
    return not is_shared_out and not frame.axes_that_differ(position)


def _keeps_last(frame: Frame, position: int, inputs: list[Tensor]) -> bool:
    flow, op = frame.flow, frame.flow.ops[position]
    if op.spec.transfer is Transfer.CONTRACTION:
        return any(found.has_weights and not found.has_data and SPLIT in found.places for found in inputs)
    is_elementwise = op.spec.transfer in (Transfer.LOCAL, Transfer.LINEAR, Transfer.ADDITIVE, Transfer.PRODUCT)
    shapes = {flow.var(name).shape for name in (*op.input_names[:1], *op.output_names[:1])}
    return is_elementwise and len(shapes) == 1 and any(found.is_split_on_last for found in inputs)


def compute(frame: Frame, position: int, inputs: list[Tensor]) -> Tensor:
    """`inputs` has the op's data operand first."""
    op, flow = frame.flow.ops[position], frame.flow
    transfer = op.spec.transfer
    if op.kind in _KEEPS_THE_TENSOR and inputs:
        return inputs[0]
    if op.kind is Kind.CONSTANT or transfer is Transfer.SHAPE:
        return Tensor(frame.whole, constant=flow.filled_value(position))
    places, flaw = frame.whole, next((found.flaw for found in inputs if found.flaw), None)
    doubt = next((found.doubt for found in inputs if found.doubt), None)
    first = next((found for found in inputs if PARTIAL in found.places), None)
    origin, overcount = (first.origin, first.overcount) if first else (-1, None)
    for axis in range(len(places)):
        found = placement_after(frame, op, inputs, axis)
        if isinstance(found, Slip):
            if transfer is not Transfer.UNKNOWN and not (doubt and doubt.is_total):
                flaw = flaw or (partial_used(frame, position, first) if first else frame.flaw(found, position))
            found = frame.batch[axis]
        elif found is PARTIAL:
            origin = origin if first else position
            if overcount is None and first and _adds_a_whole(frame, position, inputs, axis):
                overcount = position
        elif (
            found is REPLICATED
            and frame.batch[axis] is BATCH
            and operands.draws_random_numbers(op)
            and not operands.has_fixed_seed(op)
        ):
            found, origin = VARYING, position
        places = places if found is REPLICATED else placed(places, axis, found)
    if transfer is Transfer.SLICE and REPLICATED in places and any(found.has_data for found in inputs):
        for axis in frame.axes_that_differ(position):
            is_by_sample = (
                op.attrs.get("axes") in ([0], [1])
                and len(flow.var(op.input_names[0]).shape or ()) > op.attrs["axes"][0] + 1
            )
            places = placed(places, axis, BATCH if is_by_sample else SPLIT) if places[axis] is REPLICATED else places
    if transfer is Transfer.UNKNOWN:
        doubt = doubt if doubt and doubt.is_total else doubt_about(op, inputs)
    factor = flow.scale_factor(position) if op.kind is Kind.SCALE else None
    batched = [found for found in inputs if found.has_data]
    return Tensor(
        places,
        flaw,
        doubt,
        has_data=bool(batched),
        has_weights=any(found.has_weights for found in inputs),
        constant=_constant(op, inputs, factor),
        origin=origin if origin >= 0 else next((found.origin for found in inputs if VARYING in found.places), -1),
        missed=first.missed if first and PARTIAL in places else (),
        overcount=overcount if PARTIAL in places else None,
        is_split_on_last=SPLIT in places and _keeps_last(frame, position, inputs),
        is_pooled=transfer in POOLING or all(found.is_pooled for found in batched),
        pooled_over=frozenset().union(*(found.pooled_over for found in batched)),
        weight=_weight(op, inputs, factor),
        gathered=max((found.gathered for found in inputs), default=1) if transfer in _REARRANGES else 1,
    )


def under_condition(value: Tensor, condition: Tensor) -> Tensor:
    """What a branch writes differs between ranks wherever its condition does."""
    places = tuple(
        VARYING if own is REPLICATED and other is not REPLICATED else own
        for own, other in zip(value.places, condition.places)
    )
    return replace(value, places=places, constant=value.constant, has_data=value.has_data or condition.has_data)
