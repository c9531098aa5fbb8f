"""PIR as Paddle 2.6 to 3.x print it."""

import re
from functools import lru_cache
from typing import Any

from progdiff.ir.program import Program
from progdiff.readers.limits import MAX_NESTING, DamagedDump, excerpt, shape_of
from progdiff.readers.literals import parse_number
from progdiff.readers.pastes import LOG_RECORD, prefix_pattern, without_prefix
from progdiff.readers.pir import UNTYPED, PirBuilder, ValueType, dtype_named

#: The start of an op, which in the kernel dialect has no dialect in front, or of a block's arguments.
BODY = re.compile(r"""\((?:%[^()]*)?\)\s*=\s*"?\w+(?:\.\w|\(\w+\)")|\^kw:|\^%arg|%kwarg_\S+ \{""")
_STATEMENT = re.compile(r"\((?:%[^()]*)?\)\s*=|\(%[^()]*,$|\^|%kwarg|[{}]\s*(?:$|//|#|(?:else\s*|,\s*)?\{)|//|#")
_HEAD = re.compile(r"""\(([^()]*)\)\s*=\s*"?([\w.]+)(?:\([^"]*\))?"?\s*(?:\[id:\d+\]\s*)?\(([^()]*)\)\s*""")
_OPENING = re.compile(r"\{\s*(?:(?://|#).*)?$")
_COMMENT = re.compile(r'\s+(?://|#)[^"]*$')
_OPERAND = re.compile(r"<<NULL VALUE>>|%[^\s,]+")
_ARGUMENT = re.compile(r"%[^\s,{]+")
_BRACKET = re.compile(r'"[^"]*"|->|[\[\](){}<>,]')
_TENSOR = re.compile(r"(?:\w+\.)?(?:(\w+)_)?(tensor|selectedrows)<((?:-?\d+x)*)(\w+)>?(.*)")
_TYPE_TAG = re.compile(r"\((?:\w+\.\w+|[A-Z]\w+)\)(?=.)")
_IS_OF_AN_OP = re.compile(r'tensor<|NULL|>>|%\d|->|\w:[\w\["(-]|^[:({"]|[,}\]>]$')
_LINES_TO_CONTENT = 6


def starts_program(lines: list[str], at: int) -> bool:
    return _OPENING.search(lines[at]) is not None and not BODY.search(lines[at]) and bool(_first_content(lines, at + 1))


def _first_content(lines: list[str], start: int) -> re.Match[str] | None:
    """Among the first few lines, unless another program opens before."""
    for line in lines[start : start + _LINES_TO_CONTENT]:
        if found := BODY.search(line):
            return found
        if line.rstrip().endswith("{"):
            break
    return None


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


@lru_cache(4096)
def _value_type(text: str) -> ValueType | None:
    text = text.replace(" ", "")
    if text == "<<NULLTYPE>>":
        return None
    tensor = _TENSOR.match(text)
    if tensor is None:
        return ValueType(traits={"type": text})
    place, kind, sizes, dtype, rest = tensor.groups()
    traits = {"kind": "dense_tensor" if kind == "tensor" else "selected_rows", "place": place, "annotation": rest}
    return ValueType(
        dtype_named(dtype), shape_of(sizes.split("x")[:-1]), {key: traits[key] for key in traits if traits[key]}
    )


