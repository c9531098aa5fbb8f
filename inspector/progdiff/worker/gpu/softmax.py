"""The CPU's softmax clips its scores, and so turns NaN and infinities into weights. A GPU's gives a row of NaN."""

from typing import Any

import numpy as np

from progdiff.worker.ops.tensors import has_values, is_hollow, made_of, read


def as_on_a_gpu(softmax: Any, x: Any, axis: int = -1, *others: Any, **options: Any) -> Any:
    weights = softmax(x, axis, *others, **options)
    if not hasattr(x, "is_dist") or x.is_dist() or not has_values(x) or is_hollow(x) or not (x.ndim and x.size):
        return weights
    is_spoilt = ~np.isfinite(read(x).max(axis, keepdims=True))
    return weights * made_of(np.where(is_spoilt, np.nan, 1), weights.dtype) if is_spoilt.any() else weights
