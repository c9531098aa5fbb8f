"""Picks and applies the rule of one op. The rules of updates, of AMP and of structure are here too."""

from msgspec.structs import replace

from progdiff.analysis.domain import (
    PARTIAL,
    REPLICATED,
    UNKNOWN,
    Gradient,
    Summary,
    Tensor,
    Term,
    Value,
    flattened,
    placed,
)
from progdiff.analysis.ops import backward, forward, gradients
from progdiff.analysis.ops.collectives import communicate, owned, scattered_on
from progdiff.analysis.state import State, Update
from progdiff.ir import operands
from progdiff.ir.catalogue import Transfer
from progdiff.ir.kinds import COLLECTIVES, CONTROL, Kind
from progdiff.ir.names import NO_VARIABLE, is_borrowed
from progdiff.ir.program import Op

Results = dict[str, Value]


def _inputs(state: State, position: int) -> list[Value]:
    return [state.read(name) for name in operands.in_order(state.flow.ops[position])]


def _local(state: State, position: int, output: str, inputs: list[Value]) -> Value:
    op, members = state.flow.ops[position], state.members.get(output)
    buffers = [value for value in inputs if isinstance(value, list)]
    if members and buffers and all(len(buffer) == len(members) for buffer in buffers):
        return [
            _local(state, position, member, [value[at] if isinstance(value, list) else value for value in inputs])
            for at, member in enumerate(members)
        ]
    inputs = flattened(inputs)
    tensors = [value for value in inputs if isinstance(value, Tensor)]
    if len(tensors) == len(inputs) or op.spec.transfer is Transfer.SHAPE:
        return forward.compute(state, position, tensors)
    terms = [term for value in inputs if isinstance(value, Gradient) for term in value.terms]
    if not any(isinstance(value, Gradient) for value in inputs):
        return gradients.on_summaries(state, position, inputs)
    if len(buffers) == 1 and op.kind in (Kind.SQUARE, Kind.MULTIPLY) and all(isinstance(v, Gradient) for v in inputs):
        return gradients.summarised(inputs, position)
    if buffers and op.spec.transfer is not Transfer.ADDITIVE:
        inputs = [backward.as_summand(terms, position), *(value for value in inputs if not isinstance(value, Gradient))]
    return gradients.apply(state, position, output, inputs)


def _fill(state: State, position: int) -> Results:
    flow, op = state.flow, state.flow.ops[position]
    if (loss := backward.loss_of(state, position)) is not None:
        return {op.output_names[0]: backward.start(state, position, loss)}
    if op.kind is Kind.FILL and op.spec.transfer is not Transfer.SHAPE:  # it fills only a part
        return dict.fromkeys(op.output_names, _local(state, position, op.output_names[0], _inputs(state, position)))
    value = forward.compute(state, position, [])
    if (
        op.phase == "optimize"
        and value.constant == 0
        and any(flow.ops[at].kind is Kind.ALL_REDUCE for at in flow.users(position))
    ):
        return dict.fromkeys(op.output_names, Summary(()))  # a norm with nothing in it
    return {name: value for name in op.output_names if not is_borrowed(name)}


def _reduced_inside(state: State, position: int, term: Term) -> Term:
    attrs = state.flow.ops[position].attrs
    rings = attrs.get("ring_ids", attrs.get("ring_id", 0))
    axes = state.mesh.spans.get(rings[0] if isinstance(rings, list) and rings else rings, ())
    for axis in axes if attrs.get("nranks") != 1 else ():
        size = state.mesh.axes[axis].size
        factor = (1 if term.places[axis] == PARTIAL else size) / (1 if attrs.get("is_grad_scaled_by_nranks") else size)
        term = replace(term, places=placed(term.places, axis, REPLICATED), factor=term.factor and term.factor * factor)
    return replace(term, trail=(*term.trail, position))


def _updated(state: State, position: int, name: str) -> Value:
    """Under LocalSGD each rank's parameter is a term of the mean that the ranks are to come back to."""
    if not state.group.is_local_sgd:
        return state.read(name)
    places = tuple(PARTIAL if use.has_own_batches else REPLICATED for use in state.uses)
    size = state.mesh.size_of(tuple(axis for axis, place in enumerate(places) if place == PARTIAL))
    return Gradient((Term(places, float(size), None, name, owner=name, source=position),))


