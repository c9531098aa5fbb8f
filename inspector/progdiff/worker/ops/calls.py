"""One call of an op, with its arguments named as Paddle's own C++ headers name them."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from numbers import Number
from pathlib import Path
from typing import Any

import paddle

from progdiff.worker.ops.tensors import Tensor, tensors_in

_DECLARATION = re.compile(r"^PADDLE_API .*? (\w+)\((.*)\);$", re.MULTILINE)
_NESTED = re.compile(r"\{[^{}]*\}|\"[^\"]*\"|\([^()]*\)|<[^<>]*(?:<[^<>]*>[^<>]*)*>")
#: Arguments that say nothing about the computation.
_INCIDENTAL = frozenset({"name", "out", "place", "blocking"})


@dataclass
class Call:
    op: str
    #: The tensors of each argument, by its position.
    operands: dict[str, list[Any]]
    attrs: dict[str, Any]
    is_legacy: bool = False


@cache
def _declarations() -> dict[str, str]:
    folder = Path(paddle.__file__).parent / "include/paddle/phi/api/include"
    text = "".join(path.read_text() for name in ("fused_api.h", "api.h") if (path := folder / name).exists())
    return dict(reversed(_DECLARATION.findall(text)))


@cache
def _parameters(op: str) -> list[str]:
    """Each as C++ declares it, without its default."""
    declared = _declarations().get(op) or _declarations().get(op.rstrip("_")) or ""
    plain = _NESTED.sub("", re.sub(r"[\w:]*<[\w:<]*Tensor>+", "Tensor", declared))
    return [parameter.partition("=")[0].strip() for parameter in plain.split(",") if parameter]


@cache
def argument_names(op: str) -> list[str]:
    return [parameter.split()[-1] for parameter in _parameters(op)]


@cache
def written_arguments(op: str) -> list[int]:
    """The positions of the tensors that an op which works in place writes to."""
    places = enumerate(_parameters(op) if op in _declarations() else ())
    return [at for at, parameter in places if parameter.startswith("Tensor&")] or [0] * op.endswith("_")


def kernel_arguments(call: Call, arguments: tuple[Any, ...], options: dict[str, Any]) -> list[Any]:
    """The op's tensor arguments in order, with None for those that are left out."""
    if call.is_legacy or not _parameters(call.op):
        return list(takewhile(lambda value: value is None or tensors_in(value), arguments))
    count = len(list(takewhile(lambda parameter: "Tensor&" in parameter, _parameters(call.op))))
    return [*arguments[:count], *map(options.get, argument_names(call.op)[len(arguments) : count])]


def of_op(op: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> Call:
    names, call = argument_names(op), Call(op, {}, {})
    given = [(at, names[at] if at < len(names) else f"argument_{at}", value) for at, value in enumerate(arguments)]
    for at, (name, value) in enumerate(options.items(), len(arguments)):
        given.append((names.index(name) if name in names else at, name, value))
    for at, name, value in given:
        if name in _INCIDENTAL and at:
            continue
        if found := tensors_in(value):
            call.operands[str(at)] = found
        elif value is not None:
            call.attrs[name] = value
    return call


def of_legacy_op(op: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> Call:
    """These take their tensors, and then names and values in turn."""
    count = next((at for at, value in enumerate(arguments) if isinstance(value, str)), len(arguments))
    operands = {str(at): found for at, value in enumerate(arguments[:count]) if (found := tensors_in(value))}
    return Call(op, operands, dict(zip(arguments[count::2], arguments[count + 1 :: 2])), is_legacy=True)


def of_custom_op(op: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> Call:
    return of_op(arguments[0], arguments[1:], options)


def of_method(op: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> Call:
    return Call(op, {str(at): found for at, value in enumerate(arguments) if (found := tensors_in(value))}, {})


def of_copy_into(op: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> Call:
    return Call(op, {"0": [arguments[1]], "1": [arguments[0]]}, {})


#: What `tensor <operator> number` multiplies the tensor by, and what it adds.
_AS_SCALE: dict[str, Callable[[Any, bool], tuple[Any, Any] | None]] = {
    "add": lambda number, is_reflected: (1, number),
    "subtract": lambda number, is_reflected: (-1, number) if is_reflected else (1, -number),
    "multiply": lambda number, is_reflected: (number, 0),
    "divide": lambda number, is_reflected: None if is_reflected or not number else (1 / number, 0),
}
_BETWEEN_TENSORS = {"pow": "elementwise_pow"}


def of_operator(is_reflected: bool, op: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> Call:
    own, other = arguments[:2]
    if isinstance(other, Tensor):
        first, second = (other, own) if is_reflected else (own, other)
        return Call(_BETWEEN_TENSORS.get(op, op), {"0": [first], "1": [second]}, {})
    if isinstance(other, Number) and op in _AS_SCALE and (linear := _AS_SCALE[op](other, is_reflected)):
        return Call("scale", {"0": [own]}, {"scale": linear[0] * 1.0, "bias": linear[1] * 1.0})
    return Call(op, {"1" if is_reflected else "0": [own]}, {"x" if is_reflected else "y": other})


def _index(index: Any, rank: int) -> tuple[str, list[Any], dict[str, Any]]:
    """The op that reads at this index, the tensors in the index, and the op's attributes."""
    parts = [part for part in (index if isinstance(index, tuple) else (index,)) if part is not None]
    if gaps := [at for at, part in enumerate(parts) if part is Ellipsis]:
        parts[gaps[0] : gaps[0] + 1] = [slice(None)] * (rank - len(parts) + 1)
    spans = [slice(part, part + 1 or None) if isinstance(part, int) else part for part in parts]
    if not all(isinstance(span, slice) for span in spans):
        return "getitem", tensors_in(parts), {}
    used = [(axis, span) for axis, span in enumerate(spans) if span != slice(None)]
    bounds = {"starts": [span.start or 0 for _, span in used], "ends": [span.stop for _, span in used]}
    attrs = {"axes": [axis for axis, _ in used]} | {
        key: found for key, found in bounds.items() if not tensors_in(found)
    }
    if any(span.step not in (None, 1) for _, span in used):
        return "strided_slice", tensors_in(bounds), attrs | {"strides": [span.step or 1 for _, span in used]}
    return "slice", tensors_in(bounds), attrs


def of_getitem(op: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> Call:
    op, tensors, attrs = _index(arguments[1], arguments[0].ndim)
    return Call(op, {"0": [arguments[0]]} | ({"1": tensors} if tensors else {}), attrs)


def of_setitem(op: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> Call:
    target, index, value = arguments
    _, tensors, attrs = _index(index, target.ndim)
    operands = {"0": [target]} | ({"2": tensors} if tensors else {})
    if not isinstance(value, Tensor):
        return Call(op, operands, attrs | {"written": value})
    if attrs.get("axes") == [] and value.shape == target.shape:
        return of_copy_into("assign_out_", (target, value), options)
    return Call(op, operands | {"1": [value]}, attrs)
