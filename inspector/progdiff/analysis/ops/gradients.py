"""Ops that add up, scale, clip or summarise gradients on one rank."""

from msgspec.structs import replace

from progdiff.analysis.assume import Assumption
from progdiff.analysis.domain import (
    BATCH,
    PARTIAL,
    REPLICATED,
    SLICED,
    UNKNOWN,
    VARYING,
    Gradient,
    Misuse,
    Places,
    Share,
    Summary,
    Tensor,
    Term,
    Value,
    flattened,
    placed,
)
from progdiff.analysis.ops import backward, forward
from progdiff.analysis.state import State
from progdiff.ir import operands
from progdiff.ir.catalogue import REORDER_VALUES, ROUND_VALUES, Transfer
from progdiff.ir.flow import ENTRY, Flow
from progdiff.ir.kinds import Kind
from progdiff.ir.names import before_cast, differentiated, is_gradient

_PASSES = frozenset({Transfer.LINEAR, Transfer.RESHAPE})


def scaled(state: State, gradient: Gradient, position: int, factor: float) -> Gradient:
    if any(state.flow.ops[at].kind is Kind.CLIP for term in gradient.terms[:1] for at in term.trail):
        return gradient.unproven("its gradient is clipped before it has its final size")
    return gradient.changed(lambda t: replace(t, factor=t.factor and t.factor * factor, trail=(*t.trail, position)))


def unscaled(gradient: Gradient, position: int) -> Gradient:
    return gradient.changed(lambda t: replace(t, unscalings=(*t.unscalings, position), trail=(*t.trail, position)))


def summarised(gradients: list[Value], position: int) -> Summary:
    terms = [term for value in flattened(gradients) if isinstance(value, Gradient) for term in value.terms]
    places = {term.owner: term.places for term in sorted(terms, key=lambda term: PARTIAL in term.places)}
    is_incomplete = None in places or any(term.violation or UNKNOWN in term.places for term in terms)
    return Summary(tuple(Share(name, own, position) for name, own in places.items() if name), None, is_incomplete)


def _spoilt(state: State, position: int, gradient: Gradient, other: Places, misuse: Misuse) -> Gradient | None:
    """If a gradient that was the same on all ranks meets a value that is not."""
    if not any(
        own == REPLICATED and place in (BATCH, VARYING)
        for t in gradient.terms
        if t.owner
        for own, place in zip(t.places, other)
    ):
        return None
    violation = state.violation(misuse, position, is_of_parameter=True)
    return gradient.changed(lambda term: replace(term, violation=term.violation or violation))


def _times(state: State, position: int, gradient: Gradient, other: Value) -> Gradient:
    op = state.flow.ops[position]
    if isinstance(other, Summary):
        clipped = gradient.changed(lambda term: replace(term, trail=(*term.trail, position), clipped_by=other.root))
        is_followed = other.root is not None or other.is_incomplete
        return clipped if is_followed else clipped.unproven("its gradient is scaled by something else than a norm")
    if state.group.gradients.unscales(position):
        return unscaled(gradient, position)
    if isinstance(other, Tensor) and (factor := forward.constant_factor(state, position, [other, other])) is not None:
        return scaled(state, gradient, position, factor)
    spoilt = (
        isinstance(other, Tensor)
        and not other.unproven
        and _spoilt(state, position, gradient, other.places, Misuse.OWN_FACTOR)
    )
    return spoilt or gradient.unproven(f"its gradient passes {op.type} with a factor that is not a constant")


def _collected(terms: list[Term], position: int) -> tuple[Term, ...]:
    """The coefficients of one summand add up, as in `g + g`."""
    by_summand: dict[object, Term] = {}
    for term in terms:
        key = term.summand, term.places, term.violation, term.clipped_by, len(term.unscalings)
        if (earlier := by_summand.get(key)) is not None:
            factor = None if earlier.factor is None or term.factor is None else earlier.factor + term.factor
            term = replace(
                term, factor=factor, trail=(*term.trail, position), unproven=term.unproven or earlier.unproven
            )
        by_summand[key] = term
    return tuple(by_summand.values())


