"""Changes to Paddle's behaviour; those for one mode are in its `cpu` module. run.json lists those that a run used.

On GPUs, only `hand_pipelines_to_their_trainer` and `be_a_spawned_process` are used.
"""

import importlib
import os
from collections.abc import Callable
from functools import wraps
from types import SimpleNamespace
from typing import Any, Concatenate, ParamSpec, TypeVar

import paddle

from progdiff.worker import patches
from progdiff.worker.compat import IS_PADDLE_2_4, base, core
from progdiff.worker.rank import Rank

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
PIPELINE_FLAG = "FLAGS_new_executor_micro_batching"
_SETUP_OPS = ("c_gen_nccl_id", "c_comm_init")


def workaround(apply: Callable[Arguments, Result]) -> Callable[Concatenate[Rank, Arguments], Result]:
    """The function's name and docstring go into the run's record."""

    def recorded(rank: Rank, /, *arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        rank.tell(workarounds=[f"{apply.__name__}: {' '.join((apply.__doc__ or '').split())}"])
        return apply(*arguments, **options)

    return recorded


class CoreWithCuda:
    """`core` as a GPU build's, for modules that only write programs."""

    def __getattr__(self, name: str) -> Any:
        return getattr(core, name)

    def is_compiled_with_cuda(self) -> bool:
        return True

    def CUDAPlace(self, index: int) -> Any:
        return core.CPUPlace()

    def NCCLParallelContext(self, *arguments: Any) -> Any:
        return SimpleNamespace(init_with_ring_id=lambda ring: None)


@workaround
def skip_waiting_for_ranks() -> None:
    """Rank 0 waits for the others' NCCL ports while it builds, and without GPUs nothing listens on them."""
    for module in ("distributed.fleet.base.private_helper_function", *["fluid.transpiler.details"] * IS_PADDLE_2_4):
        patches.replace_everywhere(
            importlib.import_module(f"paddle.{module}").wait_server_ready, lambda endpoints: None
        )


@workaround
def build_pipeline_without_gpu() -> None:
    """The pipeline optimizer makes a CUDAPlace while it builds, which ends the process when there is no GPU."""
    module = "paddle.fluid.optimizer" if IS_PADDLE_2_4 else "paddle.incubate.optimizer.pipeline"
    patches.assign(vars(importlib.import_module(module)), "core", CoreWithCuda())


@workaround
def write_nccl_setup_on_cpu_wheel() -> None:
    """CPU wheels refuse to create communicators and lack c_gen_nccl_id, so its description is written directly."""
    patches.assign(
        vars(importlib.import_module("paddle.distributed.fleet.meta_optimizers.common")), "core", CoreWithCuda()
    )
    get_flags = paddle.get_flags
    patches.assign(
        paddle,
        "get_flags",
        lambda name: {name: False} if name == "FLAGS_dynamic_static_unified_comm" else get_flags(name),
    )
    append_op = base.framework.Block.append_op

    @wraps(append_op)
    def append(block: Any, *arguments: Any, **options: Any) -> Any:
        if options.get("type") not in _SETUP_OPS:
            return append_op(block, *arguments, **options)
        desc = block.desc.append_op()
        desc.set_type(options["type"])
        for assign, slots in ((desc.set_input, options["inputs"]), (desc.set_output, options["outputs"])):
            for slot, var in slots.items():
                assign(slot, [var.name])
        for name, value in options["attrs"].items():
            desc._set_attr(name, int(value) if name == "op_role" else value)
        block._sync_with_cpp()
        return block.ops[-1]

    patches.assign(base.framework.Block, "append_op", append)


@workaround
def run_ops_in_program_order() -> None:
    """Collectives on CPUs block, so ranks must reach them in one order. Profiles and peak memory need it too."""
    paddle.set_flags({"FLAGS_new_executor_sequential_run": True})


@workaround
def stand_in_for_nccl_ops() -> None:
    """NCCL ops have no CPU kernels, so a copy of each program calls Python instead. The dumps are taken before that."""


@workaround
def time_ops_with_a_clock() -> None:
    """The GPU wheel's profiler cannot start without a CUDA driver, so a clock is read between ops."""


@workaround
def emulate_half_precision() -> None:
    """CPUs lack half-precision kernels, so each op computes in float32, and its result is rounded."""


@workaround
def hand_pipelines_to_their_trainer() -> None:
    """Paddle 2.6 runs a pipeline's unsplit program unless FLAGS_new_executor_micro_batching is false."""
    os.environ[PIPELINE_FLAG] = "false"


@workaround
def be_a_spawned_process(function: Callable[..., Any], arguments: Any) -> Any:
    """The ranks are there already, so each calls the function that `spawn` is given."""
    function(*arguments)
    return SimpleNamespace(join=lambda timeout=None: True)


@workaround
def run_scripts_written_for_paddle_1() -> None:
    """They never ask for static mode, and Paddle 2.4 lacks an attribute that Fleet 1's AMP over recompute needs."""
    paddle.enable_static()
    patches.assign(base.optimizer.RecomputeOptimizer, "_auxiliary_vars", {})
