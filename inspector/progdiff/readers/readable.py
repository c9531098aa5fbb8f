"""The text that `str(program)` prints, from Paddle 1.8's `_to_readable_code` to 3.x."""

import re
from contextlib import suppress
from sys import intern
from typing import Any

from progdiff.ir.kinds import SETUP
from progdiff.ir.program import Block, Op, Program, Slots, Var
from progdiff.readers import literals
from progdiff.readers.desc import dtype_named, variable_kind
from progdiff.readers.limits import DamagedDump, excerpt, shape_of
from progdiff.readers.pastes import LOG_RECORD, prefix_pattern, without_prefix

HEADER = re.compile(r"\{\s*//\s*block(?:_idx:\s*|\s+)(\d{1,9})(?:\s+parent_idx:\s*(-?\d{1,9}))?")
_CONTENT = re.compile(r"(?:persist )?(?:trainable )?(?:var|param|parameter) \S.* : |\{[^\s=]+=\[|\w+\(inputs=|\}\s*$")
#: A whole line of a block, wherever it stands.
BODY = re.compile(
    r"(?:persist )?(?:trainable )?(?:var|param) \S+ : [\w.]+\.shape\("
    r"|\{[^\s=]+=\[.*\} = \w+\(inputs=\{|\bvar \S+ : [A-Z_]+\)$"
)
_DECLARATION = re.compile(r"(persist )?(trainable )?(var|param|parameter) (.*)")
_TENSOR = re.compile(
    r"([\w.]+)\.shape[(\[]([-\dL, ]*)[)\]]\.(?:dtype|astype)\(([\w.]+)\)(?:\.stop_gradient\((True|False)\))?(?:, (.*))?"
)
_OTHER_TYPE = re.compile(r"([\w.]+)\)?(?:, (.*))?")
_SLOT = re.compile(rf"\s*([^\s=,{{}}]+)=\[((?:{literals.STRING.pattern}(?:,\s*)?)*)\]\s*(?:,|(?=\}}))")
_CALL = re.compile(r"\s*(?:=\s*)?([\w.]+)\(inputs=\{")
_ATTRIBUTE = re.compile(r", ([A-Za-z_@][\w@.]*) =(?: |$|(?=,))")
_BLOCK_ATTRIBUTE = re.compile(r"blocks?\[([\d, L]*)\]")
#: The last bracket is a value's, so the op's own is yet to come.
_ENDS_IN_A_VALUE = re.compile(r"= Scalar\((?:\w+\([^()]*\)|[^()]*)\)$")
_FREE_TEXT = re.compile(r", (?:message|name) = (?!.*, \w+ =)")
#: Printed without quotes, so only the name tells that "0.0" is a string.
_STRING_ATTRIBUTES = frozenset({"str_value", "op_device", "op_namescope", "name", "endpoint", "endpoints", "message"})

_Layout = tuple[str, list[tuple[str, slice]], list[tuple[str, slice]]]


