"""The text that `str(program)` prints, from Paddle 1.8's `_to_readable_code` to 3.x."""

import re
from sys import intern
from typing import Any

from progdiff.ir.kinds import SETUP
from progdiff.ir.program import Block, Op, Program, Slots, Var
from progdiff.readers import literals
from progdiff.readers.desc import dtype_named
from progdiff.readers.limits import DamagedDump, excerpt
from progdiff.readers.source import prefix_pattern, without_prefix

HEADER = re.compile(r"\{\s*//\s*block(?:_idx:\s*|\s+)(\d{1,9})(?:\s+parent_idx:\s*(-?\d{1,9}))?")
_CONTENT = re.compile(r"(?:persist )?(?:trainable )?(?:var|param|parameter) \S.* : |\{[^\s=]+=\[|\w+\(inputs=|\}\s*$")
_DECLARATION = re.compile(r"(persist )?(?:trainable )?(var|param|parameter) (.*)")
_TENSOR = re.compile(
    r"[\w.]+\.shape[(\[]([-\dL, ]*)[)\]]\.(?:dtype|astype)\(([\w.]+)\)(?:\.stop_gradient\((?:True|False)\))?(?:, .*)?"
)
_OTHER_TYPE = re.compile(r"[\w.]+\)?(?:, .*)?")
_SLOT = re.compile(rf"\s*([^\s=,{{}}]+)=\[((?:{literals.STRING.pattern}(?:,\s*)?)*)\]\s*(?:,|(?=\}}))")
_CALL = re.compile(r"\s*(?:=\s*)?([\w.]+)\(inputs=\{")
_ATTRIBUTE = re.compile(r", ([A-Za-z_@][\w@.]*) =(?: |$|(?=,))")
_BLOCK_ATTRIBUTE = re.compile(r"blocks?\[([\d, L]*)\]")
_LOG_RECORD = re.compile(r"[IWEF]\d{4} \d\d:\d\d:\d\d|\[?\d{4}-\d\d-\d\d[ T]\d\d:\d\d|(?:INFO|WARNING|DEBUG)[: ]")
#: Printed without quotes, so only the name tells that "0.0" is a string.
_STRING_ATTRIBUTES = frozenset({"str_value", "op_device", "op_namescope", "name", "endpoint", "endpoints", "message"})

_Layout = tuple[str, list[tuple[str, int, int]], list[tuple[str, int, int]]]


