"""Binary ProgramDesc: .pdmodel, __model__, .desc and .pb files.

Blocks are walked by hand, so that damage has an offset and the ops before it are kept. protobuf decodes the rest.
"""

import re
from collections.abc import Iterator
from typing import Any

from progdiff.ir.program import Block, Program
from progdiff.readers import desc, schema
from progdiff.readers.limits import DamagedDump

#: Block 0's tag and length, then `idx: 0` and the tag of `parent_idx`.
MAGIC = re.compile(rb"\x0a[\x80-\xff]{0,5}[\x00-\x7f]\x08\x00\x10")
_VARINT, _LENGTH_DELIMITED = 0, 2
_REPEATED = {name: {field for field, _, _, repeated in fields if repeated} for name, fields in schema.FIELDS.items()}


class _Parser:
    def __init__(self, data: bytes) -> None:
        self.data = data
        self.offset = 0
        self.program = Program([], "binary")
        self.attributes: dict[bytes, desc.Attribute] = {}

    def varint(self, at: int) -> tuple[int, int]:
        value = 0
        for shift, byte in enumerate(self.data[at : at + 10]):
            value |= (byte & 0x7F) << 7 * shift
            if byte < 0x80:
                return value - (value >> 63 << 64), at + shift + 1
        raise ValueError("the dump is truncated" if at + 10 > len(self.data) else "a number is malformed")

    def fields(self, at: int, end: int) -> Iterator[tuple[int, int, int]]:
        """Each field's number, and either (value, -1) or the span of its bytes."""
        while at < end:
            self.offset = at
            tag, at = self.varint(at)
            if tag & 7 not in (_VARINT, _LENGTH_DELIMITED) or not 0 < tag >> 3 < 16:
                raise ValueError("these bytes are not part of a ProgramDesc")
            value, at = self.varint(at)
            if tag & 7 == _VARINT:
                yield tag >> 3, value, -1
            elif value < 0 or (at + value > end and end != len(self.data)):
                raise ValueError("a field is longer than the block that holds it")
            else:
                yield tag >> 3, at, at + value
                at += value
        if at > len(self.data):
            raise ValueError("the dump is truncated")

    def decode(self, name: str, start: int, end: int) -> Any:
        if not 0 <= start <= end <= len(self.data):
            raise ValueError("the dump is truncated" if end > 0 else "a field has the wrong wire type")
        return schema.message_classes()[name].FromString(self.data[start:end])

    def read(self) -> Program:
        for number, start, end in self.fields(0, len(self.data)):
            if number == schema.PROGRAM_BLOCKS:
                self.read_block(start, end)
            elif number == schema.PROGRAM_VERSION:
                self.program.legacy = desc.is_legacy(self.decode("Version", start, end).version)
        return self.program

    def read_block(self, block_start: int, block_end: int) -> None:
        block = Block(len(self.program.blocks), -1)
        self.program.blocks.append(block)
        for number, start, end in self.fields(block_start, block_end):
            if number == schema.BLOCK_INDEX and start != block.index:
                raise ValueError(f"block {start} comes where block {block.index} should")
            if number == schema.BLOCK_PARENT:
                block.parent = start
            elif number == schema.BLOCK_VARS:
                var = desc.build_var(_as_dict(self.decode("VarDesc", start, end)))
                block.vars[var.name] = var
            elif number == schema.BLOCK_OPS:
                message = self.decode("OpDesc", start, end)
                attributes = [self.attributes.get(raw) or self.attribute(raw) for raw in message.attrs]
                message.ClearField("attrs")
                block.ops.append(desc.build_op(_as_dict(message), attributes, block.index, len(block.ops)))
            elif number > schema.BLOCK_OPS and end != -1:
                raise ValueError("a block holds something that is neither an op nor a variable")

    def attribute(self, raw: bytes) -> desc.Attribute:
        self.attributes[raw] = desc.attribute(_as_dict(schema.message_classes()["Attr"].FromString(raw)))
        return self.attributes[raw]


def _as_dict(message: Any) -> desc.Message:
    repeated = _REPEATED[message.DESCRIPTOR.name]
    fields = {}
    for field, value in message.ListFields():
        values = list(value) if field.name in repeated else [value]
        if field.message_type is not None:
            values = [_as_dict(inner) for inner in values]
        elif isinstance(values[0], bytes):
            values = [text.decode(errors="replace") for text in values]
        fields[field.name] = values
    return fields


def parse(data: bytes) -> Program:
    from google.protobuf.message import DecodeError

    parser = _Parser(data)
    try:
        return parser.read()
    except (ValueError, DecodeError) as error:
        cause = "an op or variable is corrupt" if isinstance(error, DecodeError) else str(error)
        raise DamagedDump(f"offset {parser.offset}", cause, parser.program) from None