def _added(state: State, position: int, output: str, inputs: list[Value]) -> Gradient:
    op, flow = state.flow.ops[position], state.flow
    is_kept = not flow.persistent.isdisjoint((output, flow.buffer_of.get(output, ""), *state.members.get(output, ())))
    accumulates = op.kind is Kind.ADD and is_kept and bool({output, flow.buffer_of.get(output)} & set(op.input_names))
    terms, addends, others = list[Term](), list[Term](), list[Tensor]()
    for at, (name, value) in enumerate(zip([*operands.in_order(op), *[output] * len(inputs)], inputs)):
        is_old_content = name in (output, flow.buffer_of.get(output)) or is_gradient(name)
        if isinstance(value, Tensor) and value.constant != 0 and (value.has_weights or not is_old_content):
            others.append(value)
            is_decay = value.has_weights and not value.has_data and not value.unproven
            places, summand = tuple(place.bare for place in value.places), (name, flow.last_writer(name, position))
            value = Gradient((), (Term(places, 1.0, None, summand, unproven=None if is_decay else "it is no decay"),))
        if isinstance(value, Gradient):
            value = scaled(state, value, position, -1) if at and op.kind is Kind.SUBTRACT else value
            terms, addends = terms + list(value.terms), addends + list(value.addends)
    gradient = Gradient(_collected(terms, position), _collected(addends, position))
    for other in others:
        if not other.unproven:
            gradient = _spoilt(state, position, gradient, other.places, Misuse.OWN_ADDITION) or gradient
    if not accumulates:
        return gradient
    return gradient.changed(
        lambda t: replace(t, accumulations=(*t.accumulations, (position, output)), trail=(*t.trail, position))
    )


def sliced(state: State, position: int, gradient: Gradient, axes: tuple[int, ...]) -> Gradient:
    """Each rank keeps its own slice."""

    def slice_of(term: Term) -> Term:
        for axis in axes:
            if term.places[axis] == PARTIAL and not term.violation:
                shown = state.violation(Misuse.ONE_PART_KEPT, position, term.origin, is_of_parameter=bool(term.owner))
                term = replace(term, violation=shown)
            if term.places[axis] != UNKNOWN:
                term = replace(term, places=placed(term.places, axis, BATCH if state.batch[axis] == BATCH else SLICED))
        return term

    return gradient.changed(slice_of)


def _slice_axes(state: State, position: int, gradient: Gradient) -> tuple[int, ...]:
    """The axes over which a slice divides a gradient. A slice of a buffer only takes one member out again."""
    op, flow, axes = state.flow.ops[position], state.flow, range(len(state.whole))
    if differing := tuple(axis for axis in axes if state.differs_on(axis, position)):
        return differing
    whole, part = (flow.var(names[0]).elements for names in (operands.data_inputs(op), op.output_names))
    if any(term.owner for term in gradient.terms) or not (whole and part):
        return ()
    return tuple(axis for axis in axes if state.mesh.axes[axis].size * part == whole and state.batch[axis] == BATCH)[:1]


def _mirrors_a_scale(state: State, position: int, factor: float | None) -> bool:
    """Whether a scale of the backward pass is the gradient of one of the model's, and was not put in afterwards."""
    flow, given = state.flow, operands.data_inputs(state.flow.ops[position])[0]
    if flow.works_in_place(position) or differentiated(given) in state.corrections:
        return False
    if is_gradient(given) and (maker := flow.last_writer(differentiated(given), position)) != ENTRY:
        return flow.ops[maker].kind is Kind.SCALE and flow.scale_factor(maker) == factor
    if factor in state.model_factors:
        state.assumptions.add(Assumption.MIRRORED_SCALES)
    return factor in state.model_factors