def _is_slice_for_whole(state: State, op: Op, parameter: str, gradient: str) -> bool:
    """A trace gives a parameter's name to its slices too."""
    if state.program.traits.is_recorded or parameter not in op.input_names:
        return False
    whole, given = state.flow.var(parameter).elements, state.flow.var(gradient).elements
    return whole is not None and given is not None and given < whole


def _update(state: State, position: int) -> Results:
    op, routes = state.flow.ops[position], state.group.routes_of.get(position, [])
    rate = next(iter(flattened([state.read(name) for name in operands.learning_rates(op)])), None)
    given = flattened([state.read(name) for name in operands.update_gradients(op)])
    if state.program.traits.is_recorded and not state.updates:
        _note_flag_of_script(state, position)
    for route, value in zip(routes, given if len(given) == len(routes) else given[:1] * len(routes)):
        terms = value.terms if isinstance(value, Gradient) else ()
        terms = tuple(term for term in terms if term.owner == route.parameter) or terms
        if op.spec.reduces_gradients:
            terms = tuple(_reduced_inside(state, position, term) for term in terms)
        if _is_slice_for_whole(state, op, route.parameter, route.gradient):
            reason = "a slice of its gradient updates the whole of it"
            terms = tuple(replace(term, unproven=reason) if scattered_on(term) else term for term in terms)
        state.updates.append(Update(route.parameter, position, route.gradient, value, terms, rate))
    _note_flag(state, position)
    return {
        name: _updated(state, position, name)
        for name in operands.updated_parameters(op)
        if name in state.flow.persistent
    }


def _note_flag(state: State, position: int) -> None:
    for name in operands.operand(state.flow.ops[position], "overflow"):
        if isinstance(flag := state.read(name), Summary) and flag not in state.flags.values():
            state.flags[position] = flag


def _note_flag_of_script(state: State, update: int) -> None:
    """Eager code reads the flag in Python, in the last form that it has before the first update."""
    flow, unscalings = state.flow, state.flow.of_kind(Kind.UNSCALE)
    for position in reversed(range(unscalings[0], update) if unscalings else ()):
        for value in state.results.get(position, {}).values():
            if isinstance(value, Summary) and value.shares and all(own.reader in unscalings for own in value.shares):
                state.flags[update] = value
                return
        if operands.reduction_of(flow.ops[position]) == "max":
            return  # it may have come to this one by way of Python


def _amp(state: State, position: int) -> Results:
    op = state.flow.ops[position]
    given = [state.read(name) for name in operands.data_inputs(op)]
    if op.kind is Kind.LOSS_SCALE_UPDATE:
        _note_flag(state, position)
        return dict(zip(operands.data_outputs(op), given))

    def unscaled(value: Value) -> Value:
        if isinstance(value, list):
            return [unscaled(member) for member in value]
        return gradients.unscaled(value, position) if isinstance(value, Gradient) else value

    flags: Results = dict.fromkeys(operands.result(op, "overflow"), gradients.summarised(given, position))
    return dict(zip(operands.data_outputs(op), map(unscaled, given))) | flags


def _collective(state: State, position: int) -> Results:
    flow, op, inputs = state.flow, state.flow.ops[position], _inputs(state, position)
    if not inputs or operands.completes_transfer(op):
        return dict.fromkeys(op.output_names, inputs[0]) if inputs else {}
    value, axes = inputs[0], state.axes_of(op)
    if op.kind in (Kind.SPLIT_LOSS, Kind.FUSED_COLLECTIVE):
        tensors = [tensor for tensor in flattened(inputs) if isinstance(tensor, Tensor)]
        value = replace(tensors[0], has_weights=any(tensor.has_weights for tensor in tensors), parameter=None)
    elif op.kind is Kind.SPLIT_INPUT and isinstance(value, Gradient) and op.spec.on_last_dimension:
        return dict.fromkeys(op.output_names, gradients.sliced(state, position, value, axes))
    result = communicate(state, position, value, axes)
    if op.kind is Kind.REDUCE_SCATTER and isinstance(result, list):
        reduced, own = (
            dict(zip(state.members.get(op.input_names[0], ()), result)),
            state.members.get(op.output_names[0]),
        )
        if own and reduced.keys() >= set(own):  # it writes this rank's stretch of the same buffer
            return {name: owned(reduced[name], axes) for name in own}
    stays_split = flow.var(operands.data_inputs(op)[0]).shape if op.kind is Kind.SPLIT_LOSS else False  # its softmax
    return {name: inputs[0] if flow.var(name).shape == stays_split else result for name in op.output_names}