class ReadableParser:
    """Remembers the pieces it has parsed, because layers and ranks repeat them."""

    def __init__(self) -> None:
        self._vars: dict[str, Var] = {}
        self._types: dict[tuple[str, str], Var] = {}
        self._layouts: dict[str, _Layout] = {}
        self._attrs: dict[str, tuple[dict[str, Any], int | None, tuple[int, ...]]] = {}
        self._values: dict[str, Any] = {}
        self._ops: dict[str, Op] = {}
        #: The ranks of a job share an op that they have in the same place.
        self._shared: set[Op] = set()
        self._shares_ops = False

    def parse(self, lines: list[str], start: int) -> tuple[Program, int]:
        """Read the program whose first header is `lines[start]`. Also returns the line after its end."""
        program = Program([], "text", legacy="block_idx" not in lines[start])
        return program, self._read_blocks(lines, start, program)

    def parse_without_header(self, lines: list[str], start: int) -> tuple[Program, int]:
        """Read the program whose first variable or op is on `lines[start]`."""
        program = Program([block := Block(0, -1)], "text")
        end = self._read_blocks(lines, self._read_block(lines, start, block, program, is_bare=True), program)
        if not block.vars:
            cause = "these ops come without their variables; copy the program from its line `{ // block 0` on"
            raise DamagedDump(f"line {start + 1}", cause, program)
        return program, end

    def _read_blocks(self, lines: list[str], at: int, program: Program) -> int:
        while (header := self._next_header(lines, at, len(program.blocks))) is not None:
            at, found = header
            if int(found[1]) != len(program.blocks):
                cause = f"block {found[1]} comes where block {len(program.blocks)} should"
                raise DamagedDump(f"line {at + 1}", cause, program)
            block = Block(len(program.blocks), int(found[2] or -1))
            program.blocks.append(block)
            at = self._read_block(lines, at + 1, block, program)
        return at

    @staticmethod
    def _next_header(lines: list[str], start: int, expected: int) -> tuple[int, re.Match[str]] | None:
        for at in range(start, len(lines)):
            if "//" in lines[at] and (found := HEADER.search(lines[at])):
                return None if expected and int(found[1]) == 0 else (at, found)
            if "(inputs={" in lines[at] and "op_role" in lines[at] and at == start:
                raise DamagedDump(f"line {at + 1}", "an op stands outside any block")
            if lines[at].endswith("{") and at > start:
                return None  # a program in another format
        return None

    def _read_block(self, lines: list[str], start: int, block: Block, program: Program, is_bare: bool = False) -> int:
        first = next(filter(None, map(_CONTENT.search, lines[start : start + 3])), None)
        prefix = prefix_pattern(first.string[: first.start()]) if first else None
        known_vars, known_ops, ops, variables, read_to = self._vars, self._ops, block.ops, block.vars, 0
        shared = self._shared
        for at in range(start, len(lines)):
            if at < read_to:
                continue
            raw = lines[at]
            if var := known_vars.get(raw):
                variables[var.name] = var
                continue
            if op := known_ops.get(raw):
                if not (op in shared and op.index == len(ops) and op.block == block.index):
                    op = Op(op.type, op.inputs, op.outputs, op.attrs, op.role, block.index, len(ops), op.sub_blocks)
                    known_ops[raw] = op
                    if self._shares_ops:
                        shared.add(op)
                ops.append(op)
                continue
            line = without_prefix(raw, prefix) if prefix else raw.strip()
            if not line:
                continue
            if line[0] == "}" and "(inputs={" not in line:
                lines[at] = line[1:]
                return at + (line == "}")
            if not line.startswith(("{", "var ", "persist ")) and not _CONTENT.match(line):
                if line.startswith(("#", "//")) or (LOG_RECORD.match(line) and not BODY.search(line)):
                    continue
                if is_bare:
                    return at
            try:
                try:
                    found = self._statement(line, block)
                except ValueError:
                    line, read_to = _with_continuation(line, lines, at + 1, prefix)
                    found, raw = self._statement(line, block), ""
            except ValueError as error:
                is_last = not any(lines[at + 1 : at + 3])
                cause = f"{error}; the dump looks truncated" if is_last else str(error)
                raise DamagedDump(f"line {at + 1}", cause, program) from None
            if isinstance(found, Var):
                variables[found.name] = known_vars[raw or line] = found
            else:
                ops.append(found)
                if raw and found.kind not in SETUP:
                    known_ops[raw] = found
                    if self._shares_ops:
                        shared.add(found)
        if is_bare:
            return len(lines)
        last = len(lines) - (not lines[-1])
        raise DamagedDump(f"line {last}", f"the dump is truncated: block {block.index} is never closed", program)

    def _statement(self, line: str, block: Block) -> Op | Var:
        if "(inputs={" not in line or line.startswith(("var ", "persist ")):
            return self._var(line)
        if line[-1] != ")" or _ENDS_IN_A_VALUE.search(line[-40:]):
            raise ValueError(f"an op is cut short: {excerpt(line)}")
        return self._op(line, block.index, len(block.ops))

    def _var(self, line: str) -> Var:
        head, _, spelled = line.rpartition(" : ")
        words, _, name = head.rpartition(" ")
        like = self._types.get((words, spelled))
        if like is None:
            like, name = _parse_declaration(head, spelled)
            if " " not in name:
                self._types[words, spelled] = like
        return Var(intern(name), like.dtype, like.shape, like.persistable, like.parameter, False, False, like.traits)

    def start_job(self, has_ranks: bool) -> None:
        """Ops are told apart by identity, so two jobs never share one."""
        self._shared, self._shares_ops = set(), has_ranks

    def _op(self, line: str, block: int, index: int) -> Op:
        # Fast path: with the quoted names taken out, most ops look like one already seen.
        end = line.find("}", line.find("(inputs={")) + 1
        pieces = line[:end].split("'")
        skeleton = "''".join(pieces[::2])
        layout = self._layouts.get(skeleton)
        is_plain = len(pieces) % 2 == 1 and "\\" not in line and '"' not in line
        if layout is None and is_plain:
            with suppress(ValueError):  # a name may hold a brace
                layout = self._layouts[skeleton] = _layout(*_parse_call(skeleton)[:3])
        if layout is not None and is_plain:
            names = tuple(map(intern, pieces[1::2]))
            op_type, outputs, inputs = layout[0], {}, {}
            for slot, span in layout[1]:
                outputs[slot] = names[span]
            for slot, span in layout[2]:
                inputs[slot] = names[span]
        else:
            op_type, outputs, inputs, end = _parse_call(line)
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


