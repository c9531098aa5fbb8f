"""The CPU path's one extra step: a copy of each program, with Gloo's collectives in place of NCCL's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import paddle
from paddle.base.proto import framework_pb2

from progdiff.ir.kinds import COMMUNICATION, MARKERS, SETUP, Kind, kind_of
from progdiff.ir.program import Op, Program
from progdiff.ir.traffic import rings_of
from progdiff.readers.dump import read_programs
from progdiff.runner.worker.profiling import Expected
from progdiff.runner.worker.static.gloo import GlooRings
from progdiff.runner.worker.static.stopwatch import Stopwatch

#: The rings are made in Python, nothing runs on another stream, and batches are fed.
_DROPPED = SETUP | MARKERS | {Kind.FEED}


@dataclass
class Lowered:
    program: Any
    expected: list[Expected]


def as_ir(program: Any) -> Program:
    return read_programs(program.desc.serialize_to_string(), "program")[0]


class Lowering:
    def __init__(self, startup: Any) -> None:
        self.rings = GlooRings(rings_of(as_ir(startup)))

    def _replacement(self, op: Op, original: Any) -> Any:
        if op.kind in COMMUNICATION:
            return self.rings.replacement(op)
        if op.type == "c_identity":
            return framework_pb2.OpDesc(type="assign", inputs=original.inputs, outputs=original.outputs)
        copy = framework_pb2.OpDesc.FromString(original.SerializeToString())
        for attr in copy.attrs:
            if attr.name == "op_device":
                attr.s = ""
        return copy

    def lower(
        self,
        program: Any,
        select: Callable[[list[Op]], list[Op]] = list,
        keep: frozenset[str] = frozenset(),
        stopwatch: Stopwatch | None = None,
    ) -> Lowered:
        """`select` picks and orders block 0's ops. Variables in `keep` outlive the run."""
        desc, ir = framework_pb2.ProgramDesc.FromString(program.desc.serialize_to_string()), as_ir(program)
        expected: dict[int, list[Expected]] = {block.index: [] for block in ir.blocks}
        for block, message in zip(ir.blocks, desc.blocks):
            lowered = []
            for op in (select(block.ops) if block.index == 0 else block.ops) if block.live else ():
                if op.kind in _DROPPED:
                    continue
                replacement, place = self._replacement(op, message.ops[op.index]), (block.index, op.index)
                if stopwatch and not op.sub_blocks:
                    lowered += [stopwatch.mark(None), replacement, stopwatch.mark(place)]
                else:
                    lowered.append(replacement)
                expected[block.index].append(
                    Expected(replacement.type, place, expected[op.sub_blocks[0]] if op.sub_blocks else [])
                )
            del message.ops[:]
            message.ops.extend(lowered)
            for var in message.vars:
                var.persistable = var.persistable or var.name in keep
        return Lowered(paddle.static.Program.parse_from_string(desc.SerializeToString()), expected[0])


def without_communication(program: Any) -> Any:
    """A copy that one rank can run alone."""
    desc = framework_pb2.ProgramDesc.FromString(program.desc.serialize_to_string())
    for block in desc.blocks:
        for index in reversed(range(len(block.ops))):
            if kind_of(block.ops[index].type) in SETUP | MARKERS | COMMUNICATION:
                del block.ops[index]
    return paddle.static.Program.parse_from_string(desc.SerializeToString())


def as_expected(ir: Program, block: int = 0) -> list[Expected]:
    """The ops of a program that runs as it is."""
    return [
        Expected(op.type, (block, op.index), as_expected(ir, op.sub_blocks[0]) if op.sub_blocks else [])
        for op in ir.blocks[block].ops
    ]
