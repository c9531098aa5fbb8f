"""The floating-point operations of an op. As in the textbooks, only matrix products and convolutions count."""

from progdiff.ir.catalogue import OpSpec
from progdiff.ir.flow import Flow
from progdiff.ir.names import is_gradient

_INPUT, _WEIGHT = ("X", "Input", "0"), ("Y", "W", "Filter", "1")
_TRANSPOSED = ("trans_x", "transpose_x", "transpose_X")


def _value_in(flow: Flow, position: int, slots: tuple[str, ...]) -> int | None:
    return next((value for slot, value in zip(flow.read_slots[position], flow.reads[position]) if slot in slots), None)


def _of_attention(flow: Flow, position: int, counts: list[int | None]) -> int | None:
    """The scores, and their product with the values. Masked scores count, as they do where attention is spelled out."""
    queries = _value_in(flow, position, ("0", "q", "query"))
    keys = _value_in(flow, position, ("1", "k", "key"))
    shape = flow.var(flow.name[queries]).shape if queries is not None else None
    if queries is None or not shape or (elements := counts[queries]) is None:
        return None
    if len(shape) == 5:  # the groups of queries are packed with one of keys and one of values
        return 4 * elements * (shape[2] - 2) // shape[2] * shape[1] if shape[1] > 0 else None
    length = (flow.var(flow.name[keys]).shape or (0, -1))[1] if keys is not None else -1
    return 4 * elements * length if length > 0 else None


def _of_block(flow: Flow, position: int, counts: list[int | None], spec: OpSpec) -> int | None:
    """Each token meets every element of the block's matrices."""
    given, slots = _value_in(flow, position, _INPUT), flow.read_slots[position]
    matrices = [
        counts[value] or 0 for slot, value in zip(slots, flow.reads[position]) if slot in spec.slots("matrices")
    ]
    shape = flow.var(flow.name[given]).shape if given is not None else None
    if given is None or not shape or min(shape[1:], default=0) <= 0 or not counts[given] or len(matrices) != 2:
        return None
    attention = 4 * shape[1] * min(matrices) // shape[-1] if spec.product == "attention block" else 0
    return (counts[given] or 0) // shape[-1] * (2 * sum(matrices) + attention)


def flops_of(flow: Flow, position: int, counts: list[int | None]) -> int | None:
    """None if it cannot be known."""
    op = flow.ops[position]
    product = (op.spec.forward or op.spec).product
    if product is None:
        return 0
    if product in ("attention", "block", "attention block"):
        spec = op.spec.forward or op.spec
        once = (
            _of_attention(flow, position, counts) if product == "attention" else _of_block(flow, position, counts, spec)
        )
        return once and once * (2 if op.spec.forward else 1)
    given, weight = (_value_in(flow, position, slots) for slots in (_INPUT, _WEIGHT))
    if product == "inside" or given is None or weight is None or not flow.writes[position]:
        return None
    result, times = flow.writes[position][0], 1
    if op.spec.forward:
        # The gradient of each operand costs as much as the product itself.
        slots, reads = flow.read_slots[position], flow.reads[position]
        result = next((value for slot, value in zip(slots, reads) if is_gradient(slot)), reads[-1])
        times = sum(slot.partition("@")[0] in _INPUT + _WEIGHT for slot in flow.write_slots[position])
    given_shape, weight_shape, result_shape = (flow.var(flow.name[value]).shape for value in (given, weight, result))
    outputs, weights = counts[given if product == "transposed" else result], counts[weight]
    if outputs is None or weights is None or not (given_shape and weight_shape):
        return None
    if product == "matrix":
        depth = given_shape[-2 if given_shape[1:] and any(map(op.attrs.get, _TRANSPOSED)) else -1]
    else:
        depth = weights // (((result_shape or (1,))[-1] if product == "flattened" else weight_shape[0]) or 1)
    return 2 * outputs * depth * times if depth >= 0 else None
