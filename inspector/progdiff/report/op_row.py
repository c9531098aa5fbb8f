"""One op on one line. Where room is short, what changed is the last thing to go."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from progdiff.ir.kinds import CONTROL, Kind
from progdiff.ir.operands import conditions, result, update_gradients, updated_parameters
from progdiff.ir.program import Op, Var
from progdiff.report import words
from progdiff.report.document import Span, cell_count, shortened

_NAMES_SHOWN = 3


class _Form(NamedTuple):
    """The cells for each name. 0 leaves it out."""

    inputs: int
    outputs: int
    marked: int = 48
    has_type: bool = True


_EVER_SHORTER = (
    _Form(999, 999, 999),
    *(_Form(cells, cells + 4) for cells in (28, 22, 18, 14)),
    _Form(12, 14),
    *(_Form(0, cells) for cells in (32, 24, 16, 0)),
    _Form(0, 0, 32, has_type=False),
    _Form(0, 0, 14, has_type=False),
)


def short_type(var: Var | None) -> str:
    if var is None or var.dtype is None:
        return ""
    dtype = var.dtype.replace("bfloat", "bf").replace("float", "f").replace("uint", "u").replace("int", "i")
    return f"{dtype}[{','.join('?' if size < 0 else str(size) for size in var.shape or ())}]"


def _names(names: Sequence[str], cells: int) -> str:
    if not cells:
        return "…"
    more = f", …+{len(names) - _NAMES_SHOWN}" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(shortened(name, cells) for name in names[:_NAMES_SHOWN]) + more


def _form(op: Op, marked: frozenset[str], known: Mapping[str, Var], form: _Form, before: Op | None) -> list[Span]:
    plain, written, pointed, has_type = form
    spans: list[Span] = [(words.ROLE_SYMBOLS[op.phase], "mark" if "role" in marked else op.phase), (" ", "")]
    spans += [(op.type, "mark" if "type" in marked else op.phase), ("(", "dim")]
    shown = (updated_parameters(op), update_gradients(op)) if op.kind is Kind.UPDATE else None
    parts: list[Span] = []
    for slot, names in ({"": conditions(op)} if op.kind in CONTROL else op.inputs).items():
        if slot in marked and names:
            earlier = before.inputs.get(slot, names) if before else names
            was = f"{_names(earlier, pointed)} ⇒ " if earlier and earlier != names else ""
            parts.append((was + _names(names, pointed), "mark"))
        elif names:
            part = (_names(names, plain if shown is None or names in shown else 0), "")
            parts += [part] * (part[0] != "…" or parts[-1:] != [part])
    for name in sorted(marked & op.attrs.keys()):
        sides = (side for side in (before, op) if side and name in side.attrs)
        parts.append(
            (f"{name}=" + " ⇒ ".join(words.value(side.attrs[name], min(pointed, 24)) for side in sides), "mark")
        )
    if "ring_id" in op.attrs and "ring_id" not in marked:
        parts.append((f"ring={words.value(op.attrs['ring_id'])}", "dim"))
    for at, part in enumerate(parts):
        spans += [(", ", "dim"), part] if at else [part]
    if op.sub_blocks:
        return [*spans, (") → ", "dim"), ("block " + ", ".join(map(str, op.sub_blocks)), "")]
    outputs = updated_parameters(op) if op.kind is Kind.UPDATE else op.output_names
    if not outputs:
        return [*spans, (")", "dim")]
    is_marked = "outputs" in marked
    main = next((name for name in result(op, "main") if name in outputs), outputs[0])
    is_whole = is_marked or form is _EVER_SHORTER[0] or not outputs[1:]
    listed = (
        _names(outputs, pointed if is_marked else written)
        if is_whole
        else _names([main], written) + ", …" * bool(written)
    )
    spans += [(") → ", "dim"), (listed, "mark" * is_marked)]
    tensor_type = short_type(known.get(main)) if has_type or is_marked else ""
    return spans + [(" ", ""), (tensor_type, "mark" if is_marked else "dim")] * bool(tensor_type)


def op_spans(
    op: Op,
    marked: frozenset[str] = frozenset(),
    known: Mapping[str, Var] | None = None,
    width: int | None = None,
    before: Op | None = None,
) -> list[Span]:
    """`type(inputs) → outputs`, and the main output's type if `known` declares it.

    `marked` names the slots and attributes to point out, or "type", "role", "outputs". They are shown with what they
    were `before`, if that is given.
    """
    tried: dict[_Form, list[Span]] = {}

    def fits(form: _Form) -> bool:
        tried[form] = _form(op, marked, known or {}, form, before)
        return cell_count("".join([text for text, _ in tried[form]])) <= (width or 0)

    at = 0 if width is None else bisect_left(_EVER_SHORTER, True, hi=len(_EVER_SHORTER) - 1, key=fits)
    return tried.get(_EVER_SHORTER[at]) or _form(op, marked, known or {}, _EVER_SHORTER[at], before)
