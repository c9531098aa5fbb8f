"""The transfer functions of ops that add up, scale, clip or summarise gradients on one rank."""

from typing import Any

from msgspec.structs import replace

from progdiff.checks.placement import backward, forward
from progdiff.checks.placement.frame import Frame, flattened
from progdiff.checks.placement.values import (
    BATCH,
    PARTIAL,
    REPLICATED,
    SHARDED,
    VARYING,
    Doubt,
    Gradient,
    Part,
    Places,
    Slip,
    Summary,
    Tensor,
    Term,
    Value,
    placed,
)
from progdiff.ir import operands
from progdiff.ir.catalogue import Transfer
from progdiff.ir.kinds import Kind
from progdiff.ir.names import is_gradient

_PASSES = frozenset({Transfer.LINEAR, Transfer.RESHAPE})


def each(gradient: Gradient, position: int, **changes: Any) -> Gradient:
    return Gradient(tuple(replace(term, trail=(*term.trail, position), **changes) for term in gradient.terms))


def scaled(gradient: Gradient, position: int, factor: float) -> Gradient:
    terms = (replace(t, factor=t.factor and t.factor * factor, trail=(*t.trail, position)) for t in gradient.terms)
    return Gradient(tuple(terms))


def lost(gradient: Gradient, reason: str, is_total: bool = False) -> Gradient:
    doubt = Doubt(reason, is_total)
    return Gradient(
        tuple(replace(t, factor=None, doubt=doubt if is_total else t.doubt or doubt) for t in gradient.terms)
    )


def summarised(gradients: list[Value], position: int) -> Summary:
    terms = [term for value in flattened(gradients) if isinstance(value, Gradient) for term in value.terms]
    places = {term.owner: term.places for term in sorted(terms, key=lambda term: PARTIAL in term.places)}
    is_incomplete = None in places or any(term.flaw or (term.doubt and term.doubt.is_total) for term in terms)
    return Summary(tuple(Part(name, found, position) for name, found in places.items() if name), None, is_incomplete)


def _is_of_the_model(frame: Frame, position: int, gradient: Gradient) -> bool:
    """Whether the op mirrors one of the forward pass, and is no factor that was put in afterwards."""
    op, flow = frame.flow.ops[position], frame.flow
    if op.phase != "backward" or any(term.owner for term in gradient.terms):
        return False
    return op.kind is not Kind.SCALE or (
        not flow.works_in_place(position) and flow.scale_factor(position) in frame.forward_scales
    )


def _times(frame: Frame, position: int, gradient: Gradient, other: Value) -> Gradient:
    op = frame.flow.ops[position]
    if isinstance(other, Summary):
        return each(gradient, position, clipped_by=other.root)
    if frame.group.gradients.unscales(position):
        return unscaled(gradient, position)
    if isinstance(other, Tensor) and other.constant is not None:
        is_divided = op.kind is Kind.DIVIDE
        if other.constant or not is_divided:
            return scaled(gradient, position, 1 / other.constant if is_divided else other.constant)
    if isinstance(other, Tensor) and not other.doubt:
        for term in gradient.terms:
            if any(own is REPLICATED and theirs in SHARDED for own, theirs in zip(term.places, other.places)):
                return each(gradient, position, flaw=frame.flaw(Slip.OWN_FACTOR, position, is_of_parameter=True))
    return lost(gradient, f"its gradient passes {op.type} with a factor that is not a constant")


def unscaled(gradient: Gradient, position: int) -> Gradient:
    return Gradient(
        tuple(replace(t, unscalings=(*t.unscalings, position), trail=(*t.trail, position)) for t in gradient.terms)
    )


def _with_coefficients_added(terms: list[Term], position: int) -> list[Term]:
    """Terms that began as the same finished gradient, as in `g + g`, are one."""
    added: list[Term] = []
    for term in terms:
        origin = (term.owner, term.source, term.places, term.seed, term.trail[:1])
        twins = (
            at for at, own in enumerate(added) if (own.owner, own.source, own.places, own.seed, own.trail[:1]) == origin
        )
        at = next(twins, None) if term.owner and term.trail and term.factor is not None else None
        if at is None or (factor := added[at].factor) is None:
            added.append(term)
        else:
            added[at] = replace(term, factor=factor + (term.factor or 0), trail=(*term.trail, position))
    return added


def _changed_by(frame: Frame, position: int, term: Term, places: Places) -> Term:
    """A parameter's gradient that was the same on all ranks meets a value that is not."""
    differs = any(own is REPLICATED and other in (BATCH, VARYING) for own, other in zip(term.places, places))
    if not (term.owner and differs) or term.flaw:
        return term
    return replace(term, flaw=frame.flaw(Slip.OWN_ADDITION, position, is_of_parameter=True))


def _added(frame: Frame, position: int, output: str, inputs: list[Value]) -> Gradient:
    """What is no gradient and the same on all ranks is weight decay, or an accumulator's earlier content."""
    op, flow = frame.flow.ops[position], frame.flow
    terms = [term for value in inputs if isinstance(value, Gradient) for term in value.terms]
    if op.kind is Kind.ADD and op.phase == "optimize":
        terms = _with_coefficients_added(terms, position)
    others = (frame.read(name) for name in op.input_names if not is_gradient(name) and name in flow.writers)
    for other in others if op.kind in (Kind.ADD, Kind.SUBTRACT) else ():
        if isinstance(other, Tensor) and not other.doubt:
            terms = [_changed_by(frame, position, term, other.places) for term in terms]
    is_kept = any(
        name in flow.persistent for name in (output, flow.buffer_of.get(output, ""), *frame.members.get(output, ()))
    )
    if op.kind is Kind.ADD and is_kept and {output, flow.buffer_of.get(output)} & set(op.input_names):
        terms = [
            replace(t, accumulations=(*t.accumulations, (position, output)), trail=(*t.trail, position)) for t in terms
        ]
    if op.kind is Kind.SUBTRACT:
        return lost(backward.joined(terms), f"its gradient passes {op.type}")
    return backward.joined(terms)


