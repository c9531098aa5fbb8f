"""Picks and applies the transfer function of one op."""

from msgspec.structs import replace

from progdiff.checks.placement import backward, forward, gradient_ops
from progdiff.checks.placement.collectives import communicate, owned
from progdiff.checks.placement.frame import Arrival, Frame, flattened
from progdiff.checks.placement.values import PARTIAL, REPLICATED, Doubt, Gradient, Summary, Tensor, Term, Value, placed
from progdiff.ir import operands
from progdiff.ir.catalogue import Transfer
from progdiff.ir.kinds import COLLECTIVES, CONTROL, Kind
from progdiff.ir.names import NO_VARIABLE, is_borrowed, is_gradient

Results = dict[str, Value]


def _ordered_inputs(frame: Frame, position: int) -> list[Value]:
    op = frame.flow.ops[position]
    data = operands.data_inputs(op)
    taken = set(data)
    others = [name for names in op.inputs.values() for name in names if name not in taken]
    return [frame.read(name) for name in (data if op.kind is Kind.DEPEND else (*data, *others))]


def _local(frame: Frame, position: int, output: str, inputs: list[Value]) -> Value:
    op = frame.flow.ops[position]
    members = frame.members.get(output)
    buffers = [value for value in inputs if isinstance(value, list)]
    if members and buffers and all(len(buffer) == len(members) for buffer in buffers):
        return [
            _local(frame, position, member, [value[at] if isinstance(value, list) else value for value in inputs])
            for at, member in enumerate(members)
        ]
    inputs = flattened(inputs)
    tensors = [value for value in inputs if isinstance(value, Tensor)]
    if len(tensors) == len(inputs) or op.spec.transfer is Transfer.SHAPE:
        return forward.compute(frame, position, tensors)
    if any(isinstance(value, Gradient) for value in inputs):
        if (
            len(buffers) == 1
            and op.kind in (Kind.SQUARE, Kind.MULTIPLY)
            and all(isinstance(v, Gradient) for v in inputs)
        ):
            return gradient_ops.summarised(inputs, position)
        if buffers and op.spec.transfer is not Transfer.ADDITIVE:
            terms = [term for value in inputs if isinstance(value, Gradient) for term in value.terms]
            inputs = [backward.joined(terms), *(value for value in inputs if not isinstance(value, Gradient))]
        found = gradient_ops.apply(frame, position, output, inputs)
        is_named = isinstance(found, Gradient) and is_gradient(output)
        return (
            backward.named_after_parameter(frame, position, output, found)
            if is_named and isinstance(found, Gradient)
            else found
        )
    return gradient_ops.on_summaries(frame, position, inputs)


def _fill(frame: Frame, position: int) -> Results:
    op = frame.flow.ops[position]
    if (loss := backward.loss_of(frame, position)) is not None:
        return {op.output_names[0]: backward.start(frame, position, loss)}
    inputs = [value for value in flattened(_ordered_inputs(frame, position)) if isinstance(value, Tensor)]
    constant = frame.flow.filled_value(position)
    value = Tensor(frame.whole, constant=constant) if constant is not None else forward.compute(frame, position, inputs)
    if op.phase == "optimize" and any(
        frame.flow.ops[user].kind is Kind.ALL_REDUCE for user in frame.flow.users(position)
    ):
        return dict.fromkeys(op.output_names, Summary(()) if constant == 0 else value)  # a norm with nothing in it
    return {name: value for name in op.output_names if not is_borrowed(name)}


