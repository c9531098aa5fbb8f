"""The passes of semi-automatic parallelism, which `Engine._parallel_pir` calls in a row."""

import importlib
import sys
from functools import partial
from typing import Any

import paddle
from paddle.distributed.passes.pass_base import PassBase

from progdiff.ir.passes import PassOp
from progdiff.ir.program import role_name
from progdiff.worker.passes import PassRecorder, Seen, source_of
from progdiff.worker.patches import wrap

_FUNCTIONS = ("apply_mix2dist_pass", "apply_partition_pass", "remove_unuseful_comm_op_pass", "pipeline_pass")
_UNSHOWN = ("op_callstack", "op_dist_attr", "op_role", "stop_gradient", "struct_name", "chunk_id", "origin_id")
_LONGEST_VALUE = 60


def _kind(value: Any) -> str:
    is_tensor = value.initialized() and (value.is_dense_tensor_type() or value.is_dist_dense_tensor_type())
    return f"{value.dtype.name.lower()}{list(value.shape)}".replace(" ", "") if is_tensor else "_"


def _text(op: Any) -> str:
    def kinds(values: list[Any]) -> str:
        return ", ".join(_kind(value) for value in values)

    settings = " ".join(
        f"{name}={str(own)[:_LONGEST_VALUE]}" for name, own in sorted(op.attrs().items()) if name not in _UNSHOWN
    )
    return f"({kinds(op.operands_source())}) → {kinds(op.results())} {settings}".rstrip()


def _describe(op: Any, text: str, number: int) -> PassOp:
    return PassOp(number, 0, op.name(), role_name(op.op_role if op.op_role >= 0 else None), text)


class EnginePasses:
    def __init__(self, recorder: PassRecorder) -> None:
        self._recorder = recorder
        self._program: Any = None
        #: For the ops of a clone, those that they were cloned from.
        self._originals: dict[int, int] = {}
        self._is_inside = False
        engine = importlib.import_module("paddle.distributed.auto_parallel.static.engine")
        wrap(engine.Engine, "_parallel_pir", self._parallelise)
        wrap(paddle.pir.Program, "clone", self._clone)
        wrap(PassBase, "apply", self._run_named)
        owners = [(engine, name) for name in _FUNCTIONS if hasattr(engine, name)]
        owners += [(engine.ReshardPasses, "apply_reshard_pass"), (paddle.base.libpaddle.pir, "apply_dist2dense_pass")]
        for owner, name in owners:
            wrap(owner, name, partial(self._run, name))
        wrap(engine.RemovePasses, "apply_all", partial(self._run, "RemovePasses"))
        wrap(paddle.autograd.ir_backward, "append_backward", partial(self._run, "append_backward"))
        wrap(paddle.static.amp.decorator.OptimizerWithMixedPrecision, "minimize", partial(self._run, "amp"))
        wrap(paddle.optimizer.Optimizer, "_apply_optimize", self._run_optimizer)

    def _ops(self) -> list[Seen]:
        texts = ((op, _text(op)) for op in (self._program.global_block().ops if self._program else ()))
        return [
            Seen(op.id(), self._originals.get(op.id()) or op.id(), (text, op.op_role), partial(_describe, op, text))
            for op, text in texts
        ]

    def _parallelise(self, parallelise: Any, engine: Any, mode: str) -> Any:
        if mode != "train" or self._program is not None:
            return parallelise(engine, mode)
        self._program, self._is_inside = engine._fwd_main_progs[mode], True
        self._recorder.look = self._ops
        try:
            with self._recorder.inside("Engine._parallel_pir", source_of(parallelise)):
                return parallelise(engine, mode)
        finally:
            self._is_inside = False

    def _clone(self, clone: Any, program: Any, *arguments: Any, **options: Any) -> Any:
        copy = clone(program, *arguments, **options)
        if self._is_inside and program is self._program and sys._getframe(2).f_code.co_name == "_parallel_pir":
            self._recorder.take()
            pairs = zip(copy.global_block().ops, program.global_block().ops)
            self._originals |= {new.id(): self._originals.get(old.id(), old.id()) for new, old in pairs}
            self._program = copy
        return copy

    def _run(self, name: str, function: Any, /, *arguments: Any, **options: Any) -> Any:
        if not self._is_inside:
            return function(*arguments, **options)
        with self._recorder.inside(name.removeprefix("apply_"), source_of(function)):
            return function(*arguments, **options)

    def _run_named(self, apply: Any, own: Any, *arguments: Any, **options: Any) -> Any:
        if not self._is_inside:
            return apply(own, *arguments, **options)
        with self._recorder.inside(own.name, source_of(type(own)._apply_single_impl)):
            return apply(own, *arguments, **options)

    def _run_optimizer(self, apply: Any, optimizer: Any, *arguments: Any, **options: Any) -> Any:
        return self._run(type(optimizer).__name__, apply, optimizer, *arguments, **options)
