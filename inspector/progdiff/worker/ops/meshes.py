"""Where a semi-automatic tensor's parts lie."""

from typing import Any

import numpy as np
import paddle

from progdiff.worker.ops import tensors
from progdiff.worker.ops.tensors import has_values


def part_on_mesh(tensor: Any, rank: int) -> str | None:
    """Which part of a semi-automatic tensor a rank holds, with the mesh's first rank. None if it holds none."""
    mesh = tensor.process_mesh
    if rank not in mesh.process_ids:
        return None
    place = np.unravel_index(mesh.process_ids.index(rank), mesh.shape)
    part = ",".join(str(at) for at, placement in zip(place, tensor.placements) if not placement.is_replicated())
    return f"{part} of mesh {mesh.process_ids[0]}"


def replicated_data(batch: Any, rank: int) -> list[tuple[int, str, int]]:
    """Each semi-automatic input's number, part and checksum. Ranks with the same part are declared to be equal."""
    declared = []
    for at, tensor in enumerate(tensors.tensors_in(batch)):
        if tensor.is_dist() and (part := part_on_mesh(tensor, rank)) is not None and has_values(tensor):
            with paddle.no_grad():
                declared.append((at, part, tensors.checksum(tensor)))
    return declared


def offsets_on_mesh(tensor: Any, rank: int) -> list[int]:
    """Where a rank's part of a semi-automatic tensor begins in the whole."""
    mesh, sizes = tensor.process_mesh, list(tensor.shape)
    offsets = [0] * len(sizes)
    place = np.unravel_index(mesh.process_ids.index(rank), mesh.shape)
    for at, members, placement in zip(place, mesh.shape, tensor.placements):
        if placement.is_shard():
            sizes[placement.get_dim()] = -(-sizes[placement.get_dim()] // members)
            offsets[placement.get_dim()] += int(at) * sizes[placement.get_dim()]
    return offsets


def is_on_several_ranks(tensor: Any) -> bool:
    """Whether an op on it may involve other ranks, out of sight. On a mesh of this rank alone it is a plain tensor."""
    return bool(tensor.is_dist() and tensor.process_mesh.process_ids != [paddle.distributed.get_rank()])
