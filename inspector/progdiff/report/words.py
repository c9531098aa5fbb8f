"""Numbers, ops and settings as the reports spell them."""

from collections import Counter
from typing import Any

from progdiff.ir.program import Op, Var

ROLE_SYMBOLS = {"forward": "F", "backward": "B", "optimize": "O", "lr": "L", "rpc": "R", "dist": "D", "none": "·"}
STATUS_SYMBOLS = {"same": " ", "changed": "~", "moved": "↕", "added": "+", "removed": "-", "fused": "»", "split": "«"}


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('ss') else 's'}"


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
    """`#12` in the main block, and `b1#12` in block 1."""
    return f"b{op.block}#{op.index}" if op.block else f"#{op.index}"


def op_in_full(op: Op) -> str:
    """One line that holds all of an op, as Paddle prints it."""
    outputs, inputs = (
        ", ".join(f"{slot}={list(names)}" for slot, names in slots.items()) for slots in (op.outputs, op.inputs)
    )
    attrs = "".join(f", {name} = {given}" for name, given in sorted(op.attrs.items()))
    return (f"{{{outputs}}} = " if outputs else "") + f"{op.type}(inputs={{{inputs}}}{attrs})"
