"""A CompiledProgram takes its graph when it is made, and ops that are added to its program later never run."""

from typing import Any

import paddle

from progdiff.ir.kinds import Kind
from progdiff.worker import patches
from progdiff.worker.ops.tensors import ByTensor
from progdiff.worker.rank import Rank
from progdiff.worker.source_lines import line_of_op
from progdiff.worker.static.rewriting import as_ir


class CompiledPrograms:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._as_compiled: ByTensor[Any] = ByTensor()
        patches.wrap(paddle.static.CompiledProgram, "__init__", self._compile)

    def _compile(self, make: Any, compiled: Any, *arguments: Any, **options: Any) -> None:
        make(compiled, *arguments, **options)
        if hasattr(program := compiled._program, "desc"):
            self._as_compiled[compiled] = program.desc.block(0).op_size(), program.desc.serialize_to_string(), None

    def what_runs(self, given: Any) -> Any:
        program = getattr(given, "_program", None) or given
        count, text, earlier = self._as_compiled.get(given) or (None, b"", None)
        if count is None or count >= program.desc.block(0).op_size():
            return program
        if earlier is None:
            earlier = paddle.static.Program.parse_from_string(text)
            earlier._copy_param_info_from(program)
            vars(earlier).update({name: value for name, value in vars(program).items() if name == "lr_scheduler"})
            self._as_compiled[given] = count, text, earlier
            self._report(as_ir(program).blocks[0].ops, as_ir(earlier).blocks[0].ops)
        return earlier

    def _report(self, ops: list[Any], compiled: list[Any]) -> None:
        known = {(op.type, *op.output_names) for op in compiled}
        if late := [
            op
            for op in ops
            if (op.type, *op.output_names) not in known and op.kind is not Kind.FEED and "col" not in op.attrs
        ]:
            self._rank.tell(late_ops=(len(late), late[0].type, line_of_op(late[0])))
