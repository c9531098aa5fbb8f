"""Numbers, ops and settings as the reports spell them."""

from collections import Counter
from typing import Any

from progdiff.ir.kinds import CONTROL, Kind
from progdiff.ir.operands import conditions, update_gradients, updated_parameters
from progdiff.ir.program import Op, Var
from progdiff.report.document import Span

ROLE_SYMBOLS = {"forward": "F", "backward": "B", "optimize": "O", "lr": "L", "rpc": "R", "dist": "D", "none": "·"}
STATUS_SYMBOLS = {"same": " ", "changed": "~", "moved": "↕", "added": "+", "removed": "-", "fused": "»", "split": "«"}
_NAMES_SHOWN = 3


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size(number: float | None) -> str:
    if number is None:
        return "–"
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(number) < 1024:
            return f"{number:.0f} B" if unit == "B" else f"{number:.1f} {unit}"
        number /= 1024
    return f"{number:.1f} TiB"


def flops(number: float) -> str:
    for prefix in ("", "k", "M", "G", "T"):
        if number < 1000:
            return f"{number:.3g} {prefix}FLOP" if number < 999.5 else f"999 {prefix}FLOP"
        number /= 1000
    return f"{number:,.1f} PFLOP"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "–"
    return (
        f"{seconds:.2f} s"
        if seconds >= 1
        else f"{seconds * 1e3:.2f} ms"
        if seconds >= 1e-3
        else f"{seconds * 1e6:.0f} µs"
    )


def value(given: Any, limit: int = 60) -> str:
    text = (
        "(none)"
        if given is None
        else "''"
        if given == ""
        else f"{given:.7g}"
        if isinstance(given, float)
        else str(given)
    )
    return text if len(text) <= limit else text[: limit - 1] + "…"


def histogram(types: Counter[str], shown: int = 4) -> str:
    parts = [name if number == 1 else f"{name} ×{number:,}" for name, number in types.most_common(shown)]
    return ", ".join(parts + ["…"] * (len(types) > shown))


def strategy(name: str, settings: dict[str, Any]) -> str:
    listed = ", ".join(f"{key}={value(given)}" for key, given in settings.items())
    return f"{name} ({listed})" if listed else name


def tensor_type(var: Var | None) -> str:
    if var is None or var.dtype is None:
        return ""
    return f"{var.dtype}[{', '.join(map(str, var.shape or ()))}]" + " persistent" * var.persistable


def op_place(op: Op) -> str:
    return f"{op.block}.{op.index}"


def _names(names: list[str] | tuple[str, ...]) -> str:
    return ", ".join(names[:_NAMES_SHOWN]) + (f", …+{len(names) - _NAMES_SHOWN}" if len(names) > _NAMES_SHOWN else "")


def op_spans(op: Op, marked: frozenset[str] = frozenset()) -> list[Span]:
    """`type(inputs) → outputs`. `marked` names the slots and attributes to point out, or "type", "role", "outputs"."""
    spans: list[Span] = [(ROLE_SYMBOLS[op.phase], "mark" if "role" in marked else op.phase), (" ", "")]
    spans += [(op.type, "mark" if "type" in marked else op.phase), ("(", "dim")]
    inputs = {"": conditions(op)} if op.kind in CONTROL else op.inputs
    # What changed comes first, because a long line is cut off.
    parts = [(_names(names), "mark") for slot, names in inputs.items() if names and slot in marked]
    parts += [(f"{name}={value(op.attrs[name], 24)}", "mark") for name in sorted(marked & op.attrs.keys())]
    unmarked = [names for slot, names in inputs.items() if names and slot not in marked]
    if op.kind is Kind.UPDATE:
        unmarked = [*(names for names in (updated_parameters(op), update_gradients(op)) if names in unmarked), ("…",)]
    parts += [(_names(names), "") for names in unmarked]
    if "ring_id" in op.attrs and "ring_id" not in marked:
        parts.append((f"ring={value(op.attrs['ring_id'])}", "dim"))
    for at, part in enumerate(parts):
        spans += [(", ", "dim"), part] if at else [part]
    outputs = (
        "block " + ", ".join(map(str, op.sub_blocks))
        if op.sub_blocks
        else _names(updated_parameters(op) if op.kind is Kind.UPDATE else op.output_names)
    )
    return [*spans, (") → " if outputs else ")", "dim"), (outputs, "mark" if "outputs" in marked else "")]


def op_in_full(op: Op) -> str:
    """One line that holds all of an op, as Paddle prints it."""
    outputs, inputs = (
        ", ".join(f"{slot}={list(names)}" for slot, names in slots.items()) for slots in (op.outputs, op.inputs)
    )
    attrs = "".join(f", {name} = {given}" for name, given in sorted(op.attrs.items()))
    return (f"{{{outputs}}} = " if outputs else "") + f"{op.type}(inputs={{{inputs}}}{attrs})"