def _update(frame: Frame, position: int) -> Results:
    op, flow = frame.flow.ops[position], frame.flow
    rate = next(iter(flattened([frame.read(name) for name in operands.learning_rates(op)])), None)
    given = flattened([frame.read(name) for name in operands.update_gradients(op)])
    parameters = [route.parameter for route in frame.group.routes_of[position]]
    for parameter, value in zip(parameters, given if len(given) == len(parameters) else given[:1] * len(parameters)):
        terms = value.terms if isinstance(value, Gradient) else ()
        terms = tuple(term for term in terms if term.owner == parameter) or terms
        if op.spec.reduces_gradients:
            terms = tuple(_reduced_inside(frame, position, term) for term in terms)
        frame.outcome.arrivals.append(Arrival(parameter, position, terms, value, rate))
    _note_flag(frame, position)
    if frame.group.main.dialect == "eager" and not frame.outcome.arrivals[: -len(parameters)]:
        _note_flag_of_script(frame, position)
    return {name: frame.read(name) for name in operands.updated_parameters(op) if name in flow.persistent}


def _reduced_inside(frame: Frame, position: int, term: Term) -> Term:
    attrs = frame.flow.ops[position].attrs
    rings = attrs.get("ring_ids", attrs.get("ring_id", 0))
    axes = frame.mesh.spans.get(rings[0] if isinstance(rings, list) and rings else rings, ())
    for axis in axes if attrs.get("nranks") != 1 else ():
        size = frame.mesh.axes[axis].size
        factor = (1 if term.places[axis] is PARTIAL else size) / (1 if attrs.get("is_grad_scaled_by_nranks") else size)
        term = replace(term, places=placed(term.places, axis, REPLICATED), factor=term.factor and term.factor * factor)
    return replace(term, trail=(*term.trail, position))


def _note_flag(frame: Frame, position: int) -> None:
    for name in operands.operand(frame.flow.ops[position], "overflow"):
        if isinstance(flag := frame.read(name), Summary) and flag not in frame.outcome.flags.values():
            frame.outcome.flags[position] = flag


def _note_flag_of_script(frame: Frame, update: int) -> None:
    """Eager code reads the flag in Python, in the last form that it has before the first update."""
    flow, unscalings = frame.flow, frame.flow.of_kind(Kind.UNSCALE)
    for position in reversed(range(unscalings[0], update) if unscalings else ()):
        for value in frame.outcome.results.get(position, {}).values():
            if isinstance(value, Summary) and value.parts and all(part.reader in unscalings for part in value.parts):
                frame.outcome.flags[update] = value
                return
        if operands.reduction_of(flow.ops[position]) == "max":
            return  # it may have come to this one by way of Python


def _amp(frame: Frame, position: int) -> Results:
    op = frame.flow.ops[position]
    given = [frame.read(name) for name in operands.data_inputs(op)]
    if op.kind is Kind.LOSS_SCALE_UPDATE:
        _note_flag(frame, position)
        return dict(zip(operands.data_outputs(op), given))

    def unscaled(value: Value) -> Value:
        if isinstance(value, list):
            return [unscaled(member) for member in value]
        return gradient_ops.unscaled(value, position) if isinstance(value, Gradient) else value

    flags: Results = dict.fromkeys(operands.result(op, "overflow"), gradient_ops.summarised(given, position))
    return dict(zip(operands.data_outputs(op), map(unscaled, given))) | flags


def _collective(frame: Frame, position: int) -> Results:
    op, inputs = frame.flow.ops[position], _ordered_inputs(frame, position)
    if not inputs:
        return {}
    value = inputs[0]
    if operands.completes_transfer(op):
        return dict.fromkeys(op.output_names, value)
    if op.kind in (Kind.SPLIT_LOSS, Kind.FUSED_COLLECTIVE):
        tensors = [found for found in flattened(inputs) if isinstance(found, Tensor)]
        value = replace(tensors[0], has_weights=any(found.has_weights for found in tensors), parameter=None)
    elif op.kind is Kind.SPLIT_INPUT and isinstance(value, Gradient) and op.spec.on_last_dimension:
        return dict.fromkeys(op.output_names, gradient_ops.sliced(frame, position, value, frame.axes_of(op)))
    result = communicate(frame, position, value, frame.axes_of(op))
    results = dict.fromkeys(op.output_names, result)
    if op.kind is Kind.REDUCE_SCATTER and isinstance(result, list):
        reduced = dict(zip(frame.members.get(op.input_names[0], ()), result))
        own = frame.members.get(op.output_names[0], ())
        if own and reduced.keys() >= set(own):  # it writes this rank's stretch of the same buffer
            return {name: owned(reduced[name], frame.axes_of(op)) for name in own}
    if op.kind is Kind.SPLIT_LOSS:  # its softmax stays split
        results |= {
            name: inputs[0]
            for name in op.output_names
            if frame.flow.var(name).shape == frame.flow.var(operands.data_inputs(op)[0]).shape
        }
    return results


