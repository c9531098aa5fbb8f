"""Puts the stand-ins in place, each as a named workaround."""

import importlib
import sys
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import paddle
from paddle.distributed import collective

from progdiff.worker import workarounds
from progdiff.worker.compat import IS_PADDLE_3, core
from progdiff.worker.eager import tensors
from progdiff.worker.eager.cpu.half import HalfPrecision
from progdiff.worker.eager.cpu.kernels import KERNELS
from progdiff.worker.eager.cpu.process_group import ProcessGroup
from progdiff.worker.eager.cpu.reducer import Reducer
from progdiff.worker.eager.dispatch import Dispatch
from progdiff.worker.eager.tensors import Tensor
from progdiff.worker.gpu import transfers
from progdiff.worker.rank import Rank
from progdiff.worker.workarounds import replace_everywhere, workaround

_NCCL_VERSION = 21903
#: The parts of Paddle that refuse to work on anything but an accelerator. The rest must know that it is on a CPU.
_NEED_A_GPU = tuple(
    f"paddle.distributed.{name}"
    for name in (
        *("fleet.meta_parallel", "fleet.meta_optimizers.dygraph_optimizer", "fleet.recompute", "fleet.layers"),
        *("fleet.utils", "fleet.scaler", "sharding", "utils.nccl_utils"),
    )
)


def _module(name: str) -> dict[str, Any]:
    return vars(importlib.import_module(f"paddle.distributed.{name}"))


@workaround
def stand_in_for_nccl(own: Rank) -> None:
    """Every process group is one written in Python, which needs no store and opens no port."""

    def make(
        backend: str, store: Any, place: int, size: int, name: str, pg_options: Any, group_id: int = 0, **others: Any
    ) -> ProcessGroup:
        return ProcessGroup(own, place, size, group_id)

    def without_store(initialise: Any, *arguments: Any, **options: Any) -> Any:
        open_store, core.create_or_get_global_tcp_store = core.create_or_get_global_tcp_store, lambda: None
        try:
            return initialise(*arguments, **options)
        finally:
            core.create_or_get_global_tcp_store = open_store

    workarounds.wrap(paddle.distributed, "init_parallel_env", without_store)
    paddle.device.synchronize = paddle.device.cuda.synchronize = lambda device=None: transfers.synchronise(own)
    replace_everywhere(collective._new_process_group_impl, make)
    if not IS_PADDLE_3:
        batches = {"group_start": ProcessGroup._start_coalescing, "group_end": ProcessGroup._end_coalescing}
        core.ProcessGroupNCCL = SimpleNamespace(**batches)
    _module("fleet.base.topology")["check_nccl_version_for_p2p"] = lambda: None
    paddle.version.nccl, core.nccl_version = partial(str, _NCCL_VERSION), partial(int, _NCCL_VERSION)


@workaround
def reduce_gradients_in_python(dispatch: Dispatch) -> None:
    """DataParallel's reducer takes only a C++ process group, so one that does the same in Python takes its place."""
    core.EagerReducer = partial(Reducer, dispatch)


@workaround
def compute_gpu_ops_in_python(dispatch: Dispatch) -> None:
    """The ops of split layers, experts, SyncBatchNorm and loss scaling have no CPU kernels that work."""
    for op, kernel in KERNELS.items():
        dispatch.stand_in(op, kernel)


def _answering(question: Callable[..., Any], answer: Any) -> None:
    def ask(*arguments: Any) -> Any:
        asker = sys._getframe(1).f_globals.get("__name__", "")
        is_misled = asker.startswith(_NEED_A_GPU) or asker.partition(".")[0] not in ("paddle", "progdiff")
        return answer if is_misled and paddle.in_dynamic_mode() else question(*arguments)

    replace_everywhere(question, ask)


def _moved_to_host(tensor: Any, *arguments: Any, **options: Any) -> Any:
    """Offloading frees the original, so this must be a copy."""
    if not tensors.has_values(tensor):
        return tensor
    copy = tensor.detach().clone()
    copy.stop_gradient, copy.persistable = tensor.stop_gradient, tensor.persistable
    return copy


@workaround
def answer_as_a_gpu_would() -> None:
    """Eager sharding, fusion and recompute ask for the device, its generator and its memory, and get the CPU's."""
    _answering(paddle.get_device, "gpu:0")
    for question in {core.is_compiled_with_cuda, paddle.is_compiled_with_cuda}:
        _answering(question, True)
    generator = core.default_cpu_generator()
    for original in (paddle.get_rng_state, paddle.get_cuda_rng_state):
        replace_everywhere(original, lambda device=None: [generator.get_state()])
    for original in (paddle.set_rng_state, paddle.set_cuda_rng_state):
        replace_everywhere(original, lambda state, device=None: generator.set_state(state[0]))
    replace_everywhere(paddle.device._convert_to_place, lambda device: core.CPUPlace())
    replace_everywhere(paddle.device.get_cudnn_version, lambda: None)
    _module("fleet.utils.tensor_fusion_helper")["_share_tensor_ipc_meta"] = lambda tensor: None
    paddle.device.cuda.get_device_capability = lambda device=None: (8, 0)
    Tensor.cuda = lambda tensor, *arguments, **options: tensor
    Tensor.cpu = Tensor.pin_memory = _moved_to_host


@workaround
def convert_tensors_of_one_element() -> None:
    """Paddle turns them into numbers in a way that numpy 2.4 refuses, and GradScaler depends on it."""
    Tensor.__float__ = lambda tensor: float(tensor.item())
    Tensor.__int__ = Tensor.__index__ = lambda tensor: int(tensor.item())


def put_stand_ins_in_place(rank: Rank, dispatch: Dispatch) -> None:
    if not rank.task.directory:
        workarounds.pretend_to_have_gpus(rank, rank.task.ranks)
    stand_in_for_nccl(rank, rank)
    reduce_gradients_in_python(rank, dispatch)
    compute_gpu_ops_in_python(rank, dispatch)
    answer_as_a_gpu_would(rank)
    convert_tensors_of_one_element(rank)
    HalfPrecision(rank, dispatch)
