"""The transfer functions of the backward pass. A gradient lies on the ranks as the dual of its value does."""

from msgspec.structs import replace

from progdiff.checks.placement import forward
from progdiff.checks.placement.frame import Frame, flattened
from progdiff.checks.placement.values import (
    BATCH,
    PARTIAL,
    REPLICATED,
    ROUTED,
    SHARDED,
    SPLIT,
    VARYING,
    Doubt,
    Gradient,
    Placement,
    Seed,
    Slip,
    Tensor,
    Term,
    Value,
)
from progdiff.ir import operands
from progdiff.ir.catalogue import Transfer
from progdiff.ir.flow import ENTRY
from progdiff.ir.kinds import CARRIERS, Kind
from progdiff.ir.names import before_cast, differentiated, is_gradient
from progdiff.ir.program import BACKWARD, LOSS

_NO_START = "the start of its backward pass was not found"


def joined(terms: list[Term]) -> Gradient:
    """Terms that lie and weigh alike are one."""
    if len(terms) > 1:
        alike = {
            (t.places, t.factor, t.flaw, t.doubt, t.owner, t.trail, t.repeated, t.seed): t for t in reversed(terms)
        }
        terms = list(alike.values())[::-1]
    return Gradient(tuple(terms))


def loss_of(frame: Frame, position: int) -> str | None:
    """The loss whose gradient this op fills, if it starts a backward pass."""
    flow = frame.flow
    op, name = flow.ops[position], next(iter(flow.ops[position].output_names), "")
    if op.phase != "backward":
        return None
    if op.kind is Kind.FILL and op.spec.transfer is Transfer.SHAPE and operands.data_inputs(op):
        loss = operands.data_inputs(op)[0]
        return loss if flow.filled_value(position) and isinstance(frame.read(loss), Tensor) else None
    is_first = op.role == BACKWARD | LOSS or (
        is_gradient(name) and flow.filled_value(position) and name not in flow.persistent
    )
    return differentiated(name) if is_first else None


def _tail(frame: Frame, loss: str) -> tuple[tuple[float, ...], bool]:
    """The constants between the last real op of the loss and the loss itself, and whether that op is a plain sum."""
    flow, factors = frame.flow, list[float]()
    at = flow.writers.get(loss, [ENTRY])[0]
    while at != ENTRY:
        op, given = flow.ops[at], operands.data_inputs(flow.ops[at])
        other = frame.read(second) if (second := operands.second_input(op)) else None
        if op.kind is Kind.SCALE:
            factors.append(flow.scale_factor(at) or 1)
        elif op.kind in (Kind.MULTIPLY, Kind.DIVIDE) and isinstance(other, Tensor) and not other.has_data:
            if other.constant and second != (frame.group.gradients.loss_scaling or (0, ""))[1]:
                factors.append(other.constant if op.kind is Kind.MULTIPLY else 1 / other.constant)
        elif op.spec.transfer is Transfer.SUM and given:
            shape = flow.var(given[0]).shape or (1,)
            counts = {count for count in (flow.var(given[0]).elements, shape[0]) if count and count > 1}
            return (*factors, *(counts if factors else ())), not factors or not counts
        elif op.kind not in CARRIERS and op.spec.transfer is not Transfer.RESHAPE:
            break
        at = flow.last_writer(given[0], at) if given else ENTRY
    return tuple(factors), False


def start(frame: Frame, position: int, loss_name: str) -> Gradient:
    flow, loss = frame.flow, frame.read(loss_name)
    if not isinstance(loss, Tensor):  # a penalty on gradients
        return Gradient(
            (Term(frame.batch, None, None, doubt=Doubt("its loss is computed from gradients", SPLIT in frame.whole)),)
        )
    own = tuple(axis for axis, place in enumerate(loss.places) if place in (BATCH, ROUTED) or axis in loss.pooled_over)
    flaw, doubt, ranks = loss.flaw, loss.doubt, frame.mesh.size_of(own)
    if PARTIAL in loss.places and loss.overcount is not None:
        flaw = flaw or forward.partial_used(frame, position, loss)
    elif SPLIT in loss.places and not doubt:
        flaw = flaw or frame.flaw(Slip.NOT_GATHERED, flow.writers.get(loss_name, [position])[0])
    elif VARYING in loss.places or SPLIT in loss.places:
        doubt = Doubt("its loss differs between ranks that have the same batch", is_total=True)
    steps = frame.group.gradients.seed_steps
    tail, is_sum = _tail(frame, loss_name)
    seed = Seed(frame.group, tuple(steps) if position in steps else (position,), tail, ranks, is_sum)
    filled = flow.filled_value(position)
    factor = None if filled is None or loss.weight is None else filled * loss.weight * ranks
    if factor is None:
        doubt = doubt or Doubt("the weight of its loss is not a constant")
    places = tuple(BATCH if place in (BATCH, ROUTED) else REPLICATED for place in loss.places)
    return Gradient((Term(places, factor, seed, flaw, doubt),))


