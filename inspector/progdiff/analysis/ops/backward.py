"""The start of the backward pass, and gradient ops. A gradient lies on the ranks as the dual of its value does."""

from msgspec.structs import replace

from progdiff.analysis.assume.loss import constants_on
from progdiff.analysis.domain import (
    BATCH,
    DIFFERING,
    OWN_SAMPLES,
    PARTIAL,
    PARTIALS,
    REPLICATED,
    SHARDS,
    UNKNOWN,
    VARYING,
    Gradient,
    Misuse,
    Placement,
    Seed,
    Tensor,
    Term,
    Value,
    flattened,
)
from progdiff.analysis.ops import forward
from progdiff.analysis.state import State
from progdiff.ir import operands
from progdiff.ir.catalogue import Transfer
from progdiff.ir.kinds import Kind
from progdiff.ir.names import differentiated, is_gradient
from progdiff.ir.program import BACKWARD, LOSS


def as_summand(terms: list[Term], summand: object) -> Gradient:
    """The result of a linear op on a sum. Terms that lie and weigh alike become one."""
    alike = {(t.places, t.factor, t.violation, t.unproven, t.owner, t.trail, t.repeated, t.seed): t for t in terms}
    return Gradient(tuple(replace(term, summand=(summand, at)) for at, term in enumerate(alike.values())))


def untracked(state: State, reason: str) -> Gradient:
    """A gradient from nowhere. It is that of each rank's batch, if there are no shards that it could be of."""
    gradient = Gradient((Term(state.batch, None, None),))
    return gradient.unproven(reason, is_lost=any(use.split for use in state.uses))


def loss_of(state: State, position: int) -> str | None:
    """The loss whose gradient this op fills, if it starts a backward pass."""
    flow = state.flow
    op, name = flow.ops[position], next(iter(flow.ops[position].output_names), "")
    if op.phase != "backward":
        return None
    if op.kind is Kind.FILL and op.spec.transfer is Transfer.SHAPE and operands.data_inputs(op):
        loss = operands.data_inputs(op)[0]
        return loss if flow.filled_value(position) and isinstance(state.read(loss), Tensor) else None
    is_named = is_gradient(name) and flow.filled_value(position) and name not in flow.persistent
    return differentiated(name) if op.role == BACKWARD | LOSS or is_named else None


def start(state: State, position: int, loss_name: str) -> Gradient:
    flow, loss = state.flow, state.read(loss_name)
    if not isinstance(loss, Tensor):
        return untracked(state, "its loss is computed from gradients")
    violation, unproven, places = loss.violation, loss.unproven, []
    for place in loss.places:
        if place in (PARTIALS["max"], PARTIALS["min"]) or (place == PARTIAL and loss.overcount is not None):
            violation = violation or forward.partial_used(state, position, loss)
        if place == VARYING:
            place, unproven = UNKNOWN, unproven or "its loss differs between ranks that have the same batch"
        places.append(BATCH if place in OWN_SAMPLES else REPLICATED if place in PARTIALS.values() else place.bare)
    own = tuple(axis for axis, place in enumerate(places) if place == BATCH or axis in loss.pooled_over)
    parts = tuple(axis for axis, place in enumerate(loss.places) if place == PARTIAL)
    steps, ranks = state.group.gradients.seed_steps, state.mesh.size_of(own)
    constants, is_sum = constants_on(state, loss_name)
    positions = tuple(steps) if position in steps else (position,)
    seed = Seed(state.group, positions, constants, ranks, state.mesh.size_of(parts), is_sum)
    filled = flow.filled_value(position)
    factor = None if filled is None or loss.weight is None else filled * loss.weight * ranks
    if factor is None:
        unproven = unproven or "the weight of its loss is not a constant"
    return Gradient((Term(tuple(places), factor, seed, position, violation, unproven),))


def _dual(given: Placement, held: list[Placement], target: Placement | None) -> Placement | Misuse:
    """On one axis: the gradient of an op's operand, from that of its result and from how its operands lie."""
    if given == UNKNOWN or UNKNOWN in held:
        return UNKNOWN
    differing = [place for place in held if place != REPLICATED]
    if not differing and given not in DIFFERING:
        return given
    if given == PARTIAL:
        return Misuse.PARTIAL_GRADIENT_USED
    if given in OWN_SAMPLES and given not in held and not set(OWN_SAMPLES).isdisjoint(held):
        return Misuse.WRONG_SHARDS
    if target is None:
        return given if given in DIFFERING else next((place for place in differing if place in DIFFERING), given)
    return PARTIAL if target == REPLICATED else given if target in PARTIALS.values() else target


def _target(state: State, position: int, slot: str, index: int, name: str) -> Value | None:
    """The forward value that an output of a gradient op is the gradient of."""
    op, flow = state.flow.ops[position], state.flow
    if is_gradient(slot):
        names = op.inputs.get(differentiated(slot), ())[index : index + 1] or (differentiated(name),)
        return state.read(names[0]) if names[0] in state.values or names[0] in state.parameters else None
    for candidate in (*op.inputs.get(slot, ())[index : index + 1], *op.input_names):
        value, var = state.read(candidate), flow.var(candidate)
        if not isinstance(value, Gradient) and var.shape == flow.var(name).shape and "int" not in (var.dtype or ""):
            return value
    return None