def _apply(state: State, position: int, output: str, inputs: list[Value]) -> Value:
    op, gradients = state.flow.ops[position], [value for value in inputs if isinstance(value, Gradient)]
    gradient, other = gradients[0], next((value for value in inputs if value is not gradients[0]), None)
    transfer, is_of_the_model = op.spec.transfer, op.phase == "backward" and not any(t.owner for t in gradient.terms)
    if op.kind in (Kind.ADD, Kind.SUBTRACT):
        return _added(state, position, output, inputs)
    if transfer is Transfer.ADDITIVE or op.kind is Kind.UNTRACED:  # the pieces lie side by side
        pieces = backward.as_summand([term for piece in gradients for term in piece.terms], (position, output))
        return pieces.unproven(forward.UNTRACED, is_lost=True) if op.kind is Kind.UNTRACED else pieces
    if operands.draws_random_numbers(op):
        places = state.whole if operands.has_fixed_seed(op) else state.batch
        spoilt = _spoilt(state, position, gradient, places, Misuse.OWN_ADDITION)
        return spoilt or gradient.unproven(f"its gradient passes {op.type}, which draws random numbers")
    if op.kind is Kind.SCALE and not op.attrs.get("bias"):
        factor = state.flow.scale_factor(position)
        if is_of_the_model and _mirrors_a_scale(state, position, factor):
            return backward.as_summand(list(gradient.terms), position)
        if factor is None:
            return _times(state, position, gradient, other or Tensor(state.whole))
        return scaled(state, gradient, position, factor)
    if transfer is Transfer.SLICE or (transfer is Transfer.RESHAPE and is_of_the_model):
        pieces = replace(backward.as_summand(list(gradient.terms), position), addends=gradient.addends)
        return sliced(
            state, position, pieces, _slice_axes(state, position, gradient) if transfer is Transfer.SLICE else ()
        )
    if transfer in _PASSES and op.kind is not Kind.SCALE:
        return gradient
    if op.kind is Kind.CLIP and not any(PARTIAL in term.places for term in gradient.terms):
        return gradient.changed(lambda term: replace(term, trail=(*term.trail, position)))
    if is_of_the_model:  # a gradient that is spelled out in plain ops does not say which value it belongs to
        return gradient.unproven(f"its backward pass is spelled out in plain ops, such as {op.type}", is_lost=True)
    if (
        other is not None
        and len(gradients) == 1
        and (op.kind is Kind.MULTIPLY or (op.kind is Kind.DIVIDE and inputs[0] is gradient))
    ):
        return _times(state, position, gradient, other)
    if (op.kind in (Kind.SQUARE, Kind.MULTIPLY) or operands.is_euclidean_norm(op)) and all(
        t.owner for t in gradient.terms
    ):
        return summarised([gradient], position)
    if transfer in forward.POOLING:
        return replace(summarised([gradient], position), is_incomplete=True)
    if transfer is Transfer.UNKNOWN:
        return gradient.unproven(f"its gradient passes {op.type}, an op that progdiff does not know", is_lost=True)
    return gradient.unproven(
        "its gradient is compressed" if op.kind is Kind.COMPRESS else f"its gradient passes {op.type}"
    )


def how_it_spoils(flow: Flow, position: int) -> str | None:
    """What an op does to a gradient that neither its placement nor its scale shows."""
    op = flow.ops[position]
    is_whole_number = op.kind is Kind.CAST and "float" not in (flow.var(op.output_names[0]).dtype or "float")
    if is_whole_number or op.spec.name in ROUND_VALUES:
        return "rounded"
    return "reordered" if op.spec.name in REORDER_VALUES else None


def apply(state: State, position: int, output: str, inputs: list[Value]) -> Value:
    """`inputs` has the op's data operand first, and at least one gradient."""
    result = _apply(state, position, output, inputs)
    if isinstance(result, Gradient) and how_it_spoils(state.flow, position):
        result = result.changed(lambda term: replace(term, trail=(*term.trail, position)) if term.owner else term)
    owner = before_cast(differentiated(output))
    if not isinstance(result, Gradient) or not is_gradient(output) or owner not in state.parameters:
        return result
    # An op that is not called a gradient op can finish a parameter's gradient too, as the mirror of a scale does.
    return replace(
        result, terms=tuple(t if t.owner else replace(t, owner=owner, source=position, trail=()) for t in result.terms)
    )


def on_summaries(state: State, position: int, inputs: list[Value]) -> Summary:
    op, summaries = state.flow.ops[position], [value for value in inputs if isinstance(value, Summary)]
    if root := next((summary for summary in summaries if summary.root is not None), None):
        return root
    shares = tuple(share for summary in summaries for share in summary.shares)
    is_incomplete = any(summary.is_incomplete for summary in summaries) or op.spec.transfer is Transfer.UNKNOWN
    if op.kind in (Kind.SCALE, Kind.MULTIPLY, Kind.DIVIDE):
        others = [value if isinstance(value, Tensor) else Tensor(()) for value in inputs]
        factor = forward.constant_factor(state, position, others)
        shares = tuple(
            own._replace(factor=None if factor is None else own.factor and own.factor * factor) for own in shares
        )
    if op.kind is Kind.SQRT or operands.is_euclidean_norm(op):  # the norm of norms is the norm of all
        return state.norms.setdefault(position, Summary(shares, position, is_incomplete))
    return Summary(shares, None, is_incomplete)
