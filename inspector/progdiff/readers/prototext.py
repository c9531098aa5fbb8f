"""ProgramDesc in protobuf's text format: `to_string`, and `str(program)` in Paddle 1.x."""

import codecs
import re
import struct
from typing import Any

from progdiff.ir.program import Block, Program
from progdiff.readers import desc
from progdiff.readers.limits import MAX_NESTING, DamagedDump, excerpt
from progdiff.readers.pastes import LOG_RECORD, prefix_pattern, without_prefix

HEADER = re.compile(r"blocks\s*\{")
_TOKEN = re.compile(r"""\s*(?:(\})|(\w+)\s*:?\s*\{|(\w+)\s*:\s*("(?:[^"\\]|\\.)*"|[-+\w.]+)|(?:#|//).*)""")
_TOP_LEVEL = re.compile(r"(?:blocks|version|op_version_map|op_compatible_map)\s*\{")
_INDEX = re.compile(r"\bidx\s*:")
_HOLDS_A_FIELD = re.compile(r'(?:blocks|ops|vars|attrs|inputs|outputs) \{$|(?:arguments|parameter|name|type): "')
#: A program's last brace, with other output right behind it.
_GLUED = re.compile(r"\}(?!\s*(?:$|\}|version|op_\w+_map))(.*)")
_OPEN, _CLOSE, _FIELD = range(3)
_WORDS = {"true": True, "True": True, "false": False, "False": False}

_Token = tuple[int, str, Any]


def starts_program(lines: list[str], at: int) -> bool:
    return any(_INDEX.search(line) for line in lines[at : at + 3])


def _value(field: str, text: str) -> Any:
    if text[0] == '"':
        if "\\" not in text:
            return text[1:-1]
        # The escapes spell the bytes of UTF-8.
        return codecs.decode(text[1:-1].encode(), "unicode_escape").encode("latin-1").decode(errors="replace")
    if text in _WORDS:
        return _WORDS[text]
    if field in ("f", "floats"):
        single: float = struct.unpack("f", struct.pack("f", float(text)))[0]
        return single
    if field in ("float64", "float64s", "r"):
        return float(text)
    return text if text[0].isalpha() else float(text) if "." in text else int(text)


def _tokenize(line: str) -> tuple[_Token, ...]:
    tokens: list[_Token] = []
    at = 0
    while at < len(line):
        found = _TOKEN.match(line, at)
        if found is None:
            raise ValueError(f"not protobuf text: {excerpt(line[at:])}")
        if found[1]:
            tokens.append((_CLOSE, "", None))
        elif found[2]:
            tokens.append((_OPEN, found[2], None))
        elif found[3]:
            tokens.append((_FIELD, found[3], _value(found[3], found[4])))
        at = found.end()
    return tuple(tokens)


def parse(lines: list[str], start: int) -> tuple[Program, int]:
    """Read the program that opens on `lines[start]`. Also returns the line after its end."""
    program = Program([], "protobuf-text")
    header = HEADER.search(lines[start])
    assert header is not None
    second = next(filter(None, map(_INDEX.search, lines[start + 1 : start + 3])), None)
    prefix = prefix_pattern(second.string[: second.start()]) if second else None
    # Nearly every line has been seen before, so tokenizing is mostly a look-up.
    seen: dict[str, tuple[_Token, ...]] = {}
    stack: list[tuple[str, desc.Message]] = []
    message: desc.Message = {}
    at = start
    try:
        for at in range(start, len(lines)):
            line = lines[at][header.start() :] if at == start else lines[at]
            if prefix and at != start:
                line = without_prefix(line, prefix)
            tokens = seen.get(line)
            if tokens is None and LOG_RECORD.match(line.strip()) and not _HOLDS_A_FIELD.search(line):
                continue
            if not stack and at != start and line.strip() and not _continues(lines, at, line):
                return program, at
            if len(stack) == 1 and (glued := _GLUED.match(line)):
                _finish(program, "", stack[0][0], message)
                lines[at] = glued[1]
                return program, at
            if tokens is None:
                tokens = seen[line] = _tokenize(line.strip())
            for action, field, value in tokens:
                if action == _FIELD:
                    if field in message:
                        message[field].append(value)
                    else:
                        message[field] = [value]
                elif action == _OPEN:
                    if not stack and field == "blocks":
                        program.blocks.append(Block(len(program.blocks), -1))
                    elif len(stack) > MAX_NESTING:
                        raise ValueError(f"nested deeper than the limit of {MAX_NESTING}")
                    stack.append((field, message))
                    message = {}
                else:
                    closed = message
                    field, message = stack.pop()
                    if len(stack) > 1:
                        message.setdefault(field, []).append(closed)
                    else:
                        _finish(program, stack[0][0] if stack else "", field, closed)
    except (ValueError, OverflowError) as error:
        raise DamagedDump(f"line {at + 1}", str(error), program) from None
    except (AttributeError, IndexError, TypeError):
        raise DamagedDump(f"line {at + 1}", "the braces do not enclose a ProgramDesc", program) from None
    if stack:
        raise DamagedDump(f"line {at + 1}", f"the dump is truncated: '{stack[-1][0]}' is never closed", program)
    return program, len(lines)


def _continues(lines: list[str], at: int, line: str) -> bool:
    """Whether a line after a top-level message still belongs to the same program."""
    if re.match(r"\s*(?:ops|vars)\s*\{", line):
        raise ValueError("an op or variable stands outside any block")
    is_next_program = any(re.search(r"\bidx\s*:\s*0\b", following) for following in lines[at : at + 2])
    return _TOP_LEVEL.match(line.strip()) is not None and not is_next_program


def _finish(program: Program, parent: str, field: str, message: desc.Message) -> None:
    block = program.blocks[-1]
    if parent == "blocks" and field == "ops":
        attributes = [desc.attribute(attribute) for attribute in message.get("attrs", ())]
        if "ops" in message or len(message.get("type", ())) > 1:
            raise ValueError("two ops run into each other: a brace is missing")
        if stray := message.keys() - {"inputs", "outputs", "type", "attrs", "is_target"}:
            raise ValueError(f"an op holds the unknown field '{min(stray)}'")
        block.ops.append(desc.build_op(message, attributes, block.index, len(block.ops)))
    elif parent == "blocks" and field == "vars":
        var = desc.build_var(message)
        block.vars[var.name] = var
    elif parent == "blocks":
        raise ValueError(f"a block holds '{field}', which is neither an op nor a variable")
    elif field == "blocks":
        if desc.first(message, "idx") != block.index or message.keys() - {"idx", "parent_idx", "forward_block_idx"}:
            raise ValueError(f"block {block.index} has the wrong number or stray fields")
        block.parent = int(desc.first(message, "parent_idx", -1))
    elif field == "version" and not parent:
        program.legacy = desc.is_legacy(desc.first(message, "version"))
