"""How the dimensions of an op's results follow from those of its operands.

Most ops have an equation, as in einsum: a product is `mk, kn -> mn`. Dimensions with one label run together, and a
label that no result has is summed over or needed whole. A reshape has no equation; `after_reshape` follows it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import takewhile
from math import prod
from typing import Any

from progdiff.ir import operands
from progdiff.ir.catalogue import Transfer
from progdiff.ir.flow import ENTRY, Flow
from progdiff.ir.kinds import Kind
from progdiff.ir.program import Op

Shape = tuple[int, ...]
#: One for each dimension. A dimension of size 1 that is broadcast has none.
Labels = tuple[int | None, ...]
_ROWS, _INNER, _COLUMNS = 100, 101, 102


@dataclass
class Equation:
    #: One for each of the operands that it was given.
    inputs: list[Labels]
    result: Labels
    #: The labels that it reduces, each with how: sum, mean, max or min.
    combines: dict[int, str] = field(default_factory=dict)
    #: The labels along which each result element needs all elements.
    needs_whole: set[int] = field(default_factory=set)
    #: The labels along which it cuts, joins or repeats.
    rearranges: set[int] = field(default_factory=set)


@dataclass
class Application:
    """An op with the shapes of its tensor operands and of its first result."""

    op: Op
    shapes: list[Shape]
    result: Shape
    #: The axes that it is given, as an attribute or a constant operand. None if it has none.
    axes: list[int] | None


def _aligned(shape: Shape, labels: Labels, sizes: Shape) -> Labels:
    """The labels of an operand that is broadcast against the last of these dimensions."""
    pairs = zip(shape[::-1], labels[::-1], sizes[::-1])
    own = [None if size == 1 != full else label for size, label, full in pairs]
    return (*[None] * (len(shape) - len(own)), *own[::-1])


def _numbered(shape: Shape) -> tuple[int, ...]:
    return tuple(range(len(shape)))


def _elementwise(given: Application) -> Equation | None:
    labels, start = _numbered(given.result), given.op.attrs.get("axis", -1)
    inputs = []
    for shape in given.shapes:
        end = start + len(shape) if start >= 0 and len(shape) < len(labels) else len(labels)
        inputs.append(_aligned(shape, labels[:end], given.result[:end]))
    return Equation(inputs, labels)


def _product(given: Application) -> Equation | None:
    if len(given.shapes) < 2 or min(map(len, given.shapes[:2])) < 2:
        return None
    result = (*_numbered(given.result[:-2]), _ROWS, _COLUMNS)
    inputs = []
    for shape, letter, matrix in zip(given.shapes, "xy", ((_ROWS, _INNER), (_INNER, _COLUMNS))):
        spellings = (
            f"trans_{letter}",
            f"transpose_{letter}",
            f"transpose_{letter.upper()}",
            *["transpose_weight"] * (letter == "y"),
        )
        order = matrix[::-1] if any(map(given.op.attrs.get, spellings)) else matrix
        inputs.append((*_aligned(shape[:-2], result[:-2], given.result[:-2]), *order))
    inputs += [_aligned(bias, result, given.result) for bias in given.shapes[2:]]
    if given.op.attrs.get("activation", "none") != "none":
        return Equation(inputs, result, needs_whole={_INNER})
    return Equation(inputs, result, {_INNER: "sum"})


def _flattened_product(given: Application) -> Equation | None:
    kept = _numbered(given.result[:-1])
    if [len(shape) for shape in given.shapes] != [len(given.result), 2]:
        return None
    return Equation([(*kept, _INNER), (_INNER, _COLUMNS)], (*kept, _COLUMNS), {_INNER: "sum"})


def _lookup(given: Application) -> Equation | None:
    """Only the split form knows which rows of the table it has, and gives zeros for the others."""
    ids, table = _numbered(given.result[:-1]), (_INNER, None if given.op.kind is Kind.SPLIT_LAYER else _COLUMNS)
    is_table = [name in operands.operand(given.op, "table") for name in operands.in_order(given.op)]
    inputs: list[Labels] = [table if has_rows else ids for has_rows in is_table]
    if given.op.kind is Kind.SPLIT_LAYER:
        return Equation(inputs, (*ids, None), {_INNER: "sum"})
    return Equation(inputs, (*ids, _COLUMNS))


def _reduction(given: Application) -> Equation | None:
    labels, attrs = _numbered(given.shapes[0]), given.op.attrs
    is_total = not given.axes or attrs.get("reduce_all") or attrs.get("asvector")
    reduced = set(labels) if is_total else {axis % len(labels) for axis in given.axes or ()}
    result: Labels = tuple(None if label in reduced else label for label in labels)
    if len(given.result) != len(labels):
        result = tuple(label for label in result if label is not None)
    if how := given.op.spec.combines:
        return Equation([labels], result, dict.fromkeys(reduced, how))
    return Equation([labels], result, needs_whole=reduced)


def _along_an_axis(given: Application) -> Equation | None:
    shape, attrs = given.shapes[0], given.op.attrs
    labels = _numbered(shape)
    if attrs.get("flatten"):
        whole = labels
    elif "begin_norm_axis" in attrs or "normalized_shape" in attrs:
        whole = labels[attrs.get("begin_norm_axis", -len(attrs.get("normalized_shape", ()))) :]
    elif given.op.spec.is_causal:
        whole = labels[-2:]
    else:
        whole = (labels[(given.axes or [-1])[0]],)
    inputs = [_aligned(own, labels, shape) for own in given.shapes]
    return Equation(inputs, labels, needs_whole=set(whole))


def _heads(given: Application) -> Equation | None:
    """Batch, position, head and feature. Positions, masks and tables of angles have no label."""
    if len(given.result) != 4 or given.op.attrs.get("time_major"):
        return None
    is_of_heads = [
        at < 3 and len(shape) == 4 and shape[-1] == given.result[-1] for at, shape in enumerate(given.shapes)
    ]
    inputs = [
        _aligned(shape, (0, None, 2, 3), given.result) if has_heads else (None,) * len(shape)
        for shape, has_heads in zip(given.shapes, is_of_heads)
    ]
    inputs[2:3] = [(*labels[:-1], None) for labels in inputs[2:3]]  # the values' features are not the keys'
    return Equation(inputs, (0, None, 2, 3), needs_whole={3})


def _permutation(given: Application) -> Equation | None:
    labels = _numbered(given.shapes[0])
    return Equation([labels], tuple(labels[axis] for axis in given.axes)) if given.axes else None


def _unit_dimensions(given: Application) -> Equation | None:
    before, after = given.shapes[0], given.result
    longer = max(before, after, key=len)
    units = {axis % len(longer) for axis in given.axes or () if longer[axis] == 1}
    units = units if given.axes else {axis for axis, size in enumerate(longer) if size == 1}
    all_labels, kept = _numbered(longer), tuple(axis for axis in _numbered(longer) if axis not in units)
    return Equation([all_labels], kept) if longer is before else Equation([kept], all_labels)


def _pieces(given: Application) -> Equation | None:
    labels = _numbered(given.shapes[0])
    changed = {axis % len(labels) for axis in given.axes or ()}
    if len(given.result) < len(labels):  # a slice drops the axes that it takes one index of
        return _dropping(labels, changed, len(labels) - len(given.result), given)
    if len(given.result) > len(labels) and given.op.spec.transfer is Transfer.SLICE:
        return None  # an index of None does not say where it puts its dimension
    result = _numbered(given.result)
    inputs = [_aligned(shape, result, (1,) * len(result)) for shape in given.shapes]
    changed |= {label for label, own, new in zip(result[::-1], given.shapes[0][::-1], given.result[::-1]) if own != new}
    return Equation(inputs, result, rearranges=changed)


def _dropping(labels: tuple[int, ...], axes: set[int], count: int, given: Application) -> Equation | None:
    dropped = set(given.op.attrs.get("decrease_axis") or axes)
    if len(dropped) != count:
        return None
    kept = [label for label in labels if label not in dropped]
    # Where the parts of a fused weight are an axis of their own, each is split along the axis that follows.
    merged = tuple(next((later for later in kept if later >= label), None) for label in labels)
    return Equation([merged], tuple(kept), rearranges=axes | {merged[axis] or 0 for axis in dropped})


def _stack(given: Application) -> Equation | None:
    before, after = given.shapes[0], given.result
    axis = (given.axes or [0])[0] % max(len(before), len(after))
    if len(before) > len(after):
        return _dropping(_numbered(before), {axis}, 1, given)
    labels = _numbered(after)
    return Equation([labels[:axis] + labels[axis + 1 :]] * len(given.shapes), labels)


EQUATIONS: dict[str, Callable[[Application], Equation | None]] = {
    "elementwise": _elementwise,
    "product": _product,
    "flattened product": _flattened_product,
    "lookup": _lookup,
    "reduction": _reduction,
    "along an axis": _along_an_axis,
    "heads": _heads,
    "permutation": _permutation,
    "unit dimensions": _unit_dimensions,
    "pieces": _pieces,
    "stack": _stack,
}


def after_reshape(before: Shape, after: Shape, dim: int, block: int | None) -> tuple[int, int | None] | None:
    """Where a cut through `dim` lies afterwards. `block` is the length of the dimension between two cuts, unless all.

    A reshape keeps the number of elements between two cuts. Open sizes are taken to stand for the same lengths.
    """

    def size(shape: Shape) -> tuple[int, int]:
        return prod(length for length in shape if length >= 0), sum(length < 0 for length in shape)

    between = size((block or before[dim], *before[dim + 1 :]))
    starts = [at for at in range(len(after)) if size(after[at:]) == between]
    if starts:  # a new dimension of size 1 is the one that was cut, as with one head to a rank
        old_units = len(list(takewhile(lambda length: length == 1, before[:dim][::-1])))
        return starts[min(old_units, len(starts) - 1)], None
    for at in reversed(range(len(after))):
        inner = size(after[at + 1 :])
        is_inside = inner[1] == between[1] and inner[0] and between[0] % inner[0] == 0
        if is_inside and (after[at] < 0 or after[at] > between[0] // inner[0]):
            return at, between[0] // inner[0]
    return None


def tensor_operands(flow: Flow, position: int) -> list[str]:
    """Without the sizes, axes and factors that some dialects pass as operands, and with a vector's members."""
    op, names = flow.ops[position], list[str]()
    has_one = op.spec.dimensions in ("reduction", "permutation", "reshape", "unit dimensions", "pieces", "stack")
    has_one &= not op.spec.is_gated
    for name in operands.data_inputs(op) if has_one else operands.in_order(op):
        writer = flow.last_writer(name, position)
        names += flow.ops[writer].input_names if writer != ENTRY and flow.ops[writer].kind is Kind.PACK else [name]
    return names