class ReadableParser:
    """Remembers the pieces it has parsed, because layers and ranks repeat them."""

    def __init__(self) -> None:
        self._vars: dict[str, Var] = {}
        self._types: dict[str, tuple[str | None, tuple[int, ...] | None]] = {}
        self._layouts: dict[str, _Layout] = {}
        self._attrs: dict[str, tuple[dict[str, Any], int | None, tuple[int, ...]]] = {}
        self._values: dict[str, Any] = {}
        #: While a job's ranks are read: its ops by line. Ranks share an op that they have in the same place.
        self.shared_ops: dict[str, Op] | None = None

    def parse(self, lines: list[str], start: int) -> tuple[Program, int]:
        """Read the program whose first header is `lines[start]`. Also returns the line after its end."""
        program = Program([], "text", legacy="block_idx" not in lines[start])
        at = start
        while (header := self._next_header(lines, at, len(program.blocks))) is not None:
            at, found = header
            if int(found[1]) != len(program.blocks):
                cause = f"block {found[1]} comes where block {len(program.blocks)} should"
                raise DamagedDump(f"line {at + 1}", cause, program)
            block = Block(len(program.blocks), int(found[2] or -1))
            program.blocks.append(block)
            at = self._read_block(lines, at + 1, block, program)
        return program, at

    @staticmethod
    def _next_header(lines: list[str], start: int, expected: int) -> tuple[int, re.Match[str]] | None:
        for at in range(start, len(lines)):
            if "//" in lines[at] and (found := HEADER.search(lines[at])):
                return None if expected and int(found[1]) == 0 else (at, found)
            if "(inputs={" in lines[at] and "op_role" in lines[at] and at == start:
                raise DamagedDump(f"line {at + 1}", "an op stands outside any block")
        return None

    def _read_block(self, lines: list[str], start: int, block: Block, program: Program) -> int:
        first = next(filter(None, map(_CONTENT.search, lines[start : start + 3])), None)
        prefix = prefix_pattern(first.string[: first.start()]) if first else None
        known_vars, shared, ops, unfinished = self._vars, self.shared_ops, block.ops, ""
        for at in range(start, len(lines)):
            if (
                shared
                and (op := shared.get(lines[at]))
                and (op.block, op.index, unfinished) == (block.index, len(ops), "")
            ):
                ops.append(op)
                continue
            line = without_prefix(lines[at], prefix) if prefix else lines[at].strip()
            try:
                if unfinished:
                    if _CONTENT.match(line):
                        raise ValueError(f"the op before this line is cut short: {excerpt(unfinished)}")
                    line, unfinished = f"{unfinished}\n{line}", ""
                if var := known_vars.get(line):
                    block.vars[var.name] = var
                elif "(inputs={" in line and not line.startswith(("var ", "persist ")):
                    if line[-1] == ")":
                        ops.append(self._op(line, block.index, len(ops)))
                        if shared is not None and "\n" not in line and ops[-1].kind not in SETUP:
                            shared[lines[at]] = ops[-1]
                    else:
                        unfinished = line  # a string attribute may hold a line break
                elif line == "}":
                    return at + 1
                elif line and (prefix or not _LOG_RECORD.match(line) or "=[" in line):
                    var = known_vars[line] = self._var(line)
                    block.vars[var.name] = var
            except ValueError as error:
                is_last = not any(lines[at + 1 : at + 3])
                cause = f"{error}; the dump looks truncated" if is_last else str(error)
                raise DamagedDump(f"line {at + 1}", cause, program) from None
        last = len(lines) - (not lines[-1])
        raise DamagedDump(f"line {last}", f"the dump is truncated: block {block.index} is never closed", program)

    def _var(self, line: str) -> Var:
        head, _, spelled = line.rpartition(" : ")
        found = _DECLARATION.match(head)
        if found is None:
            raise ValueError(f"neither a variable nor an op: {excerpt(line)}")
        if spelled not in self._types:
            if tensor := _TENSOR.fullmatch(spelled):
                shape = tuple(int(size) for size in re.findall(r"-?\d+", tensor[1]))
                self._types[spelled] = dtype_named(tensor[2].rpartition(".")[2]), shape
            elif _OTHER_TYPE.fullmatch(spelled) and ".shape" not in spelled:
                self._types[spelled] = None, None
            else:
                raise ValueError(f"a variable's type is unreadable: {excerpt(spelled)}")
        return Var(intern(found[3]), *self._types[spelled], found[1] is not None, found[2] != "var")

    def _op(self, line: str, block: int, index: int) -> Op:
        # Fast path: with the quoted names taken out, most ops look like one already seen.
        end = line.find("}", line.find("(inputs={")) + 1
        pieces = line[:end].split("'")
        skeleton = "'".join(pieces[::2])
        layout = self._layouts.get(skeleton)
        is_plain = len(pieces) % 2 == 1 and "\\" not in line and '"' not in line
        if layout is not None and is_plain:
            names = tuple(map(intern, pieces[1::2]))
            op_type = layout[0]
            outputs = {slot: names[first:last] for slot, first, last in layout[1]}
            inputs = {slot: names[first:last] for slot, first, last in layout[2]}
        else:
            op_type, outputs, inputs, true_end = _parse_call(line)
            if is_plain and true_end == end:
                self._layouts[skeleton] = _layout(op_type, outputs, inputs)
            end = true_end
        tail = line[end:-1]
        attrs, role, sub_blocks = self._attrs.get(tail) or self._attrs.setdefault(tail, self._parse_attrs(tail))
        return Op(op_type, inputs, outputs, attrs, role, block, index, sub_blocks)

    def _parse_attrs(self, text: str) -> tuple[dict[str, Any], int | None, tuple[int, ...]]:
        before, *pieces = _ATTRIBUTE.split(text)
        if before.strip(", ") or "(inputs={" in text:
            raise ValueError(f"an op's attributes are unreadable: {excerpt(text)}")
        spelled: dict[str, str] = {}
        previous = ""
        for name, value in zip(pieces[::2], pieces[1::2]):
            if name < previous and previous in _STRING_ATTRIBUTES - {"op_device", "op_namescope", "str_value"}:
                spelled[previous] += f", {name} = {value}"  # names are sorted, so this one is inside a string
            else:
                previous = intern(name)
                spelled[previous] = value
        if previous:
            spelled[previous] = spelled[previous].removesuffix(", ")
        attrs: dict[str, Any] = {}
        sub_blocks: list[int] = []
        for name, value in spelled.items():
            if name in _STRING_ATTRIBUTES:
                attrs[name] = value
            elif value.startswith("block") and (found := _BLOCK_ATTRIBUTE.fullmatch(value)):
                indices = [int(number) for number in re.findall(r"\d+", found[1])]
                attrs[name] = indices if value.startswith("blocks") or not indices else indices[0]
                sub_blocks += indices
            else:
                if value not in self._values:
                    self._values[value] = literals.parse_value(value)
                attrs[name] = self._values[value]
        role = attrs.get("op_role")
        if role is not None and not isinstance(role, int):
            raise ValueError(f"op_role is not a number: {excerpt(str(role))}")
        return attrs, role, tuple(sub_blocks)


def _parse_slots(line: str, at: int) -> tuple[Slots, int]:
    """Read `X=['a'], Y=[]}` from just inside the opening brace."""
    slots: Slots = {}
    while found := _SLOT.match(line, at):
        slots[intern(found[1])] = tuple(intern(literals.unquote(name)) for name in literals.STRING.findall(found[2]))
        at = found.end()
    if line[at : at + 1] != "}":
        raise ValueError(f"an op's variables are unreadable at column {at + 1}: {excerpt(line[at:])}")
    return slots, at + 1


def _parse_call(line: str) -> tuple[str, Slots, Slots, int]:
    outputs, at = _parse_slots(line, 1) if line.startswith("{") else ({}, 0)
    call = _CALL.match(line, at)
    if call is None:
        raise ValueError(f"an op's type is unreadable: {excerpt(line[at:])}")
    inputs, end = _parse_slots(line, call.end())
    return intern(call[1]), outputs, inputs, end


def _layout(op_type: str, outputs: Slots, inputs: Slots) -> _Layout:
    spans, first = [], 0
    for slot, names in (*outputs.items(), *inputs.items()):
        spans.append((slot, first, first + len(names)))
        first += len(names)
    return op_type, spans[: len(outputs)], spans[len(outputs) :]
