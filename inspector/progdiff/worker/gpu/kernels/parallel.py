"""The ops of split layers and synchronised batch norm, which communicate."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle.autograd import PyLayer

from progdiff.worker.gpu.ring import REDUCTIONS
from progdiff.worker.ops.group_calls import group_with_id
from progdiff.worker.ops.tensors import made_of, read, write


def ring_with_id(ring: int) -> Any:
    return group_with_id(ring).process_group.ring


class Linear(PyLayer):  # type: ignore[misc]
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
    return Linear.apply(x, np.asarray, ring_with_id(ring_id).all_reduce)


def mp_allreduce_sum(x: Any, ring_id: int = 0, **others: Any) -> Any:
    return Linear.apply(x, ring_with_id(ring_id).all_reduce, np.asarray)


def c_split(x: Any, ring_id: int = 0, **others: Any) -> Any:
    return Linear.apply(x, partial(_own_columns, ring_with_id(ring_id)), partial(_all_columns, ring_with_id(ring_id)))


def c_concat(x: Any, ring_id: int = 0, **others: Any) -> Any:
    return Linear.apply(x, partial(_all_columns, ring_with_id(ring_id)), partial(_own_columns, ring_with_id(ring_id)))


def all_reduce_(x: Any, ring_id: int = 0, reduce_type: int = 0, **others: Any) -> Any:
    write(x, ring_with_id(ring_id).all_reduce(read(x), REDUCTIONS[int(reduce_type)]))
    return x


def all_gather(x: Any, ring_id: int = 0, **others: Any) -> Any:
    return made_of(np.concatenate(ring_with_id(ring_id).all_gather(read(x))), x.dtype)


def barrier(x: Any, *result: Any, ring_id: int = 0, **others: Any) -> Any:
    if paddle.distributed.is_initialized():  # semi-automatic parallelism calls it with no eager group
        ring_with_id(ring_id).barrier()
    return x


def reduce_scatter(x: Any, ring_id: int = 0, **others: Any) -> Any:
    ring = ring_with_id(ring_id)
    return Linear.apply(x, ring.reduce_scatter, lambda values: np.concatenate(ring.all_gather(values)))


def _cross_entropy(logits: Any, is_target: Any, ring_id: int | None, counts: Any) -> tuple[Any, Any]:
    """The softmax and the loss, where each rank has the logits of some of the classes."""

    def over_ranks(values: Any, reduction: str = "sum") -> Any:
        return values if ring_id is None else ring_with_id(ring_id).all_reduce(values, reduction, within="a split loss")

    shifted = logits - made_of(over_ranks(read(logits).max(-1, keepdims=True), "max"), logits.dtype)
    target = Linear.apply((shifted * is_target).sum(-1, keepdim=True), over_ranks, np.asarray)
    total = Linear.apply(shifted.exp().sum(-1, keepdim=True), over_ranks, np.asarray)
    return (shifted.exp() / total).detach(), total.log() * counts - target


def c_softmax_with_cross_entropy(
    logits: Any, label: Any, ring_id: int = 0, ignore_index: int = -100, **others: Any
) -> tuple[Any, Any]:
    labels, width = read(label), logits.shape[-1]
    counts = labels != ignore_index
    is_target = (labels - ring_with_id(ring_id).place * width == np.arange(width)) & counts
    return _cross_entropy(logits, made_of(is_target, logits.dtype), ring_id, made_of(counts, logits.dtype))


def margin_cross_entropy(
    logits: Any,
    label: Any,
    *,
    ring_id: int,
    nranks: int,
    margin1: float,
    margin2: float,
    margin3: float,
    scale: float,
    **others: Any,
) -> tuple[Any, Any]:
    """The logits are cosines, and ranks may have different numbers of classes."""
    first, width = 0, logits.shape[-1]
    if nranks > 1:
        ring = ring_with_id(ring_id)
        first = int(sum(ring.all_gather(np.array(width))[: ring.place]))
    is_target = made_of(read(label) - first == np.arange(width), logits.dtype)
    angle = (logits * is_target).acos()
    adjusted = logits * (1 - is_target) + ((margin1 * angle + margin2).cos() - margin3) * is_target
    return _cross_entropy(adjusted * scale, is_target, ring_id if nranks > 1 else None, 1.0)


def sync_batch_norm_(x: Any, mean: Any, variance: Any, *affine: Any, **attrs: Any) -> tuple[Any, ...]:
    layout = attrs.get("data_format") or attrs["data_layout"]
    channel = 1 if layout.startswith("NC") else x.ndim - 1
    others = [axis for axis in range(x.ndim) if axis != channel]
    shape = [-1 if axis == channel else 1 for axis in range(x.ndim)]
    centre, spread = mean, variance
    if not attrs["is_test"]:
        moments = paddle.stack([x.mean(others), x.square().mean(others)])
        if paddle.distributed.get_world_size() > 1 and paddle.distributed.is_initialized():
            summed = partial(ring_with_id(0).all_reduce, within="SyncBatchNorm")
            moments = Linear.apply(moments, summed, summed) / ring_with_id(0).size
        centre, spread = moments[0], moments[1] - moments[0].square()
        for running, own in ((mean, centre), (variance, spread)):
            write(running, attrs["momentum"] * read(running) + (1 - attrs["momentum"]) * read(own))
    result = (x - centre.reshape(shape)) * (spread + attrs["epsilon"]).rsqrt().reshape(shape)
    if affine and affine[0] is not None:
        result = result * affine[0].reshape(shape) + affine[1].reshape(shape)
    return result, mean, variance, None, None, None


def has_no_streams(x: Any, *result: Any, **others: Any) -> Any:
    return x
