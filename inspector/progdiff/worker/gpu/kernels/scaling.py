"""Undoing AMP's loss scale. The CPU kernel takes no half precision."""

from typing import Any

import numpy as np
import paddle

from progdiff.worker.ops import tensors
from progdiff.worker.ops.tensors import made_of, read, write


def check_finite_and_unscale(gradients: list[Any], scale: Any, results: list[Any], flag: Any) -> tuple[Any, Any]:
    if tensors.most_real_elements is not None:  # what values there are mean nothing, so no update is skipped
        write(flag, [False])
        return results, flag
    values = [read(gradient).astype("float32") for gradient in gradients]
    write(flag, [not all(np.isfinite(found).all() for found in values)])
    for result, found in zip(results, values):
        write(result, found / read(scale).item())
    return results, flag


def check_finite_and_unscale_(gradients: list[Any], scale: Any) -> tuple[Any, Any]:
    _, flag = check_finite_and_unscale(gradients, scale, gradients, made_of([False], paddle.bool))
    if not gradients[0].is_dist():
        return gradients, flag
    # Each rank has looked at its own parts, and all of the mesh must agree.
    mesh = gradients[0].process_mesh
    parts = [paddle.distributed.Partial()] * len(mesh.shape)
    count = paddle.distributed.auto_parallel.api.dtensor_from_local(flag.astype("float32"), mesh, parts)
    return gradients, paddle.distributed.reshard(count, mesh, [paddle.distributed.Replicate()] * len(parts)) > 0