class _Reader:
    def __init__(self) -> None:
        self.builder = PirBuilder("pir-text")
        #: Whether its ops have types. People strip them, but from all ops alike.
        self._is_typed: bool | None = None

    def _add_op(self, line: str) -> None:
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
        if self._is_typed is None and not opens_region:
            self._is_typed = bool(rest)
        is_whole = opens_region or not (rest or self._is_typed)
        if rest.startswith(":"):
            operand_types, rest = _enclosed(rest[1:].strip())
        # Symbolic shapes may follow the result types, in braces.
        result_types = [_value_type(item) for item in _split(rest.removeprefix("->").partition("\t")[0])[0]]
        operands = [None if value[0] == "<" else value for value in _OPERAND.findall(head[3])]
        results = _ARGUMENT.findall(head[1])
        if not is_whole and (not rest.startswith("->") or len(result_types) < len(results)):
            raise ValueError(f"an op is cut short before its result types: {excerpt(line)}")
        unknown = [UNTYPED] * (len(operands) + len(results))
        typed_operands = list(zip(operands, [*map(_value_type, operand_types), *unknown]))
        op_type = head[2] if "." in head[2] else str(attrs.get("op_name", f"pd_op.{head[2]}"))
        self.builder.add_op(op_type, typed_operands, list(zip(results, result_types + unknown)), attrs)
        if opens_region:
            self.builder.open_block()

    def add_line(self, line: str) -> None:
        builder = self.builder
        if line.startswith("("):
            self._add_op(line)
        elif line.startswith(("^", "%kwarg")):
            declared = ValueType(traits={"annotation": line.partition("{")[2].rstrip("}, ")})
            for value in _ARGUMENT.findall(line):
                if value.startswith("%kwarg_"):
                    builder.add_keyword_argument(
                        value, value.removeprefix("%kwarg_"), declared, "persistable:true" in line
                    )
                else:
                    builder.add_block_argument(value, None)
        elif line.startswith("}"):
            builder.close_block()
            if line.endswith("{") and builder.depth:
                builder.open_block()
        elif line == "{":
            builder.open_block()
        else:
            raise ValueError(f"not a PIR op: {excerpt(line)}")


def _is_noise(line: str) -> bool:
    return not line or line.startswith(("//", "#")) or bool(LOG_RECORD.match(line) and not BODY.search(line))


def _whole_op(line: str, lines: list[str], start: int, prefix: re.Pattern[str] | None) -> tuple[str, int]:
    """An op with the lines that it was wrapped onto, or that a string in it spans; and the line after them."""
    pieces, quotes, at = [line], line.count('"'), start
    while at < len(lines):
        more = without_prefix(lines[at], prefix)
        if quotes % 2 and not BODY.match(more) and more != "}":
            pieces += ["\n", more if prefix else lines[at]]
        elif _is_noise(more) or _STATEMENT.match(more) or not _IS_OF_AN_OP.search(more):
            break
        else:
            pieces += [" ", more]
        quotes, at = quotes + more.count('"'), at + 1
    return "".join(pieces), at


def parse(lines: list[str], start: int, is_bare: bool = False) -> tuple[Program, int]:
    """Read the program whose first op is on `lines[start]` or soon after. Also returns the line after its end."""
    reader, first, at = _Reader(), _first_content(lines, start), start
    builder, prefix = reader.builder, prefix_pattern(first.string[: first.start()]) if first else None
    while at < len(lines) and builder.depth:
        line, end = without_prefix(lines[at], prefix), at + 1
        if _is_noise(line):
            at = end
            continue
        if builder.depth == 1 and line.startswith("}") and line != "}":
            builder.close_block()
            lines[at] = line[1:]
            break
        if is_bare and builder.depth == 1 and not line.startswith(("(", "^", "%kwarg", "}")):
            break
        if line.startswith("("):
            line, end = _whole_op(line, lines, end, prefix)
        try:
            reader.add_line(_COMMENT.sub("", line) if " //" in line or " #" in line else line)
        except ValueError as error:
            raise DamagedDump(f"line {at + 1}", str(error), builder.finish()) from None
        at = end
    if builder.depth > is_bare:
        last = len(lines) - (not lines[-1])
        raise DamagedDump(f"line {last}", "the dump is truncated: a brace is never closed", builder.finish())
    if is_bare and builder.undefined:
        cause = (
            f"these ops use {builder.undefined[0]}, which none of them makes; copy the program from its first brace on"
        )
        raise DamagedDump(f"line {start + 1}", cause, builder.finish())
    return builder.finish(), at
