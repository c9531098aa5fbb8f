"""What `paddle.distributed.save_state_dict` writes: each rank's shards, and metadata that says where they belong."""

from collections.abc import Callable
from itertools import combinations
from math import prod
from typing import Any

from progdiff.artifacts import pickles
from progdiff.artifacts.saved import Saved
from progdiff.artifacts.tensors import Shape, Shard, Tensor
from progdiff.errors import ProgdiffError
from progdiff.readers.limits import shape_of


def _shard(index: dict[str, Any], file: Saved) -> Shard:
    stored = file.arrays[index["tensor_key"]]
    box = shape_of(index["local_shape"]) if index.get("is_flattened") else stored.shape
    first = int(index["flattened_range"][0]) if index.get("is_flattened") else 0
    return Shard(stored, shape_of(index["global_offset"]) or (0,) * len(box), box, first)


def _overlap(one: Shard, other: Shard) -> bool:
    if (one.offset, one.shape) == (other.offset, other.shape):
        return one.first < other.first + prod(other.stored.shape) and other.first < one.first + prod(one.stored.shape)
    sides = zip(one.offset, one.shape, other.offset, other.shape)
    return all(start < later + length and later < start + size for start, size, later, length in sides)


def _tensor(key: str, shards: list[Shard], listed: Shape | None) -> Tensor:
    """Paddle 2 does not list the whole shape."""
    ends = ([at + size for at, size in zip(shard.offset, shard.shape, strict=True)] for shard in shards)
    shape = tuple(map(max, zip(*ends, strict=True)))
    places: dict[object, Shard] = {}
    tensor = Tensor(shape, [])
    for shard in shards:
        if (first := places.setdefault(shard[1:], shard)) is not shard:
            tensor.copies.append((first.stored, shard.stored))
    tensor.shards = list(places.values())
    is_inside = all(
        min((own.first, *own.offset)) >= 0 and own.first + prod(own.stored.shape) <= prod(own.shape) for own in shards
    )
    is_whole = sum(prod(shard.stored.shape) for shard in tensor.shards) == prod(listed or shape) == prod(shape)
    is_mixed = len({shard.stored.dtype for shard in shards}) > 1
    if is_mixed or not (is_inside and is_whole) or any(_overlap(*pair) for pair in combinations(tensor.shards, 2)):
        raise ValueError(f"the shards of {key} do not cover it once")
    return tensor


def read(path: str, file_beside: Callable[[str], Saved]) -> dict[str, Tensor]:
    try:
        metadata = pickles.load(path).fields
        shards: dict[str, list[Shard]] = {}
        for index, name in sorted(
            metadata["storage_metadata"].items(), key=lambda item: item[0].fields.get("replica_id") or 0
        ):
            shards.setdefault(index.fields["tensor_key"], []).append(_shard(index.fields, file_beside(name)))
        listed = {key: own[0].fields.get("global_shape") for key, own in metadata["state_dict_metadata"].items()}
        if lacking := listed.keys() - shards.keys():
            raise ValueError(f"no file holds {min(lacking)}")
        return {str(key): _tensor(key, shards[key], shape and shape_of(shape)) for key, shape in listed.items()}
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise ProgdiffError(f"{path}: not the metadata of a whole checkpoint: {cause[:160]}") from None
