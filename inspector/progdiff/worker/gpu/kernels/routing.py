"""ERNIE's ops for a mixture of experts: they lay each token's row out for its experts, and combine what comes back.

A token has k choices. Tables of choices have a row for each token, but `scatter_index` comes transposed.
"""

from typing import Any

import numpy as np
import paddle

from progdiff.worker.failures import CannotRun
from progdiff.worker.ops.tensors import made_of, read

_DROPPED = -1


def _wide(tensor: Any) -> Any:
    """CPUs lack these ops in half precision."""
    return tensor if tensor.dtype == paddle.float64 else tensor.astype("float32")


def _require_bfloat16(op: str, rows: Any) -> None:
    if rows.dtype != paddle.bfloat16:
        raise ValueError(f"the GPU kernel of {op} takes rows in bfloat16")


def _turns(experts: Any, first_choices_first: bool = True) -> Any:
    """For each choice, how many others reach its expert before it."""
    queue = (experts.T if first_choices_first else experts).ravel()
    order = np.argsort(queue, kind="stable")
    turns = np.empty_like(order)
    turns[order] = np.arange(len(order)) - np.searchsorted(queue[order], queue[order])
    return turns.reshape(experts.T.shape).T if first_choices_first else turns.reshape(experts.shape)


def _laid_out(x: Any, rows: Any, count: int) -> tuple[Any, Any]:
    """`count` rows, with each token in the `rows` of its choices; and each row's token, or the number of tokens."""
    tokens = np.full(count, x.shape[0])
    tokens[rows[rows != _DROPPED]] = np.nonzero(rows != _DROPPED)[0]
    with_zeros = paddle.concat([_wide(x), paddle.zeros([1, x.shape[1]], _wide(x).dtype)])
    return with_zeros.gather(made_of(tokens, paddle.int64)).astype(x.dtype), tokens


def _kept(weights: Any, rows: Any) -> tuple[Any, Any]:
    """The weights and the scatter index, which are 0 for a choice that is dropped."""
    return weights * made_of(rows != _DROPPED, weights.dtype), made_of(rows.clip(0).T, paddle.int32)


def _with_gradient_where(mask: Any, tensor: Any) -> Any:
    wide = _wide(tensor)
    return paddle.where(made_of(np.broadcast_to(mask, tensor.shape), paddle.bool), wide, wide.detach()).astype(
        tensor.dtype
    )


def _dispatch(x: Any, scores: Any, bias: Any, k: int, capacity: int, use_pad: bool, ranks: int = 1) -> tuple[Any, ...]:
    if scores.dtype != paddle.float32:
        raise ValueError("the GPU kernel of moe_gate_dispatch takes gate_logits in float32 only")
    # The bias only chooses, and is no part of the weights.
    experts = np.argsort(-(read(scores) + (0 if bias is None else read(bias))), 1, kind="stable")[:, :k]
    count, turns = scores.shape[1], _turns(experts, use_pad)
    ends = np.bincount(experts.ravel(), minlength=count).cumsum()
    starts = np.arange(count) * capacity if use_pad else np.concatenate([[0], ends[:-1]])
    rows = np.where(turns < capacity, starts[experts] + turns, _DROPPED)
    y, _ = _laid_out(x, rows, count * capacity if use_pad else experts.size)
    weights = scores.take_along_axis(made_of(experts, paddle.int64), 1)
    # The gradient kernel takes any choice whose weight is not above 0 for a dropped one.
    is_positive = read(weights) > 0
    if not is_positive.all():
        has_gradient = np.isin(np.arange(y.shape[0]), rows[is_positive])[:, None]
        y, weights = _with_gradient_where(has_gradient, y), _with_gradient_where(is_positive, weights)
    if ranks > 1:
        y = _wide(y).reshape([ranks, -1, capacity, x.shape[1]]).transpose([1, 0, 2, 3]).contiguous().astype(x.dtype)
    return y, *_kept(weights, rows), made_of(ends, paddle.int64), made_of(experts, paddle.int32)


def moe_gate_dispatch(x: Any, gate_logits: Any, corr_bias: Any, k: int, capacity: int, use_pad: bool) -> Any:
    return _dispatch(x, gate_logits, corr_bias, k, capacity, use_pad)


