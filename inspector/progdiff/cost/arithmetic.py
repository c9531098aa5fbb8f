"""The floating-point operations of an op. As in the textbooks, only matrix products and convolutions count."""

from progdiff.ir.flow import Flow
from progdiff.ir.names import is_gradient

_INPUT, _WEIGHT = ("X", "Input", "0"), ("Y", "W", "Filter", "1")
_TRANSPOSED = ("trans_x", "transpose_x", "transpose_X")


def _value_in(flow: Flow, position: int, slots: tuple[str, ...]) -> int | None:
    return next((value for slot, value in zip(flow.read_slots[position], flow.reads[position]) if slot in slots), None)


def flops_of(flow: Flow, position: int, counts: list[int | None]) -> int | None:
    """None if it cannot be known."""
    op = flow.ops[position]
    product = (op.spec.forward or op.spec).product
    if product is None:
        return 0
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
