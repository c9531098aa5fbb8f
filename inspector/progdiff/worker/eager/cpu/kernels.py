"""The ops of split layers, experts, synchronised batch norm and loss scaling, whose kernels need a GPU."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle.autograd import PyLayer

from progdiff.worker.eager.group_calls import group_with_id
from progdiff.worker.eager.tensors import made_of, read, write
from progdiff.worker.gpu.ring import REDUCTIONS


def _group(ring: int) -> Any:
    return group_with_id(ring).process_group.ring


class _Linear(PyLayer):  # type: ignore[misc]
    """Applies a linear function to the values, and its transpose to their gradient."""

    @staticmethod
    def forward(ctx: Any, x: Any, function: Callable[[Any], Any], transpose: Callable[[Any], Any]) -> Any:
        ctx.transpose = transpose
        return made_of(function(read(x)), x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return made_of(ctx.transpose(read(gradient)), gradient.dtype)


def _own_columns(group: Any, values: Any) -> Any:
    return np.split(values, group.size, -1)[group.place]


def _all_columns(group: Any, values: Any) -> Any:
    return np.concatenate(group.all_gather(values), -1)


def c_identity(x: Any, ring_id: int = 0, **others: Any) -> Any:
    return _Linear.apply(x, np.copy, _group(ring_id).all_reduce)


def mp_allreduce_sum(x: Any, ring_id: int = 0, **others: Any) -> Any:
    return _Linear.apply(x, _group(ring_id).all_reduce, np.copy)


def c_split(x: Any, ring_id: int = 0, **others: Any) -> Any:
    return _Linear.apply(x, partial(_own_columns, _group(ring_id)), partial(_all_columns, _group(ring_id)))


def c_concat(x: Any, ring_id: int = 0, **others: Any) -> Any:
    return _Linear.apply(x, partial(_all_columns, _group(ring_id)), partial(_own_columns, _group(ring_id)))


def all_reduce_(x: Any, ring_id: int = 0, reduce_type: int = 0, **others: Any) -> Any:
    write(x, _group(ring_id).all_reduce(read(x), REDUCTIONS[int(reduce_type)]))
    return x


def all_gather(x: Any, ring_id: int = 0, **others: Any) -> Any:
    return made_of(np.concatenate(_group(ring_id).all_gather(read(x))), x.dtype)


def barrier(x: Any, *result: Any, ring_id: int = 0, **others: Any) -> Any:
    if paddle.distributed.is_initialized():  # semi-automatic parallelism calls it with no eager group
        _group(ring_id).barrier()
    return x


def c_softmax_with_cross_entropy(
    logits: Any, label: Any, ring_id: int = 0, ignore_index: int = -100, **others: Any
) -> tuple[Any, Any]:
    """Each rank has the logits of some of the classes."""
    group, labels, width = _group(ring_id), read(label), logits.shape[-1]
    reduced = partial(group.all_reduce, within="ParallelCrossEntropy")
    shifted = logits - made_of(reduced(read(logits).max(-1, keepdims=True), "max"), logits.dtype)
    is_target = made_of(labels - group.place * width == np.arange(width), logits.dtype)
    target = _Linear.apply((shifted * is_target).sum(-1, keepdim=True), reduced, np.copy)
    total = _Linear.apply(shifted.exp().sum(-1, keepdim=True), reduced, np.copy)
    loss = (total.log() - target) * made_of(labels != ignore_index, logits.dtype)
    return (shifted.exp() / total).detach(), loss


def sync_batch_norm_(x: Any, mean: Any, variance: Any, *affine: Any, **attrs: Any) -> tuple[Any, ...]:
    layout = attrs.get("data_format") or attrs["data_layout"]
    channel = 1 if layout.startswith("NC") else x.ndim - 1
    others = [axis for axis in range(x.ndim) if axis != channel]
    shape = [-1 if axis == channel else 1 for axis in range(x.ndim)]
    centre, spread = mean, variance
    if not attrs["is_test"]:
        moments = paddle.stack([x.mean(others), x.square().mean(others)])
        if paddle.distributed.is_initialized():
            summed = partial(_group(0).all_reduce, within="SyncBatchNorm")
            moments = _Linear.apply(moments, summed, summed) / _group(0).size
        centre, spread = moments[0], moments[1] - moments[0].square()
        for running, own in ((mean, centre), (variance, spread)):
            write(running, attrs["momentum"] * read(running) + (1 - attrs["momentum"]) * read(own))
    result = (x - centre.reshape(shape)) * (spread + attrs["epsilon"]).rsqrt().reshape(shape)
    if affine:
        result = result * affine[0].reshape(shape) + affine[1].reshape(shape)
    return result, mean, variance, None, None, None


def _to_experts(group: Any, sent: Any, rows: Any) -> Any:
    """Rows leave ordered by rank and then expert, and arrive ordered by expert and then rank."""
    taken = group.all_to_all(np.split(rows, np.cumsum(sent)[:-1]))
    return np.concatenate([piece for of_expert in zip(*taken) for piece in of_expert])


def _from_experts(group: Any, taken: Any, rows: Any) -> Any:
    size = group.size
    pieces = np.split(rows, np.cumsum(taken.reshape(size, -1).T.ravel())[:-1])
    returned = group.all_to_all([piece for place in range(size) for piece in pieces[place::size]])
    return np.concatenate([piece for of_rank in returned for piece in of_rank])


def _routes(local_count: Any, global_count: Any, ring: int) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
    sent, taken = read(local_count).ravel(), read(global_count).ravel()
    return partial(_to_experts, _group(ring), sent), partial(_from_experts, _group(ring), taken)


def global_scatter(x: Any, local_count: Any, global_count: Any, ring_id: int = 0, **others: Any) -> Any:
    return _Linear.apply(x, *_routes(local_count, global_count, ring_id))


def global_gather(x: Any, local_count: Any, global_count: Any, ring_id: int = 0, **others: Any) -> Any:
    return _Linear.apply(x, *reversed(_routes(local_count, global_count, ring_id)))


def number_count(experts: Any, upper_range: int) -> Any:
    chosen = read(experts).ravel()
    return made_of(np.bincount(chosen[chosen >= 0], minlength=upper_range), experts.dtype)


def assign_pos(experts: Any, *counts: Any) -> Any:
    chosen = read(experts).ravel()
    order = np.argsort(chosen, kind="stable")
    return made_of(order[chosen[order] >= 0], experts.dtype)


def check_finite_and_unscale(gradients: list[Any], scale: Any, results: list[Any], flag: Any) -> tuple[Any, Any]:
    values = [read(gradient).astype("float32") for gradient in gradients]
    write(flag, [not all(np.isfinite(found).all() for found in values)])
    for result, found in zip(results, values):
        write(result, found / read(scale).item())
    return results, flag


def check_finite_and_unscale_(gradients: list[Any], scale: Any) -> tuple[Any, Any]:
    return check_finite_and_unscale(gradients, scale, gradients, made_of([False], paddle.bool))


def _has_no_streams(x: Any, *result: Any, **others: Any) -> Any:
    return x


KERNELS: dict[str, Callable[..., Any]] = {
    **{
        kernel.__name__: kernel
        for kernel in (
            *(c_identity, mp_allreduce_sum, c_split, c_concat, c_softmax_with_cross_entropy, sync_batch_norm_),
            *(all_reduce_, all_gather, barrier, global_scatter, global_gather, number_count, assign_pos),
            *(check_finite_and_unscale, check_finite_and_unscale_),
        )
    },
    "c_allreduce_sum_": all_reduce_,
    "c_allgather": all_gather,
    **dict.fromkeys(
        ("c_sync_calc_stream", "c_sync_comm_stream", "sync_calc_stream", "sync_comm_stream"), _has_no_streams
    ),
}
