"""Flash attention and its relatives, in plain ops. Tensors are laid out as batch, position, head and feature."""

from itertools import pairwise
from typing import Any

import numpy as np
import paddle

from progdiff.worker.compat import HAS_FLASH_ATTENTION_2
from progdiff.worker.failures import CannotRun
from progdiff.worker.ops.tensors import made_of, read

_VERY_LOW = -1e30


def _future(queries: int, keys: int) -> Any:
    """As in FlashAttention 2, the last query sees the last key."""
    return np.arange(keys) > np.arange(queries)[:, None] + keys - queries


def _softmax(scores: Any, hidden: Any) -> Any:
    """A query that sees no key gives zeros."""
    if hidden is None:
        return paddle.nn.functional.softmax(scores)
    seen = made_of(np.broadcast_to(~hidden, scores.shape), scores.dtype)
    return paddle.nn.functional.softmax(paddle.where(seen > 0, scores, paddle.full_like(scores, _VERY_LOW))) * seen


def attend(q: Any, k: Any, v: Any, hidden: Any, bias: Any, dropout: float, scale: float | None) -> tuple[Any, ...]:
    """The result, the weights, and the logarithm of their sums. Several query heads may share a key head."""
    shared = q.shape[2] // k.shape[2]
    q, k, v = (
        part.transpose([0, 2, 1, 3]) for part in (q, k.repeat_interleave(shared, 2), v.repeat_interleave(shared, 2))
    )
    scores = paddle.matmul(q, k, transpose_y=True) * (scale or q.shape[-1] ** -0.5)
    if bias is not None:
        scores, hidden = scores + bias, np.isneginf(read(bias)) | (False if hidden is None else hidden)
    weights = _softmax(scores, hidden)
    result = paddle.matmul(paddle.nn.functional.dropout(weights, dropout), v).transpose([0, 2, 1, 3])
    sums = np.logaddexp.reduce(read(scores) if hidden is None else np.where(hidden, -np.inf, read(scores)), -1)
    return result.contiguous(), weights.detach(), made_of(sums, paddle.float32)


def _flash_results(attended: tuple[Any, ...], attrs: dict[str, Any]) -> tuple[Any, ...]:
    """The kernel hands out its weights only when it is asked to. Last come its seed and offset."""
    result, weights, sums = attended
    weights = weights if attrs.get("return_softmax") else paddle.empty([0], weights.dtype)
    return result, weights, sums, made_of([0, 0], paddle.int64)


def flash_attn(
    q: Any, k: Any, v: Any, seed: Any, mask: Any, dropout: float, causal: bool, is_test: bool, **others: Any
) -> tuple[Any, ...]:
    if not HAS_FLASH_ATTENTION_2 and q.shape[2] != k.shape[2]:
        raise ValueError("the GPU kernel of flash_attn in this Paddle takes as many key heads as query heads")
    if not HAS_FLASH_ATTENTION_2 and causal and mask is not None:
        raise ValueError("the GPU kernel of flash_attn in this Paddle takes either a mask or causal=True")
    hidden = _future(q.shape[1], k.shape[1]) if causal else None
    return _flash_results(attend(q, k, v, hidden, mask, 0 if is_test else dropout, None), others)


def _unpacked(qkv: Any) -> tuple[Any, Any, Any]:
    """The third axis from the end holds the groups of queries, then the keys, then the values."""
    queries, key, value = qkv.split([qkv.shape[-3] - 2, 1, 1], -3)
    order = [*range(qkv.ndim - 3), qkv.ndim - 2, qkv.ndim - 3, qkv.ndim - 1]
    return queries.transpose(order).flatten(-3, -2), key.squeeze(-3), value.squeeze(-3)


def flash_attn_qkvpacked(qkv: Any, seed: Any, mask: Any, **attrs: Any) -> tuple[Any, ...]:
    return flash_attn(*_unpacked(qkv), seed, mask, **attrs)


