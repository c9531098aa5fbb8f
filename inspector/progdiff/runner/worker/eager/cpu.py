"""The workarounds that let Fleet's eager code run on CPUs."""

import contextlib
import importlib
from functools import partialmethod
from typing import Any

import paddle

from progdiff.runner.worker import exchange, workarounds
from progdiff.runner.worker.rank import Rank
from progdiff.runner.worker.workarounds import workaround

_HALF = (paddle.float16, paddle.bfloat16)


def _module(name: str) -> dict[str, Any]:
    return vars(importlib.import_module(f"paddle.distributed.{name}"))


@workaround
def give_each_gloo_group_a_store(own: Rank) -> None:
    """Gloo groups that share Paddle's one store overwrite each other's addresses."""
    collective = _module("collective")
    make_group = collective["_new_process_group_impl"]

    def make(
        backend: str, store: Any, rank: int, world_size: int, group_name: str, *arguments: Any, **options: Any
    ) -> Any:
        return make_group(
            backend,
            exchange.store_for(own, f"eager/{group_name}", rank == 0),
            rank,
            world_size,
            group_name,
            *arguments,
            **options,
        )

    workarounds.replace_everywhere(make_group, make)


@workaround
def send_and_receive_in_turn() -> None:
    """Gloo cannot batch a pipeline's sends and receives, so they block, and the lower rank sends first."""
    p2p = _module("fleet.meta_parallel.pp_utils.p2p_communication")

    def exchange_in_turn(operations: list[Any]) -> None:
        def is_send(operation: Any) -> bool:
            return bool(operation.op is p2p["_send_on_calc_stream"])

        for operation in sorted(
            operations, key=lambda found: is_send(found) != (paddle.distributed.get_rank() < found.peer)
        ):
            group = operation.group.process_group
            (group.send if is_send(operation) else group.recv)(
                operation.tensor, operation.group.get_group_rank(operation.peer), True
            ).wait()

    p2p["batch_send_recv_on_calc_stream"] = exchange_in_turn
    _module("fleet.base.topology")["check_nccl_version_for_p2p"] = lambda: None


@workaround
def fuse_tensors_in_host_memory() -> None:
    """Paddle's fusion helper knows only accelerators, and would move its buffers to one."""
    helper, storage = (
        _module("fleet.utils.tensor_fusion_helper"),
        _module("fleet.meta_parallel.sharding.group_sharded_storage"),
    )
    helper["alignment"]["cpu"] = helper["alignment"]["gpu"]
    helper["get_current_device_type"] = lambda: "cpu"
    storage["device_guard"] = lambda *arguments: contextlib.nullcontext()
    storage["ParamStorage"].add_rank_params = partialmethod(storage["ParamStorage"].add_rank_params, convert_gpu=False)
    for name in ("ParamStorage", "GradStorage"):
        helper[name] = lambda *arguments, make=storage[name], **options: make(
            *arguments, **(options | {"device": "cpu"})
        )


@workaround
def compute_half_precision_in_float32() -> None:
    """CPUs lack half-precision kernels, so half-precision weights are widened for each product and each update."""

    def widened(value: Any) -> Any:
        return value.astype("float32") if isinstance(value, paddle.Tensor) and value.dtype in _HALF else value

    def widening(function: Any) -> Any:
        return lambda *arguments, **options: function(
            *map(widened, arguments), **{key: widened(value) for key, value in options.items()}
        )

    for name in ("linear", "embedding", "layer_norm"):
        workarounds.replace_everywhere(
            getattr(paddle.nn.functional, name), widening(getattr(paddle.nn.functional, name))
        )

    def writing_back(function: Any) -> Any:
        def in_place(target: Any, *arguments: Any) -> Any:
            wide = widened(target)
            result = function(wide, *map(widened, arguments))
            if wide is not target:
                paddle.assign(wide.astype(target.dtype), target)
            return result

        return in_place

    for name in ("adamw_", "adam_", "momentum_", "sgd_", "multiply_"):
        setattr(paddle._C_ops, name, writing_back(getattr(paddle._C_ops, name)))
    paddle.distributed.all_reduce = writing_back(paddle.distributed.all_reduce)  # Gloo's own half sums are wrong
    for name in ("squared_l2_norm", "multiply"):
        setattr(paddle._C_ops, name, widening(getattr(paddle._C_ops, name)))


def prepare_groups(rank: Rank) -> None:
    give_each_gloo_group_a_store(rank, rank)
    send_and_receive_in_turn(rank)