def _structure(state: State, position: int) -> Results:
    op, inputs = state.flow.ops[position], _inputs(state, position)
    if op.kind is Kind.PACK:
        return {output: [state.read(name) for name in op.input_names] for output in op.output_names}
    if op.kind is Kind.UNPACK:
        members = inputs[0] if isinstance(inputs[0], list) else [inputs[0]] * len(op.output_names)
        index = operands.integer_attr(op, "index")
        return dict(zip(op.output_names, members if index is None or index >= len(members) else members[index:]))
    if op.kind is Kind.COALESCE:
        written = operands.result(op, "members")
        if op.attrs.get("copy_data"):
            return dict(zip(written, inputs))
        return {name: Tensor(state.whole, constant=0.0) for name in written if name not in state.parameters}
    if op.kind is Kind.FEED:
        return dict.fromkeys(op.output_names, Tensor(state.batch, has_data=True))
    conditions = flattened([state.read(name) for name in operands.conditions(op)])
    if conditions and isinstance(conditions[0], Tensor):
        state.conditions[position] = conditions[0]
    if state.program.traits.lists_block_operands:
        return {}
    places = tuple(UNKNOWN if use.split else place for use, place in zip(state.uses, state.batch))
    returned = Tensor(places, unproven=f"it depends on what {op.type} returns", has_data=True, has_weights=True)
    return dict.fromkeys(op.output_names, returned)


_RULES = {
    Kind.UPDATE: _update,
    **dict.fromkeys((*COLLECTIVES, Kind.SPLIT_INPUT), _collective),
    **dict.fromkeys((Kind.CONSTANT, Kind.FILL), _fill),
    **dict.fromkeys((Kind.UNSCALE, Kind.LOSS_SCALE_UPDATE), _amp),
    **dict.fromkeys((*CONTROL, Kind.PACK, Kind.UNPACK, Kind.COALESCE, Kind.FEED), _structure),
}


def execute(state: State, position: int) -> Results:
    op = state.flow.ops[position]
    if op.spec.forward is not None:
        return backward.differentiate(state, position)
    if op.kind in _RULES:
        return _RULES[op.kind](state, position)
    outputs = [name for name in op.output_names if name != NO_VARIABLE]
    if op.kind is Kind.DEPEND or not outputs:
        return {name: state.read(operands.carried_input(op, name) or name) for name in outputs}
    main = operands.result(op, "main") or outputs
    value = _local(state, position, main[0], _inputs(state, position))
    if isinstance(value, Gradient) and op.spec.transfer is Transfer.RESHAPE and main[1:]:
        owners = list(dict.fromkeys(term.owner for term in value.terms))
        if len(owners) == len(outputs):  # a buffer of gradients is taken apart again
            return {
                name: Gradient(tuple(t for t in value.terms if t.owner == own)) for name, own in zip(outputs, owners)
            }
    if op.kind is Kind.COMPRESS:  # it also writes state of its own, which is no gradient
        return dict.fromkeys(operands.data_outputs(op), value)
    results = dict.fromkeys(outputs, value)
    if isinstance(value, Tensor) and len(outputs) > len(main) and op.spec.dimensions != "heads":
        # The dimension of a shard is known only for results of the main one's rank.
        rank, bare = len(state.flow.var(main[0]).shape or ()), tuple(place.bare for place in value.places)
        results |= {
            name: replace(value, places=bare) for name in outputs if len(state.flow.var(name).shape or ()) != rank
        }
    return results