def sliced(frame: Frame, position: int, gradient: Gradient, axes: tuple[int, ...]) -> Gradient:
    """Each rank keeps its own slice."""
    terms: list[Term] = []
    for term in gradient.terms:
        for axis in axes:
            if term.places[axis] is PARTIAL:
                flaw = frame.flaw(Slip.ONE_PART_KEPT, position, term.origin, is_of_parameter=bool(term.owner))
                term = replace(term, flaw=term.flaw or flaw)
            term = replace(term, places=placed(term.places, axis, BATCH))
        terms.append(term)
    return Gradient(tuple(terms))


def _slice_axes(frame: Frame, position: int, gradient: Gradient) -> tuple[int, ...]:
    """The axes over which a slice divides a gradient. A slice of a buffer only takes one member out again."""
    op, flow = frame.flow.ops[position], frame.flow
    if op.kind is Kind.SPLIT_INPUT:
        return frame.axes_of(op)
    if differing := frame.axes_that_differ(position):
        return tuple(differing)
    whole, part = (flow.var(names[0]).elements for names in (operands.data_inputs(op), op.output_names))
    if any(term.owner for term in gradient.terms) or not (whole and part):
        return ()
    return tuple(
        at for at, axis in enumerate(frame.mesh.axes) if axis.size * part == whole and frame.batch[at] is BATCH
    )[:1]


def apply(frame: Frame, position: int, output: str, inputs: list[Value]) -> Value:
    """`inputs` has the op's data operand first, and at least one gradient."""
    op = frame.flow.ops[position]
    transfer, gradients = op.spec.transfer, [value for value in inputs if isinstance(value, Gradient)]
    gradient, other = gradients[0], next((value for value in inputs if value is not gradients[0]), None)
    if op.kind is Kind.UNTRACED:
        return lost(backward.joined([term for found in gradients for term in found.terms]), forward.UNTRACED, True)
    if transfer is Transfer.ADDITIVE:
        return _added(frame, position, output, inputs)
    if operands.draws_random_numbers(op) and not operands.has_fixed_seed(op) and op.phase == "optimize":
        return Gradient(tuple(_changed_by(frame, position, term, frame.batch) for term in gradient.terms))
    if transfer is Transfer.SLICE:
        return sliced(frame, position, gradient, _slice_axes(frame, position, gradient))
    if op.kind is Kind.COMPRESS:
        return lost(gradient, "its gradient is compressed")
    if _is_of_the_model(frame, position, gradient) and (op.kind is Kind.SCALE or transfer in _PASSES):
        return gradient
    if op.kind is Kind.SCALE:
        factor = frame.flow.scale_factor(position)
        if factor is None:
            return _times(frame, position, gradient, inputs[-1] if other else Tensor(frame.whole))
        return scaled(gradient, position, factor)
    if transfer in _PASSES or (op.kind is Kind.CLIP and op.phase != "forward"):
        return gradient
    if _is_of_the_model(frame, position, gradient):
        # A gradient that is spelled out in plain ops does not say which value it belongs to.
        return lost(gradient, f"its backward pass is spelled out in plain ops, such as {op.type}", bool(frame.whole))
    if op.kind in (Kind.MULTIPLY, Kind.DIVIDE) and other is not None and len(gradients) == 1:
        return _times(frame, position, gradient, other)
    is_square = op.kind in (Kind.SQUARE, Kind.MULTIPLY) or operands.is_euclidean_norm(op)
    if is_square and all(term.owner for term in gradient.terms):
        return summarised([gradient], position)
    if transfer in forward.POOLING:
        return replace(summarised([gradient], position), is_incomplete=True)
    if transfer is Transfer.UNKNOWN:
        return lost(gradient, f"its gradient passes {op.type}, an op that progdiff does not know", is_total=True)
    return lost(gradient, f"its gradient passes {op.type}")


def on_summaries(frame: Frame, position: int, inputs: list[Value]) -> Summary:
    op, summaries = frame.flow.ops[position], [value for value in inputs if isinstance(value, Summary)]
    if root := next((found for found in summaries if found.root is not None), None):
        return root
    parts = tuple(part for found in summaries for part in found.parts)
    is_incomplete = any(found.is_incomplete for found in summaries) or op.spec.transfer is Transfer.UNKNOWN
    if op.kind in (Kind.SCALE, Kind.MULTIPLY, Kind.DIVIDE):
        other = inputs[-1].constant if isinstance(inputs[-1], Tensor) else None
        factor = frame.flow.scale_factor(position) if op.kind is Kind.SCALE else other
        factor = 1 / factor if factor and op.kind is Kind.DIVIDE else factor
        parts = tuple(
            part._replace(factor=None if factor is None or part.factor is None else part.factor * factor)
            for part in parts
        )
    is_root = op.kind is Kind.SQRT or operands.is_euclidean_norm(op)  # the norm of norms is the norm of all
    found = Summary(parts, position if is_root else None, is_incomplete)
    if is_root:
        frame.outcome.norms[position] = found
    return found
