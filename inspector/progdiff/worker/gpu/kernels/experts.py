"""The ops that take tokens to their experts and back, and that cap how many each expert takes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from progdiff.worker.gpu.kernels.parallel import Linear, ring_with_id
from progdiff.worker.ops.tensors import made_of, read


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
    return partial(_to_experts, ring_with_id(ring), sent), partial(_from_experts, ring_with_id(ring), taken)


def global_scatter(x: Any, local_count: Any, global_count: Any, ring_id: int = 0, **others: Any) -> Any:
    return Linear.apply(x, *_routes(local_count, global_count, ring_id))


def global_gather(x: Any, local_count: Any, global_count: Any, ring_id: int = 0, **others: Any) -> Any:
    return Linear.apply(x, *reversed(_routes(local_count, global_count, ring_id)))


def number_count(experts: Any, upper_range: int) -> Any:
    chosen = read(experts).ravel()
    return made_of(np.bincount(chosen[chosen >= 0], minlength=upper_range), experts.dtype)


def assign_pos(experts: Any, *counts: Any) -> Any:
    chosen = read(experts).ravel()
    order = np.argsort(chosen, kind="stable")
    return made_of(order[chosen[order] >= 0], experts.dtype)


def limit_by_capacity(expert_count: Any, capacity: Any, n_worker: int) -> Any:
    """A GPU serves the workers in no fixed order. Here the lower ones come first."""
    granted = np.minimum(np.cumsum(read(expert_count).reshape(n_worker, -1), 0), read(capacity))
    return made_of(np.diff(granted, axis=0, prepend=0).reshape(expert_count.shape), expert_count.dtype)


def prune_gate_by_capacity(gate_idx: Any, expert_count: Any, **others: Any) -> Any:
    """Tokens beyond an expert's count get the expert -1."""
    chosen, pruned = read(gate_idx).ravel(), read(gate_idx).ravel()
    for expert, count in enumerate(read(expert_count).ravel()):
        pruned[np.flatnonzero(chosen == expert)[count:]] = -1
    return made_of(pruned.reshape(gate_idx.shape), gate_idx.dtype)


def random_routing(prob: Any, topk_value: Any, topk_idx: Any) -> Any:
    """A token keeps its second expert with twice that one's weight for a probability."""
    chosen = read(topk_idx)
    chosen[2 * read(topk_value)[:, 1] < read(prob).ravel(), 1] = -1
    return made_of(chosen, topk_idx.dtype)
