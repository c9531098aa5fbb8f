"""How many elements each value has, once the batch's size is filled in."""

from math import prod

from progdiff.ir import operands
from progdiff.ir.catalogue import Transfer
from progdiff.ir.flow import ENTRY, Flow
from progdiff.ir.kinds import Kind
from progdiff.ir.names import differentiated, is_gradient

_Shape = tuple[int, ...]


def _fixed(shape: _Shape) -> int:
    return prod(size for size in shape if size >= 0)


def _open(shape: _Shape) -> int:
    return sum(size < 0 for size in shape)


def _fits(known: _Shape, shape: _Shape) -> bool:
    return len(known) == len(shape) and all(own in (-1, size) for own, size in zip(shape, known))


def batch_inputs(flow: Flow) -> list[str]:
    read = [name for name in flow.entry if name not in flow.persistent and name not in flow.writers]
    read += [name for at in flow.of_kind(Kind.FEED, Kind.RECV) for name in flow.ops[at].output_names]
    return [name for name in read if flow.var(name).shape and not is_gradient(name)]


def _filled(flow: Flow, value: int, known: list[int | None], by_name: dict[str, int | None], batch: int) -> int | None:
    """An open dimension stands for the batch only in an input. After a reshape it may be the batch times a length."""
    name, position = flow.name[value], flow.producer[value]
    shape = flow.var(name).shape or ()
    sent = flow.ops[position].attrs.get("out_shape") if position != ENTRY else None
    if isinstance(sent, list) and sent and flow.ops[position].kind is Kind.RECV:
        shape = tuple(size for size in sent if isinstance(size, int))
        return _fixed(shape) * batch ** _open(shape) if _open(shape) < 2 else None
    if position == ENTRY or flow.ops[position].kind in (Kind.FEED, Kind.RECV):
        return _fixed(shape) * batch if _open(shape) == 1 else None
    op = flow.ops[position]
    if is_gradient(name) and flow.var(forward := differentiated(name)).shape == shape and forward in by_name:
        return by_name[forward]
    given = [(flow.var(flow.name[read]).shape or (), known[read]) for read in flow.reads[position]]
    if op.spec.keeps_elements or (op.spec.forward and op.spec.forward.keeps_elements):
        data = flow.name[flow.reads[position][-1]] if op.spec.forward else next(iter(operands.data_inputs(op)), "")
        return by_name.get(data) or None
    alike = [(other, count) for other, count in given if _open(other) == _open(shape) and _fixed(other)]
    if not alike:
        # Paddle may have forgotten a size that an operand has.
        return next((count for other, count in given if _fits(other, shape)), None)
    if any(count is None for _, count in alike):
        return None
    rows = [(count or 0) // _fixed(other) for other, count in alike]
    if op.spec.transfer is Transfer.ADDITIVE and op.kind is Kind.OTHER and op.attrs.get("axis") == 0:
        return sum(rows) * _fixed(shape)  # a concatenation of batches
    same = [count for other, count in alike if other == shape and op.spec.forward]
    return same[0] if same else rows[-1 if op.spec.picks_rows else 0] * _fixed(shape)


def element_counts(flow: Flow, batch: int) -> list[int | None]:
    """By value. None where a shape cannot be known."""
    counts: list[int | None] = []
    by_name: dict[str, int | None] = {}
    by_shape: dict[_Shape | None, int | None] = {None: 0}
    for value, (name, var) in enumerate(zip(flow.name, flow.declarations())):
        if var.shape not in by_shape:
            by_shape[var.shape] = var.elements
        count = by_shape[var.shape]
        if count is None:
            count = 0 if 0 in (var.shape or ()) else _filled(flow, value, counts, by_name, batch)
        is_undeclared = var.shape is None and not var.traits and name in flow.writers
        counts.append(None if is_undeclared else count)
        by_name[name] = count
    return counts