def _structure(frame: Frame, position: int) -> Results:
    op, inputs = frame.flow.ops[position], _ordered_inputs(frame, position)
    if op.kind is Kind.PACK:
        return {output: [frame.read(name) for name in op.input_names] for output in op.output_names}
    if op.kind is Kind.UNPACK:
        members = inputs[0] if isinstance(inputs[0], list) else [inputs[0]] * len(op.output_names)
        index = operands.integer_attr(op, "index")
        return dict(zip(op.output_names, members if index is None or index >= len(members) else members[index:]))
    if op.kind is Kind.COALESCE:
        members_written = operands.result(op, "members")
        if op.attrs.get("copy_data"):
            return dict(zip(members_written, inputs))
        return {name: Tensor(frame.whole, constant=0.0) for name in members_written if name not in frame.parameters}
    if op.kind is Kind.FEED:
        return dict.fromkeys(op.output_names, Tensor(frame.batch, has_data=True))
    condition = next(iter(flattened([frame.read(name) for name in operands.conditions(op)])), None)
    if isinstance(condition, Tensor):
        frame.outcome.conditions[position] = condition
    if frame.group.main.dialect == "desc":
        return {}
    # A region's results come from ops that have not been looked at yet.
    doubt = Doubt(
        f"it depends on what {op.type} returns",
        frame.batch != (frame.batch[:1] * len(frame.batch)) or any(use.split for use in frame.uses),
    )
    return dict.fromkeys(op.output_names, Tensor(frame.batch, doubt=doubt, has_data=True, has_weights=True))


_TRANSFER_BY_KIND = {
    Kind.UPDATE: _update,
    **dict.fromkeys((*COLLECTIVES, Kind.SPLIT_INPUT), _collective),
    **dict.fromkeys((Kind.CONSTANT, Kind.FILL), _fill),
    **dict.fromkeys((Kind.UNSCALE, Kind.LOSS_SCALE_UPDATE), _amp),
    **dict.fromkeys((*CONTROL, Kind.PACK, Kind.UNPACK, Kind.COALESCE, Kind.FEED), _structure),
}


def execute(frame: Frame, position: int) -> Results:
    op = frame.flow.ops[position]
    kind = op.kind
    if op.spec.forward is not None:
        return backward.differentiate(frame, position)
    if kind in _TRANSFER_BY_KIND:
        return _TRANSFER_BY_KIND[kind](frame, position)
    outputs = [name for name in op.output_names if name != NO_VARIABLE]
    if kind is Kind.DEPEND:
        return {name: frame.read(operands.carried_input(op, name) or name) for name in outputs}
    if not outputs:
        return {}
    main_output = next(iter(operands.data_outputs(op)), outputs[0])
    value = _local(frame, position, main_output, _ordered_inputs(frame, position))
    if op.spec.transfer is Transfer.RESHAPE and isinstance(value, Gradient) and operands.data_outputs(op)[1:]:
        by_owner: dict[str | None, list[Term]] = {}
        for term in value.terms:
            by_owner.setdefault(term.owner, []).append(term)
        if len(by_owner) == len(outputs):  # a buffer of gradients is taken apart again
            return {name: Gradient(tuple(terms)) for name, terms in zip(outputs, by_owner.values())}
    # A gradient's op also writes state of its own, which is no gradient.
    return dict.fromkeys(operands.data_outputs(op) if kind is Kind.COMPRESS else outputs, value)
