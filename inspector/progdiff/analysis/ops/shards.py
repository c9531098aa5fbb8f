"""Ops on the shards of a tensor. One rule serves every family that has an equation, and another serves reshapes."""

from progdiff.analysis.assume import Assumption
from progdiff.analysis.domain import PARTIALS, REPLICATED, SHARDS, SLICED, SPLIT, UNKNOWN, Misuse, Placement, Tensor
from progdiff.analysis.state import State
from progdiff.ir import dimensions
from progdiff.ir.catalogue import Transfer
from progdiff.ir.dimensions import Equation, Labels

#: An operand: what is known of it, its placement on the axis, and the labels of its dimensions.
_Operand = tuple[Tensor, Placement, Labels]


def _reshaped(state: State, position: int, name: str, shard: Placement) -> Placement:
    before, after = state.flow.var(name).shape, dimensions.result_shape(state.flow, position)
    cut = (
        dimensions.after_reshape(before, after, shard.dim, shard.block)
        if before and after and shard.dim is not None
        else None
    )
    return Placement(shard.kind, *cut) if cut else UNKNOWN


def _possible_labels(equation: Equation, given: list[_Operand]) -> list[int]:
    """Where only weights are split: the labels that they can be cut along for the op to make sense."""
    weights = [labels for _, place, labels in given if place == SPLIT]
    whole = {label for _, place, labels in given if place == REPLICATED for label in labels}
    shared = [label for label in weights[0] if label is not None and all(label in labels for labels in weights)]
    free = [label for label in shared if label not in whole | equation.needs_whole]
    return [label for label in free if label in equation.result] or free or shared[:1]


def _along(state: State, equation: Equation, given: list[_Operand], label: int, is_product: bool) -> Placement | Misuse:
    shards = [place for _, place, _ in given if place.bare in SHARDS]
    if label in equation.needs_whole:
        return Misuse.NOT_GATHERED
    for tensor, place, labels in given:
        is_cut_there = label in labels and (place.dim is None or labels[place.dim] == label)
        if place.bare in SHARDS and not is_cut_there:
            return Misuse.NOT_GATHERED if is_product else UNKNOWN
        if place == REPLICATED and label in labels and tensor.constant is None:
            if label in equation.combines:
                return Misuse.NOT_GATHERED
            if tensor.has_weights:
                return UNKNOWN
            state.assumptions.add(Assumption.SHARED_TABLES)
    if len({place.block for place in shards}) > 1:
        return UNKNOWN
    if label in equation.combines:
        return PARTIALS[equation.combines[label]]
    is_of_weights = any(place.bare == SPLIT for place in shards)
    if label in equation.rearranges:
        if not is_of_weights or shards[0].block:
            return UNKNOWN
        state.assumptions.add(Assumption.SHARD_ORDER)
    if label not in equation.result:
        return UNKNOWN
    return Placement((SPLIT if is_of_weights else SLICED).kind, equation.result.index(label), shards[0].block)


def placement_after(state: State, position: int, axis: int) -> Placement | Misuse:
    """For an op that is given shards, and otherwise only replicated values."""
    flow, spec = state.flow, state.flow.ops[position].spec
    names = dimensions.tensor_operands(flow, position)
    tensors = [value for name in names if isinstance(value := state.read(name), Tensor)]
    places = [state.shard_of(tensor, axis) for tensor in tensors]
    shards = [(tensor, place) for tensor, place in zip(tensors, places) if place.bare in SHARDS]
    if (
        not shards
        or len(tensors) < len(names)
        or any(tensor.has_data and place.dim is None for tensor, place in shards)
    ):
        return UNKNOWN
    equation = dimensions.equation_of(flow, position)
    if equation is None:
        sizes = flow.var(names[0]).elements, flow.var(flow.ops[position].output_names[0]).elements
        if spec.dimensions == "reshape" or (spec.transfer is Transfer.SLICE and sizes[0] == sizes[1] is not None):
            return SPLIT if places[0] == SPLIT else _reshaped(state, position, names[0], places[0])
        return UNKNOWN
    given = list(zip(tensors, places, equation.inputs))
    decided = [labels[place.dim] for _, place, labels in given if place.dim is not None and place.dim < len(labels)]
    possible = decided[:1] or _possible_labels(equation, given)
    if len(possible) > 1 and not any(tensor.has_data for tensor in tensors) and not equation.combines:
        return SPLIT
    if not possible or (label := possible[0]) is None:
        return UNKNOWN
    for tensor, place, labels in given:
        if place == SPLIT and tensor.parameter and label in labels:
            state.split_dims[tensor.parameter, axis] = labels.index(label)
    return _along(state, equation, given, label, spec.transfer is Transfer.CONTRACTION)
