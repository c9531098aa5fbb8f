"""PIR as Paddle 2.6 to 3.x print it."""

import re
from typing import Any

from progdiff.ir.program import Program
from progdiff.readers.limits import MAX_NESTING, DamagedDump, excerpt
from progdiff.readers.literals import parse_number
from progdiff.readers.pir import PirBuilder, ValueType, dtype_named
from progdiff.readers.source import prefix_pattern, without_prefix

_CONTENT = re.compile(r"""\((?:%[^()]*)?\)\s*=\s*"?\w+\.\w|\^kw:|\^%arg""")
_HEAD = re.compile(r"""\(([^()]*)\)\s*=\s*"?(\w+\.[\w.]+)(?:\([^"]*\))?"?\s*(?:\[id:\d+\]\s*)?\(([^()]*)\)\s*""")
_OPERAND = re.compile(r"<<NULL VALUE>>|%[^\s,]+")
_ARGUMENT = re.compile(r"%[^\s,{]+")
_BRACKET = re.compile(r'"[^"]*"|->|[\[\](){}<>,]')
_TENSOR = re.compile(r"(?:\w+\.)?(?:tensor|selectedrows)<((?:-?\d+x)*)(\w+)")
_TYPE_TAG = re.compile(r"\((?:\w+\.\w+|[A-Z]\w+)\)(?=.)")


def starts_program(lines: list[str], at: int) -> bool:
    return lines[at].rstrip().endswith("{") and _first_content(lines, at) is not None


def _first_content(lines: list[str], start: int) -> re.Match[str] | None:
    return next(filter(None, map(_CONTENT.search, lines[start + 1 : start + 3])), None)


def _split(text: str, start: int = 0) -> tuple[list[str], int]:
    """The comma-separated items from `start` up to the bracket that closes them, and where that is."""
    items, depth, end = [], 0, len(text)
    for found in _BRACKET.finditer(text, start):
        mark = found[0]
        if mark in "[({<":
            depth += 1
            if depth > MAX_NESTING:
                raise ValueError(f"nested deeper than the limit of {MAX_NESTING}")
        elif mark in "])}>":
            depth -= 1
            if depth < 0:
                end = found.start()
                break
        elif mark == "," and depth == 0:
            items.append(text[start : found.start()].strip())
            start = found.end()
    if depth > 0:
        raise ValueError(f"a bracket is never closed: {excerpt(text[start:])}")
    return [item for item in (*items, text[start:end].strip()) if item], end


def _enclosed(text: str) -> tuple[list[str], str]:
    """The items in the brackets that the text starts with, and the text after them."""
    items, end = _split(text, 1)
    if end == len(text):
        raise ValueError(f"a bracket is never closed: {excerpt(text)}")
    return items, text[end + 1 :].strip()


def _value(text: str) -> Any:
    if tag := _TYPE_TAG.match(text):
        text = text[tag.end() :]
    if len(text) > 1 and text[0] == text[-1] == '"':
        return text[1:-1]
    if text.startswith("[") and text.endswith("]"):
        return [_value(item) for item in _enclosed(text)[0]]
    if text.startswith("{") and text.endswith("}"):
        return _attributes(_enclosed(text)[0])
    return parse_number(text)


def _attributes(items: list[str]) -> dict[str, Any]:
    pairs = (item.partition(":") for item in items)
    return {name.strip().replace("dims_maping", "dims_mappings"): _value(value.strip()) for name, _, value in pairs}


def _value_type(text: str) -> ValueType:
    if text == "<<NULL TYPE>>":
        return None
    tensor = _TENSOR.match(text)
    if tensor is None:
        return None, None
    return dtype_named(tensor[2]), tuple(int(size) for size in tensor[1].split("x")[:-1])


def _add_op(builder: PirBuilder, line: str) -> None:
    head = _HEAD.match(line)
    if head is None:
        raise ValueError(f"not a PIR op: {excerpt(line)}")
    opens_region = line.endswith("{")
    rest = line[head.end() :].removesuffix("{").strip()
    attrs: dict[str, Any] = {}
    operand_types: list[str] = []
    if rest.startswith("{"):
        items, rest = _enclosed(rest)
        attrs = _attributes(items)
    if rest.startswith(":"):
        operand_types, rest = _enclosed(rest[1:].strip())
    # Symbolic shapes may follow the result types, in braces.
    result_types = [_value_type(item) for item in _split(rest.removeprefix("->").partition("\t")[0])[0]]
    operands = [None if value[0] == "<" else value for value in _OPERAND.findall(head[3])]
    results = _ARGUMENT.findall(head[1])
    if not opens_region and (not rest.startswith("->") or len(result_types) < len(results)):
        raise ValueError(f"an op is cut short before its result types: {excerpt(line)}")
    unknown: list[ValueType] = [(None, None)] * (len(operands) + len(results))
    typed_operands = list(zip(operands, [*map(_value_type, operand_types), *unknown]))
    builder.add_op(head[2], typed_operands, list(zip(results, result_types + unknown)), attrs)
    if opens_region:
        builder.open_block()


def _add_line(builder: PirBuilder, line: str) -> None:
    if line.startswith("("):
        _add_op(builder, line)
    elif line.startswith(("^", "%kwarg")):
        for value in _ARGUMENT.findall(line):
            if value.startswith("%kwarg_"):
                builder.add_keyword_argument(value, value.removeprefix("%kwarg_"), None, "persistable:true" in line)
            else:
                builder.add_block_argument(value, None)
    elif line.startswith("}"):
        builder.close_block()
        if line.endswith("{") and builder.depth:
            builder.open_block()
    elif line == "{":
        builder.open_block()
    elif line:
        raise ValueError(f"not a PIR op: {excerpt(line)}")


def parse(lines: list[str], start: int) -> tuple[Program, int]:
    """Read the program whose brace ends `lines[start]`. Also returns the line after its end."""
    builder, first = PirBuilder("pir-text"), _first_content(lines, start)
    prefix = prefix_pattern(first.string[: first.start()]) if first else None
    for at in range(start + 1, len(lines)):
        try:
            _add_line(builder, without_prefix(lines[at], prefix))
        except ValueError as error:
            raise DamagedDump(f"line {at + 1}", str(error), builder.finish()) from None
        if not builder.depth:
            return builder.finish(), at + 1
    last = len(lines) - (not lines[-1])
    raise DamagedDump(f"line {last}", "the dump is truncated: a brace is never closed", builder.finish())
