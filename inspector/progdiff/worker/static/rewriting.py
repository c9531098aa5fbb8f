"""Runnable copies of a program, with some of its ops rewritten. The script's own program is never changed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle

from progdiff.ir.kinds import COMMUNICATION, MARKERS, SETUP, Kind
from progdiff.ir.program import Op, Program
from progdiff.readers.dump import read_programs
from progdiff.worker.compat import core, framework_pb2
from progdiff.worker.profiling import Expected

Feed = dict[str, Any]
#: Paddle's own `Executor.run`, as it is before the probes wrap it.
plain_run = paddle.static.Executor.run
#: A pipeline's phases: once before the micro-batches, for each of them, and once after.
_PIPELINE_PHASES = (("lr",), ("forward", "backward"), ("optimize",))


def as_ir(program: Any) -> Program:
    return read_programs(program.desc.serialize_to_string(), "program")[0]


def op_desc(op_type: str, inputs: dict[str, Sequence[str]], outputs: dict[str, Sequence[str]], **integers: int) -> Any:
    desc = framework_pb2.OpDesc(type=op_type)
    for side, slots in ((desc.inputs, inputs), (desc.outputs, outputs)):
        for slot, names in slots.items():
            side.add(parameter=slot, arguments=names)
    for name, value in integers.items():
        desc.attrs.add(name=name, type=framework_pb2.INT, i=value)
    return desc


def python_op(function: Callable[..., tuple[Any, ...]], inputs: Sequence[str], outputs: Sequence[str]) -> Any:
    """A py_func op. The function returns `(None,)` if it has no output."""
    callable_id = core._append_python_callable_object_and_return_id(function)
    desc = op_desc("py_func", {"X": inputs}, {"Out": outputs}, forward_callable_id=callable_id, backward_callable_id=-1)
    desc.attrs.add(name="backward_skip_vars", type=framework_pb2.STRINGS)
    return desc


def tensor_type(var: Any) -> Any:
    """The dtype and shape inside a VarDesc, if it is of a dense tensor."""
    field = "lod_tensor" if hasattr(var.type, "lod_tensor") else "dense_tensor"
    return getattr(var.type, field).tensor if var.type.HasField(field) else None


def declare(block: Any, name: str, dtype: int, shape: Sequence[int]) -> None:
    var = block.vars.add(name=name)
    var.type.type = 7  # a dense tensor, whose name differs between releases
    described = getattr(var.type, "lod_tensor" if hasattr(var.type, "lod_tensor") else "dense_tensor").tensor
    described.data_type, described.dims[:] = dtype, shape


class Rewrite:
    def begin(self, desc: Any) -> None:
        """See the whole ProgramDesc before any op."""

    def op(self, op: Op, descs: list[Any], block: Any) -> list[Any]:
        """What runs in place of `descs`, which stand for `op` so far."""
        return descs


class Without(Rewrite):
    def __init__(self, *kinds: Kind) -> None:
        self._kinds = kinds

    def op(self, op: Op, descs: list[Any], block: Any) -> list[Any]:
        return [] if op.kind in self._kinds else descs


WITHOUT_FEEDS = Without(Kind.FEED)
WITHOUT_COMMUNICATION = Without(*SETUP, *MARKERS, *COMMUNICATION)


@dataclass
class Section:
    program: Any
    inputs: set[str]
    expected: list[Expected]


def pipeline_sections(ir: Program) -> list[list[Op]]:
    return [[op for phase in phases for op in ir.blocks[0].ops if op.phase == phase] for phases in _PIPELINE_PHASES]


class Copy:
    """One section; or three, of which the second runs once for each micro-batch."""

    def __init__(self, program: Any, ir: Program, rewrites: Sequence[Rewrite], sections: list[list[Op]] | None = None):
        self._original, self._ir, self._rewrites = program.desc.serialize_to_string(), ir, rewrites
        #: What one section leaves for a later one.
        self.handed_on: set[str] = set()
        written: set[str] = set()
        for ops in sections or ():
            self.handed_on.update(name for op in ops for name in op.input_names if name in written)
            written.update(name for op in ops if op.kind is not Kind.FEED for name in op.output_names)
        self._written_last = {name for op in (sections or [[]])[-1] for name in op.output_names}
        self.sections = [self._section(ops) for ops in sections or [ir.blocks[0].ops]]

    def _section(self, outermost: list[Op]) -> Section:
        desc = framework_pb2.ProgramDesc.FromString(self._original)
        for rewrite in self._rewrites:
            rewrite.begin(desc)
        expected: dict[int, list[Expected]] = {block.index: [] for block in self._ir.blocks}
        for block, message in zip(self._ir.blocks, desc.blocks):
            rewritten = []
            for op in (block.ops if block.index else outermost) if block.live else ():
                descs = [framework_pb2.OpDesc.FromString(message.ops[op.index].SerializeToString())]
                for rewrite in self._rewrites:
                    descs = descs and rewrite.op(op, descs, message)
                rewritten += descs
                inner = expected[op.sub_blocks[0]] if op.sub_blocks else []
                expected[block.index] += [Expected(found.type, (block.index, op.index), inner) for found in descs[:1]]
            del message.ops[:]
            message.ops.extend(rewritten)
        for var in desc.blocks[0].vars:  # a loop's gradient has variables of the same names for one turn
            var.persistable = var.persistable or var.name in self.handed_on
        inputs = {name for block in desc.blocks for op in block.ops for slot in op.inputs for name in slot.arguments}
        return Section(paddle.static.Program.parse_from_string(desc.SerializeToString()), inputs, expected[0])

    def run_section(self, index: int, executor: Any, scope: Any, feed: Feed, fetch: Sequence[str] = ()) -> list[Any]:
        section = self.sections[index]
        used = {name: values for name, values in feed.items() if name in section.inputs}
        return plain_run(executor, section.program, used, list(fetch), scope=scope) if section.expected else []

    def run(self, executor: Any, scope: Any, feeds: list[Feed], fetch: Sequence[str]) -> list[Any]:
        """One step. Each fetched value is the mean over the micro-batches, which run one after another."""
        if len(self.sections) == 1:
            return self.run_section(0, executor, scope, feeds[0], fetch)
        late = [name for name in fetch if name in self._written_last]
        early = [name for name in fetch if name not in late]
        self.run_section(0, executor, scope, feeds[0])
        results = [self.run_section(1, executor, scope, feed, early) for feed in feeds]
        values = dict(zip(early, (np.mean(found, axis=0) for found in zip(*results))))
        values.update(zip(late, self.run_section(2, executor, scope, feeds[-1], late)))
        return [values[name] for name in fetch]

    def expected(self, micro_batches: int) -> list[Expected]:
        counts = (1, micro_batches, 1)
        return [found for section, count in zip(self.sections, counts) for found in section.expected * count]