def _axes(flow: Flow, position: int) -> list[int] | None:
    op = flow.ops[position]
    given = next((op.attrs[name] for name in ("axes", "perm", "axis", "dim") if name in op.attrs), None)
    if given is None and (supplied := operands.operand(op, "axis")):
        writer = flow.last_writer(supplied[0], position)
        given = flow.ops[writer].attrs.get("value") if writer != ENTRY else None
    axes: Any = given if isinstance(given, (list, tuple)) else [given]
    return [int(axis) for axis in axes] if all(isinstance(axis, (int, float)) for axis in axes) else None


def result_shape(flow: Flow, position: int) -> Shape | None:
    name = next(iter(operands.result(flow.ops[position], "main") or flow.ops[position].output_names), "")
    unpacking = [at for at in flow.users(position) if flow.ops[at].kind is Kind.UNPACK]
    return flow.var(flow.ops[unpacking[0]].output_names[0] if unpacking else name).shape


def equation_of(flow: Flow, position: int) -> Equation | None:
    """None if the op has no equation, or its dump lacks a shape that this needs."""
    op, result = flow.ops[position], result_shape(flow, position)
    shapes = [flow.var(name).shape for name in tensor_operands(flow, position)]
    known = [shape for shape in shapes if shape is not None]
    if op.spec.dimensions not in EQUATIONS or result is None or not known or len(known) < len(shapes):
        return None
    try:
        equation = EQUATIONS[op.spec.dimensions](Application(op, known, result, _axes(flow, position)))
    except (IndexError, TypeError, ZeroDivisionError):  # its attributes do not fit its shapes
        return None
    fits = equation and [len(labels) for labels in equation.inputs] == [len(shape) for shape in known]
    return equation if fits else None