def moe_gate_dispatch_permute(x: Any, gate_logits: Any, corr_bias: Any, k: int, capacity: int, world_size: int) -> Any:
    """Its rows are ordered by local expert and then by rank. Its index is that of the plain order."""
    y, *others = _dispatch(x, gate_logits, corr_bias, k, capacity, True, world_size)
    return y.reshape([-1, world_size, capacity, x.shape[1]]), *others


def moe_gate_dispatch_partial_nosoftmaxtopk(
    x: Any,
    combine_weights: Any,
    expert_id: Any,
    capacity: int,
    num_experts: int,
    use_pad: bool,
    expert_start_index: int,
    expert_end_index: int,
    reverse_token_drop: bool,
    **others: Any,
) -> tuple[Any, ...]:
    """The experts are chosen already, and only those of a range get rows: each its tokens in their order."""
    experts = read(expert_id).astype("int64")
    counts, turns = np.bincount(experts.ravel(), minlength=num_experts), _turns(experts)
    turns = counts[experts] - 1 - turns if reverse_token_drop and not use_pad else turns
    is_own = (expert_start_index <= experts) & (experts < expert_end_index)
    is_kept = is_own & (turns < capacity)
    taken = np.bincount(experts[is_own if use_pad else is_kept], minlength=num_experts)
    starts = (np.arange(num_experts) - expert_start_index) * capacity if use_pad else taken.cumsum() - taken
    rows = np.where(is_kept, starts[experts] + _turns(np.where(is_kept, experts, _DROPPED), False), _DROPPED)
    count = (expert_end_index - expert_start_index) * capacity if use_pad else int(is_kept.sum())
    y, tokens = _laid_out(x, rows, max(count, 1))
    counted = (made_of(own, paddle.int64) for own in (counts, taken))
    return y, *_kept(combine_weights, rows), made_of(tokens if count else 0, paddle.int32), *counted


def _chosen_rows(x: Any, scatter_index: Any) -> Any:
    return _wide(x).gather(scatter_index.flatten()).reshape([*scatter_index.shape, x.shape[1]])


def moe_combine(x: Any, combine_weights: Any, scatter_index: Any) -> Any:
    if combine_weights.dtype != x.dtype:
        raise ValueError("the GPU kernel of moe_combine takes rows and weights of one dtype")
    return (_chosen_rows(x, scatter_index) * _wide(combine_weights).unsqueeze(-1)).sum(1).astype(x.dtype)


def moe_combine_no_weight(x: Any, combine_weight: Any, scatter_index: Any, epsilon: float = 1e-15) -> Any:
    """The weights only tell which choices were dropped."""
    is_kept = made_of(np.abs(read(combine_weight)) > epsilon, combine_weight.dtype)
    return moe_combine(x, is_kept, scatter_index)