def _dual(given: Placement, result: Placement, target: Placement | None) -> Placement | Slip:
    """On one axis: the gradient of an op's input, from that of its result and how both values lie."""
    if result is REPLICATED and given not in SHARDED:
        return given
    if given is PARTIAL:
        return Slip.PARTIAL_GRADIENT_USED
    if result in (BATCH, ROUTED) and given in (BATCH, ROUTED) and given is not result:
        return Slip.WRONG_SHARDS
    if target is REPLICATED:
        return PARTIAL
    if target is PARTIAL:
        return given
    return target or (result if result in SHARDED else given)


def _target(frame: Frame, position: int, slot: str, index: int, name: str) -> Value | None:
    """The forward value that an output of a gradient op is the gradient of."""
    op, flow = frame.flow.ops[position], frame.flow
    if is_gradient(slot):
        names = op.inputs.get(differentiated(slot), ())[index : index + 1] or (differentiated(name),)
        return frame.read(names[0]) if names[0] in frame.values or names[0] in frame.parameters else None
    shape = flow.var(name).shape
    for candidate in (*op.inputs.get(slot, ())[index : index + 1], *op.input_names):
        found = frame.read(candidate)
        if (
            not isinstance(found, Gradient)
            and flow.var(candidate).shape == shape
            and "int" not in (flow.var(candidate).dtype or "")
        ):
            return found
    return None


def _step(frame: Frame, position: int, term: Term, result: list[Placement], target: Tensor | None) -> Term:
    places, flaw, origin = [], term.flaw, term.origin
    for axis, given in enumerate(term.places):
        found = _dual(given, result[axis], target.places[axis] if target else None)
        if isinstance(found, Slip):
            if not (term.doubt and term.doubt.is_total):
                shown = (term.origin, position) if found is Slip.PARTIAL_GRADIENT_USED else (position,)
                flaw = flaw or frame.flaw(found, *shown)
            found = target.places[axis] if target else frame.batch[axis]
        origin = position if found is PARTIAL and given is not PARTIAL else origin
        places.append(found)
    owner = target and target.parameter
    if not owner and (flaw, origin, tuple(places)) == (term.flaw, term.origin, term.places):
        return term
    changed = replace(term, places=tuple(places), flaw=flaw, origin=origin)
    return replace(changed, owner=owner, source=position, trail=()) if owner else changed


def _incoming(frame: Frame, position: int, values: list[Value], tensors: list[Tensor]) -> list[Term]:
    op = frame.flow.ops[position]
    terms = [term for value in values if isinstance(value, Gradient) for term in value.terms]
    if not terms:
        is_split = any(use.split for use in frame.uses)
        terms = [Term(frame.batch, None, None, doubt=Doubt(_NO_START, is_split))]
    flaw = next((found.flaw for found in tensors if found.flaw), None)
    doubt = next((found.doubt for found in tensors if found.doubt), None)
    if op.spec.transfer is Transfer.UNKNOWN:
        doubt = forward.doubt_about(op, tensors)
    if flaw or doubt:
        terms = [
            replace(
                t, flaw=t.flaw or flaw, doubt=doubt if doubt and (doubt.is_total or not t.doubt) else t.doubt or doubt
            )
            for t in terms
        ]
    # PIR takes the mean over all ranks' samples, and then each rank's slice of its gradient.
    for gathered in (found for found in tensors if found.gathered > 1):
        share = gathered.gathered if op.spec.transfer is Transfer.MEAN else 1
        terms = [replace(t, places=gathered.places, factor=t.factor and t.factor / share) for t in terms]
    return terms


def differentiate(frame: Frame, position: int) -> dict[str, Value]:
    op = frame.flow.ops[position]
    values = flattened([frame.read(name) for name in op.input_names])
    tensors = [value for value in values if isinstance(value, Tensor)]
    terms = _incoming(frame, position, values, tensors)
    # These reduce inside, so that a replicated input gets a whole gradient.
    inside = frame.mesh.spans.get(op.attrs.get("ring_id", -1), ()) if op.kind is Kind.GRADIENT else ()
    result = []
    for axis in range(len(frame.whole)):
        found = SPLIT if axis in inside else forward.placement_after(frame, op, tensors, axis)
        result.append(found if isinstance(found, Placement) else frame.batch[axis])

    def gradient_of(target: Value | None) -> Value:
        if isinstance(target, list):
            return [gradient_of(member) for member in target]
        own = target if isinstance(target, Tensor) else None
        is_whole = [axis in inside and (own is None or own.places[axis] is REPLICATED) for axis in range(len(result))]
        seen = [REPLICATED if whole else place for whole, place in zip(is_whole, result)]
        return joined([_step(frame, position, term, seen, own) for term in terms])

    return {
        name: gradient_of(_target(frame, position, slot, index, name))
        for slot, names in op.outputs.items()
        for index, name in enumerate(names)
    }


def named_after_parameter(frame: Frame, position: int, name: str, gradient: Gradient) -> Gradient:
    """An op that is not called a gradient op can finish a parameter's gradient too, as the mirror of a scale does."""
    if (
        all(term.owner for term in gradient.terms)
        or (owner := before_cast(differentiated(name))) not in frame.parameters
    ):
        return gradient
    return Gradient(tuple(t if t.owner else replace(t, owner=owner, source=position, trail=()) for t in gradient.terms))