def flash_attn_unpadded(
    q: Any,
    k: Any,
    v: Any,
    query_starts: Any,
    key_starts: Any,
    seed: Any,
    mask: Any,
    scale: float,
    dropout: float,
    causal: bool,
    is_test: bool,
    **others: Any,
) -> tuple[Any, None]:
    """The sequences lie end to end."""
    hidden = np.ones((q.shape[0], k.shape[0]), bool)
    for (top, bottom), (left, right) in zip(pairwise(read(query_starts)), pairwise(read(key_starts))):
        hidden[top:bottom, left:right] = _future(bottom - top, right - left) if causal else False
    if mask is not None:
        raise CannotRun("flash_attn_unpadded has no stand-in that takes a mask")
    return attend(q[None], k[None], v[None], hidden, None, 0 if is_test else dropout, scale)[0][0], None


def flashmask_attention(
    q: Any, k: Any, v: Any, bounds: Any, seed: Any, dropout: float, causal: bool, is_test: bool, **others: Any
) -> tuple[Any, ...]:
    """For each key, `bounds` gives the ranges of queries below and above the diagonal that do not see it."""
    rows, ends = np.arange(q.shape[1])[:, None], list(np.moveaxis(read(bounds), -1, 0)[..., None, :])
    has_ends = len(ends) == (2 if causal else 4)
    below = (rows >= ends[0]) & (rows < ends[1] if has_ends else True)
    above = _future(q.shape[1], k.shape[1]) if causal else (rows < ends[-1]) & (rows >= ends[2] if has_ends else True)
    hidden = np.repeat(below | above, q.shape[2] // bounds.shape[1], 1)
    return _flash_results(attend(q, k, v, hidden, None, 0 if is_test else dropout, None), others)


def memory_efficient_attention(
    q: Any,
    k: Any,
    v: Any,
    bias: Any,
    *lengths: Any,
    causal: bool,
    dropout_p: float,
    scale: float,
    is_test: bool,
    **others: Any,
) -> tuple[Any, ...]:
    if any(found is not None for found in lengths):
        raise CannotRun("memory_efficient_attention has no stand-in for sequences that lie end to end")
    hidden = np.arange(k.shape[1]) > np.arange(q.shape[1])[:, None] if causal else None
    result, _, sums = attend(q, k, v, hidden, bias, 0 if is_test else dropout_p, scale if scale > 0 else None)
    return result, sums, made_of([0, 0], paddle.int64)


def fused_softmax_mask(x: Any, mask: Any) -> Any:
    return paddle.nn.functional.softmax(x + mask)


def fused_softmax_mask_upper_triangle(x: Any) -> Any:
    return _softmax(x, _future(*x.shape[-2:]))


def _quarter_turn(x: Any, pairs_neighbours: bool) -> Any:
    if pairs_neighbours:
        first, second = x.reshape([*x.shape[:-1], -1, 2]).unbind(-1)
        return paddle.stack([-second, first], -1).reshape(x.shape)
    first, second = x.chunk(2, -1)
    return paddle.concat([-second, first], -1)


def fused_rotary_position_embedding(
    q: Any,
    k: Any,
    v: Any,
    sin: Any,
    cos: Any,
    positions: Any,
    use_neox_rotary_style: bool = True,
    time_major: bool = False,
    rotary_emb_base: float = 10000.0,
) -> tuple[Any, ...]:
    """Paddle's "neox" style pairs neighbouring features, and its other style pairs the two halves."""
    length, width = q.shape[0 if time_major else 1], q.shape[-1]
    if sin is None:
        angles = np.arange(length)[:, None] * rotary_emb_base ** -(np.arange(width) // 2 * 2 / width)
        sin, cos = made_of(np.sin(angles), q.dtype), made_of(np.cos(angles), q.dtype)

    def by_position(table: Any) -> Any:
        if positions is None:
            rows = table.reshape([table.shape[0] if table.ndim == 4 else 1, -1, 1, width])
            if rows.shape[1] != length:
                raise ValueError(
                    f"the rotary tables have {rows.shape[1]} rows for {length} positions. Without position_ids, the "
                    "GPU kernel takes only equal numbers"
                )
        else:
            rows = table.reshape([-1, width]).gather(positions.flatten()).reshape([-1, length, 1, width])
        return (rows.transpose([1, 0, 2, 3]) if time_major else rows).detach()

    sin, cos = by_position(sin), by_position(cos)
    return tuple(None if x is None else x * cos + _quarter_turn(x, use_neox_rotary_style) * sin for x in (q, k, v))
