"""Puts the pretend GPU in place, each part as a named workaround."""

import importlib
import os
from functools import partial
from types import SimpleNamespace
from typing import Any

import paddle
from paddle.distributed import collective

from progdiff.worker import patches
from progdiff.worker.compat import HAS_DUALPIPE, IS_PADDLE_3, core
from progdiff.worker.failures import CannotRun
from progdiff.worker.gpu import machine, softmax
from progdiff.worker.gpu.half import HalfPrecision
from progdiff.worker.gpu.kernels import KERNELS, WITHOUT_GRADIENT
from progdiff.worker.gpu.places import Places
from progdiff.worker.gpu.process_group import ProcessGroup
from progdiff.worker.gpu.reducer import Reducer
from progdiff.worker.gpu.resharding import Resharding
from progdiff.worker.ops.dispatch import Dispatch
from progdiff.worker.ops.tensors import mapped, tensors_in
from progdiff.worker.patches import replace_everywhere, wrap
from progdiff.worker.rank import Rank
from progdiff.worker.source_lines import current_line
from progdiff.worker.workarounds import workaround

_BACKEND = "PADDLE_DISTRI_BACKEND"


def _module(name: str) -> dict[str, Any]:
    return vars(importlib.import_module(f"paddle.distributed.{name}"))


def _refuse_dualpipe(*arguments: Any, **options: Any) -> None:
    raise CannotRun("the DualPipeV schedule needs DeepEP, which only Paddle's GPU builds have")


@workaround
def pretend_to_have_gpus(own: Rank) -> Places:
    """A script that asks for a GPU, its streams, its memory or its generator gets answers, and computes on the CPU."""
    places = Places(own.local_number, int(os.environ["PADDLE_LOCAL_SIZE"]))
    machine.install(own, places)
    return places


@workaround
def stand_in_for_nccl(own: Rank, places: Places, group_class: type[ProcessGroup]) -> None:
    """Every process group is one written in Python, which needs no store and opens no port."""
    # Paddle is told to use Gloo, so what the script itself asked for is noted here.
    asked = {"default": "nccl", "next": "nccl"}

    def make(
        backend: str, store: Any, place: int, size: int, name: str, pg_options: Any, group_id: int = 0, **others: Any
    ) -> ProcessGroup:
        return group_class(own, None if asked["next"] == "gloo" else places, place, size, group_id)

    def init_parallel_env(initialise: Any, *arguments: Any, **options: Any) -> Any:
        asked["default"] = asked["next"] = os.environ.get(_BACKEND, "nccl")
        open_store, core.create_or_get_global_tcp_store = core.create_or_get_global_tcp_store, lambda: None
        os.environ[_BACKEND] = "gloo"
        try:
            return initialise(*arguments, **options)
        finally:
            core.create_or_get_global_tcp_store, os.environ[_BACKEND] = open_store, asked["default"]
            places.current = places.own if own.has_peers and asked["default"] != "gloo" else places.current

    def new_group(create: Any, ranks: Any = None, backend: str | None = None, *arguments: Any, **options: Any) -> Any:
        asked["next"] = backend or asked["default"]
        return create(ranks, backend, *arguments, **options)

    wrap(paddle.distributed, "init_parallel_env", init_parallel_env)
    wrap(paddle.distributed, "new_group", new_group)
    replace_everywhere(collective._new_process_group_impl, make)
    if not IS_PADDLE_3:
        batches = {"group_start": ProcessGroup._start_coalescing, "group_end": ProcessGroup._end_coalescing}
        patches.assign(core, "ProcessGroupNCCL", SimpleNamespace(**batches))
    if HAS_DUALPIPE:
        wrap(_module("fleet.meta_parallel.dualpipev")["DualPipeVParallel"], "__init__", _refuse_dualpipe)
    patches.assign(_module("fleet.base.topology"), "check_nccl_version_for_p2p", lambda: None)
    patches.assign(_module("fleet.utils.tensor_fusion_helper"), "_share_tensor_ipc_meta", lambda tensor: None)


@workaround
def reduce_gradients_in_python(dispatch: Dispatch) -> None:
    """DataParallel's reducer takes only a C++ process group, so one that does the same in Python takes its place."""
    patches.assign(core, "EagerReducer", partial(Reducer, dispatch))


def _without_gradient(own: Rank, op: str, kernel: Any, *arguments: Any, **attrs: Any) -> Any:
    if paddle.is_grad_enabled() and not all(tensor.stop_gradient for tensor in tensors_in(arguments)):
        own.tell(without_gradient=[f"{op} at {current_line()}"])
    return mapped(lambda tensor: tensor.detach(), kernel(*arguments, **attrs))


@workaround
def compute_gpu_ops_in_python(own: Rank, dispatch: Dispatch) -> None:
    """Eager ops that have no CPU kernel are spelled out in plain ones, or are refused by name."""
    for op, kernel in KERNELS.items():
        dispatch.stand_in(op, partial(_without_gradient, own, op, kernel) if op in WITHOUT_GRADIENT else kernel)
    dispatch.adjust("softmax", softmax.as_on_a_gpu)


@workaround
def reshard_in_python(own: Rank, dispatch: Dispatch) -> None:
    """CPUs lack a reduce-scatter and a send between meshes, so semi-automatic tensors make those moves in steps."""
    Resharding(own, dispatch)


def put_stand_ins_in_place(rank: Rank, dispatch: Dispatch | None, group_class: type[ProcessGroup]) -> None:
    """With no `dispatch`, no eager op is watched or stood in for."""
    places = pretend_to_have_gpus(rank, rank)
    if dispatch is not None:
        stand_in_for_nccl(rank, rank, places, group_class)
        reduce_gradients_in_python(rank, dispatch)
        compute_gpu_ops_in_python(rank, rank, dispatch)
        HalfPrecision(rank, dispatch)
        if IS_PADDLE_3 and rank.has_peers:
            reshard_in_python(rank, rank, dispatch)
