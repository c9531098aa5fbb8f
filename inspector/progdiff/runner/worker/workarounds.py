"""Changes to Paddle's behaviour; those for one mode are in its `cpu.py`. run.json lists those that a run used.

None of them is used for training on GPUs.
"""

import importlib
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

import paddle
from paddle.base import core

from progdiff.runner.worker.rank import Rank

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
IS_PADDLE_3 = not paddle.__version__.startswith(("1.", "2."))
_SETUP_OPS = ("c_gen_nccl_id", "c_comm_init")


def workaround(apply: Callable[Arguments, Result]) -> Callable[Concatenate[Rank, Arguments], Result]:
    """The function's name and docstring go into the run's record."""

    def recorded(rank: Rank, /, *arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        note = f"{apply.__name__}: {' '.join((apply.__doc__ or '').split())}"
        if note not in rank.workarounds:
            rank.workarounds.append(note)
        return apply(*arguments, **options)

    return recorded


def replace_everywhere(original: object, replacement: object) -> None:
    """Paddle's modules import each other's names, so one assignment is not enough."""
    for name, module in list(sys.modules.items()):
        if name.split(".")[0] == "paddle" and module is not None:
            for key in [key for key, value in vars(module).items() if value is original]:
                setattr(module, key, replacement)


class _CoreWithCuda:
    """`core` as a GPU build's, for modules that only write programs."""

    def __getattr__(self, name: str) -> Any:
        return getattr(core, name)

    def is_compiled_with_cuda(self) -> bool:
        return True

    def CUDAPlace(self, index: int) -> Any:
        return core.CPUPlace()


@workaround
def skip_waiting_for_ranks() -> None:
    """Rank 0 waits for the others' NCCL ports while it builds, and without GPUs nothing listens on them."""
    helpers = importlib.import_module("paddle.distributed.fleet.base.private_helper_function")
    replace_everywhere(helpers.wait_server_ready, lambda endpoints: None)


@workaround
def build_pipeline_without_gpu() -> None:
    """The pipeline optimizer makes a CUDAPlace while it builds, which ends the process when there is no GPU."""
    vars(importlib.import_module("paddle.incubate.optimizer.pipeline"))["core"] = _CoreWithCuda()


@workaround
def write_nccl_setup_on_cpu_wheel() -> None:
    """CPU wheels refuse to create communicators and lack c_gen_nccl_id, so its description is written directly."""
    vars(importlib.import_module("paddle.distributed.fleet.meta_optimizers.common"))["core"] = _CoreWithCuda()
    get_flags = paddle.get_flags
    paddle.get_flags = lambda name: {name: False} if name == "FLAGS_dynamic_static_unified_comm" else get_flags(name)
    append_op = paddle.base.framework.Block.append_op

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

    paddle.base.framework.Block.append_op = append


@workaround
def run_ops_in_program_order() -> None:
    """Gloo collectives block, so ranks must reach them in one order. Profiles and peak memory need it too."""
    paddle.set_flags({"FLAGS_new_executor_sequential_run": True})


@workaround
def lower_to_gloo() -> None:
    """NCCL ops have no CPU kernels, so a copy of each program calls Gloo instead. The dumps are taken before that."""


@workaround
def time_ops_with_a_clock() -> None:
    """The GPU wheel's profiler cannot start without a CUDA driver, so a clock is read between ops."""


@workaround
def treat_cuda_places_as_cpu() -> None:
    """The script asks for a GPU that is not there."""

    class CUDAPlace(core.CPUPlace):  # type: ignore[misc]
        def __init__(self, index: int = 0) -> None:
            super().__init__()

    set_device = paddle.set_device
    replace_everywhere(core.CUDAPlace, CUDAPlace)
    replace_everywhere(set_device, lambda device: set_device("cpu"))
    replace_everywhere(paddle.static.cuda_places, lambda device_ids=None: [core.CPUPlace()])


@workaround
def give_cpu_ranks_a_device_id() -> None:
    """Fleet's eager and PIR code reads ParallelEnv's device id, which only accelerators set."""
    paddle.distributed.ParallelEnv._device_id = 0


def prepare_to_build_without_gpu(rank: Rank, pipeline: bool) -> None:
    skip_waiting_for_ranks(rank)
    if pipeline:
        build_pipeline_without_gpu(rank)
    if not core.is_compiled_with_cuda():
        write_nccl_setup_on_cpu_wheel(rank)