def _with_continuation(line: str, lines: list[str], start: int, prefix: re.Pattern[str] | None) -> tuple[str, int]:
    """A statement that was wrapped, or has a line break in a string, and the line after it."""
    pieces, is_in_text = [line], False
    for at in range(start, len(lines)):
        more = without_prefix(lines[at], prefix)
        is_statement = _CONTENT.match(more) or more.startswith(("persist ", "var ", "param ", "}{"))
        if (is_statement and not pieces[-1].endswith("} =")) or LOG_RECORD.match(more):
            return "".join(pieces), at
        is_in_text = bool(_FREE_TEXT.search(pieces[-1])) or (is_in_text and not _ATTRIBUTE.search(pieces[-1]))
        pieces += ["\n" if is_in_text and not pieces[-1].endswith(",") else " " * bool(more), more]
    return "".join(pieces), len(lines)


def _parse_declaration(head: str, spelled: str) -> tuple[Var, str]:
    found = _DECLARATION.match(head)
    if found is None or " : " in head:
        raise ValueError(f"neither a variable nor an op: {excerpt(f'{head} : {spelled}' if head else spelled)}")
    var = Var("", persistable=found[1] is not None, parameter=found[3] != "var")
    traits: dict[str, Any] = {"trainable": found[2] is not None} if var.parameter else {}
    if typed := _TENSOR.fullmatch(spelled):
        var.dtype, var.shape = dtype_named(typed[3].rpartition(".")[2]), shape_of(re.findall(r"-?\d+", typed[2]))
        traits |= {"stop_gradient": typed[4] == "True"} if typed[4] else {}
    elif ".shape" in spelled or not (typed := _OTHER_TYPE.fullmatch(spelled)):
        raise ValueError(f"a variable's type is unreadable: {excerpt(spelled)}")
    traits["kind"] = variable_kind(typed[1])
    var.traits = traits | ({"annotation": annotation} if (annotation := typed.groups()[-1]) else {})
    return var, found[4]


def _parse_slots(line: str, at: int) -> tuple[Slots, int]:
    """Read `X=['a'], Y=[]}` from just inside the opening brace."""
    slots: Slots = {}
    while found := _SLOT.match(line, at):
        slots[intern(found[1])] = tuple(map(intern, map(literals.unquote, literals.STRING.findall(found[2]))))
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
        spans.append((slot, slice(first, first + len(names))))
        first += len(names)
    return op_type, spans[: len(outputs)], spans[len(outputs) :]