def moe_gate_dispatch_grad(*given: Any, **attrs: Any) -> tuple[Any, Any]:
    """Models call it by hand. No header declares it, so its attributes come by position."""
    weights, scatter_index, expert_id, y_grad, weights_grad = given
    _, capacity, _ = attrs.values()
    is_kept = made_of(read(weights) > 0, weights.dtype)
    of_scores = paddle.zeros([weights.shape[0], y_grad.shape[0] // capacity])
    of_scores = of_scores.put_along_axis(expert_id.astype("int64"), weights_grad * is_kept, 1)
    return moe_combine(y_grad, is_kept.astype(y_grad.dtype), scatter_index.t()), of_scores


def moe_combine_grad(x: Any, combine_weights: Any, scatter_index: Any, y_grad: Any) -> tuple[Any, Any]:
    """Models call it by hand. The weights' gradient is left for them to sum over the features."""
    given = _wide(y_grad).unsqueeze(1)
    weighted = (given * _wide(combine_weights).unsqueeze(-1)).flatten(0, 1)
    of_rows = paddle.scatter_nd(scatter_index.reshape([-1, 1]), weighted, x.shape)
    return of_rows.astype(x.dtype), (given * _chosen_rows(x, scatter_index)).astype(x.dtype)


def moe_permute(
    x: Any,
    scale: Any,
    chosen: Any,
    weights: Any,
    num_experts: int,
    tokens_per_expert: list[int],
    padding_alignment: int,
    **others: Any,
) -> tuple[Any, ...]:
    """Each expert gets its tokens in their order, in rows that are padded with zeros. A choice of -1 is none."""
    if scale is not None or not others.get("do_gather", True) or others.get("override_buffer_size", -1) >= 0:
        raise CannotRun("moe_permute has no stand-in for scales, do_gather=False or override_buffer_size")
    _require_bfloat16("moe_permute", x)
    experts, sizes = read(chosen), -(-np.array(tokens_per_expert) // padding_alignment) * padding_alignment
    is_kept, turns = experts != _DROPPED, _turns(experts, False)
    if (turns >= sizes[experts])[is_kept].any():
        raise ValueError(
            "the GPU kernel of moe_permute would write past the rows that tokens_per_expert gives an expert"
        )
    rows = np.where(is_kept, (sizes.cumsum() - sizes)[experts] + turns, _DROPPED)
    y, _ = _laid_out(x, rows, sizes.sum())
    row_map = np.full((x.shape[0], num_experts), _DROPPED)
    row_map[np.nonzero(is_kept)[0], experts[is_kept]] = rows[is_kept]
    row_weights, row_experts = np.zeros(sizes.sum()), np.full(sizes.sum(), _DROPPED)
    row_weights[rows[is_kept]], row_experts[rows[is_kept]] = read(weights)[is_kept], experts[is_kept]
    results = y, made_of(row_map, paddle.int32), made_of(row_weights, paddle.float32), paddle.empty([0])
    return (*results, made_of(row_experts, paddle.int32)) if "return_expert_indices" in others else results


def moe_unpermute(
    x: Any, row_map: Any, chosen: Any, row_weights: Any, using_weighted_combine: bool = False, **others: Any
) -> tuple[Any, Any]:
    """The sum of each token's rows, and the weights of its choices."""
    _require_bfloat16("moe_unpermute", x)
    experts, rows, weights = read(chosen), read(row_map), read(row_weights).ravel()
    shares = (rows != _DROPPED) * (weights[rows] if using_weighted_combine else 1)
    summed = (_chosen_rows(x, made_of(rows.clip(0), paddle.int64)) * made_of(shares[..., None], paddle.float32)).sum(1)
    of_choices = weights[np.take_along_axis(rows, experts.clip(0), 1)] * (experts != _DROPPED)
    return summed.astype(x.dtype), made_of(of_choices, paddle.float32)


def int_bincount(x: Any, low: int, high: int, dtype: Any) -> Any:
    values = read(x).ravel()
    counts = np.bincount(values[(low <= values) & (values < high)] - low, minlength=high - low)
    return made_of(counts, x.dtype).astype(dtype)


def expand_modality_expert_id(
    expert_id: Any, num_expert_per_modality: int, group_size: int, modality_offset: int, is_group_expert: bool
) -> Any:
    """Each rank has its experts for text, and then as many for images."""
    experts = read(expert_id) + np.arange(expert_id.shape[1]) * group_size * is_group_expert
    if num_expert_per_modality > 0:
        rank, own = np.divmod(experts, num_expert_per_modality)
        experts = (2 * rank + modality_offset) * num_expert_per_modality + own
    return made_of(experts, expert_id.dtype)


def build_src_rank_and_local_expert_id(counts: Any, expert_num_global: list[int], num_local_experts: int) -> Any:
    experts = np.repeat(np.arange(len(expert_num_global)), expert_num_global)
    return tuple(made_of(part, paddle.int32) for part in np.divmod(experts, num_local_experts))


def cal_aux_loss(*given: Any, **attrs: Any) -> tuple[Any, ...]:
    """Paddle has its definition in plain ops, for other devices."""
    from paddle.incubate.nn.functional.cal_aux_loss import math_cal_aux_loss

    loss, tokens, shares = math_cal_aux_loss(*given, **attrs)
    return loss, tokens.detach(), shares
