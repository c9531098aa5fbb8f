"""Fleet's meta optimizers nest, and each works in some of four methods. The script's optimizer is the innermost."""

import re
from functools import partial
from typing import Any

import paddle
from paddle.distributed.fleet.meta_optimizers.meta_optimizer_base import MetaOptimizerBase

from progdiff.ir.lineage import PLACEMENT_ATTRS
from progdiff.ir.passes import PassOp
from progdiff.ir.program import role_name
from progdiff.worker.compat import base
from progdiff.worker.passes import PassRecorder, Seen, source_of
from progdiff.worker.patches import with_subclasses, wrap
from progdiff.worker.static.programs import own_program

_METHODS = ("minimize_impl", "backward", "apply_gradients", "apply_optimize")
_OF_OPTIMIZERS = ("apply_gradients", "_apply_optimize", "_create_optimization_pass")
#: Paddle drops these whenever it copies a program.
_FOR_INFERENCE = {"use_mkldnn", "mkldnn_data_type", "use_quantizer", "with_quant_attr"}
_UNSHOWN = PLACEMENT_ATTRS - {"seed", "fix_seed", "op_device"} | {
    "op_callstack",
    "sub_block",
    "sub_blocks",
    *_FOR_INFERENCE,
}
_FRAME = re.compile(r'File "(paddle/[^"]*(?:optimizer|amp)[^"]*)", line (\d+)')
_LONGEST_VALUE = 60


def _describe(desc: Any, block: int, number: int) -> PassOp:
    attrs = {name: desc.attr(name) for name in sorted(desc.attr_names()) if name not in _UNSHOWN}
    inputs = ", ".join(name for slot in desc.input_names() for name in desc.input(slot))
    settings = " ".join(
        f"{name}={str(value)[:_LONGEST_VALUE]}" for name, value in attrs.items() if value not in ("", [])
    )
    frames = _FRAME.findall("".join(desc.attr("op_callstack"))) if desc.has_attr("op_callstack") else []
    phase = role_name(desc.attr("op_role") if desc.has_attr("op_role") else None)
    text = f"({inputs}) → {', '.join(desc.output_arg_names())} {settings}".rstrip()
    return PassOp(number, block, desc.type(), phase, text, ":".join(frames[-1]) if frames else None)


def _ops_of(program: Any) -> list[Seen]:
    whole = own_program(program).desc
    blocks = (whole.block(at) for at in range(whole.num_blocks()))
    descs = ((block.op(at), block.id) for block in blocks for at in range(block.op_size()))
    return [
        Seen(desc.id(), desc.original_id(), (block, hash(desc.serialize_to_string())), partial(_describe, desc, block))
        for desc, block in descs
    ]


class FleetPasses:
    def __init__(self, recorder: PassRecorder) -> None:
        self._recorder, self._is_installed = recorder, False

    def follow(self, program: Any) -> None:
        """Only the first program that is handed to Fleet."""
        if self._is_installed:
            return
        self._is_installed, self._recorder.look = True, partial(_ops_of, program)
        for kind in set(with_subclasses(MetaOptimizerBase)):
            for name in vars(kind).keys() & _METHODS:
                wrap(kind, name, self._run)
        for name in vars(paddle.optimizer.Optimizer).keys() & _OF_OPTIMIZERS:
            wrap(paddle.optimizer.Optimizer, name, self._run_optimizer)
        wrap(base.backward, "append_backward", self._append_backward)

    def _run(self, method: Any, optimizer: Any, *arguments: Any, **options: Any) -> Any:
        with self._recorder.inside(type(optimizer).__name__, source_of(method)):
            return method(optimizer, *arguments, **options)

    def _run_optimizer(self, method: Any, optimizer: Any, *arguments: Any, **options: Any) -> Any:
        """Some of the helpers of meta optimizers are optimizers too."""
        is_helper = (
            not type(optimizer).__module__.startswith("paddle.optimizer") and "Optimizer" in type(optimizer).__name__
        )
        return (
            method(optimizer, *arguments, **options)
            if is_helper
            else self._run(method, optimizer, *arguments, **options)
        )

    def _append_backward(self, append: Any, *arguments: Any, **options: Any) -> Any:
        """With checkpoints, it is recompute's own work."""
        if options.get("checkpoints"):
            return append(*arguments, **options)
        with self._recorder.inside("append_backward", source_of(append)):
            return append(*arguments, **options)