def _step(state: State, position: int, term: Term, tensors: list[Tensor], target: Tensor | None) -> Term:
    op, places, violation, origin, factor = state.flow.ops[position], [], term.violation, term.origin, term.factor
    # A fused layer reduces inside, so that a replicated operand gets a whole gradient.
    inside = state.mesh.spans.get(op.attrs.get("ring_id", -1), ()) if op.kind is Kind.GRADIENT else ()
    for axis, given in enumerate(term.places):
        own = target.places[axis].bare if target else None
        is_whole = axis in inside and own in (None, REPLICATED)
        place = _dual(given, [] if is_whole else [tensor.places[axis].bare for tensor in tensors], own)
        if isinstance(place, Misuse):
            shown = (term.origin, position) if place is Misuse.PARTIAL_GRADIENT_USED else (position,)
            violation, place = violation or state.violation(place, *shown), UNKNOWN
        elif place == PARTIAL and given != PARTIAL:
            origin = position
        elif op.spec.transfer is Transfer.MEAN and given == REPLICATED and place in SHARDS and factor:
            factor *= state.mesh.axes[axis].size  # it divides by this rank's count, not the whole one
        places.append(place)
    changed = replace(term, places=tuple(places), factor=factor, violation=violation, origin=origin)
    return (
        replace(changed, owner=target.parameter, source=position, trail=()) if target and target.parameter else changed
    )


def _incoming(state: State, position: int, values: list[Value], tensors: list[Tensor]) -> list[Term]:
    op = state.flow.ops[position]
    gradient = Gradient(tuple(term for value in values if isinstance(value, Gradient) for term in value.terms))
    if not gradient.terms:
        gradient = untracked(state, "the start of its backward pass was not found")
    if any(isinstance(value, Gradient) and value.addends for value in values):
        gradient = gradient.unproven("something is added to a gradient on the way to it")
    violation = next((tensor.violation for tensor in tensors if tensor.violation), None)
    unproven = next((tensor.unproven for tensor in tensors if tensor.unproven), None)
    if op.spec.transfer is Transfer.UNKNOWN:
        unproven = forward.why_unknown(op)
    if violation or unproven:
        gradient = gradient.changed(
            lambda t: replace(t, violation=t.violation or violation, unproven=t.unproven or unproven)
        )
    # The forward op's result is named by its gradient. PIR has no such names, but passes a quotient third.
    results = (*map(differentiated, filter(is_gradient, op.input_names)), *op.inputs.get("2", ()))
    factor = next((state.corrections[name] for name in results if name in state.corrections), 1)
    terms = (
        [replace(t, factor=t.factor and t.factor * factor) for t in gradient.terms]
        if factor != 1 and op.spec.forward and op.spec.forward.kind in (Kind.SCALE, Kind.DIVIDE)
        else list(gradient.terms)
    )
    # PIR takes the mean over all ranks' samples, and then each rank's slice of its gradient.
    for gathered in (tensor for tensor in tensors if tensor.gathered > 1):
        share = gathered.gathered if op.spec.transfer is Transfer.MEAN else 1
        terms = [replace(t, places=gathered.places, factor=t.factor and t.factor / share) for t in terms]
    return terms


def differentiate(state: State, position: int) -> dict[str, Value]:
    op = state.flow.ops[position]
    values = flattened([state.read(name) for name in op.input_names])
    tensors = [value for value in values if isinstance(value, Tensor)]
    terms = _incoming(state, position, values, tensors)

    def gradient_of(target: Value | None, summand: object) -> Value:
        if isinstance(target, list):
            return [gradient_of(member, (summand, at)) for at, member in enumerate(target)]
        own = target if isinstance(target, Tensor) else None
        return as_summand([_step(state, position, term, tensors, own) for term in terms], summand)

    return {
        name: gradient_of(_target(state, position, slot, index, name), (position, name))
        for slot, names in op.outputs.items()
        for index, name in enumerate(names)
    }


def note_if_dropped(state: State, position: int) -> None:
    """A gradient that nothing reads is missing from its parameter's, or from those of all earlier layers."""
    flow = state.flow
    if flow.ops[position].sub_blocks:
        return  # the ops of its block make its results
    # The gradient of a branch or a loop hands those of its inputs out of its block, under other names.
    guards = [flow.ops[guard] for guard in flow.guards_of(position)]
    handed_out = {name for guard in guards if guard.spec.forward for name in guard.input_names}
    for value in flow.writes[position]:
        name, forward_name = flow.name[value], differentiated(flow.name[value])
        if value in flow.consumers or name == forward_name or name in flow.buffer_of or name in state.members:
            continue
        target = state.values.get(forward_name)
        # A finished gradient may go on by way of its memory, as sharding's slices do.
        if (
            isinstance(target, Tensor)
            and target.has_weights
            and "float" in (flow.var(forward_name).dtype or "float")  # indices have no gradient
            and forward_name not in handed_out
            and (flow.ops[position].spec.forward or not target.parameter)
        ):
            state.dropped.append((position, target.parameter))
