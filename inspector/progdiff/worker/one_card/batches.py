"""The data that each rank's steps take in, and the same data for one card.

Data is caught where it becomes a tensor (a source), so that all which the script derives from it follows. It is caught
again where it meets the model or its output (an entry), for a script that takes a rank's share out of a larger tensor.
Both are known by their line, and by how often that line was reached in the step.
"""

import zlib
from collections import Counter
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from progdiff.protocol.task import work_folder
from progdiff.worker.ops import tensors
from progdiff.worker.rank import Rank

LOADER, SOURCE, ENTRY = "loader", "source", "entry"
#: A larger tensor is a data set or a table. One card makes its own.
_MOST_BYTES = 2**27


def _path(folder: str, rank: int, step: int) -> Path:
    return work_folder(folder) / f"recording.{rank}.batches{step}.npz"


class Batches:
    """Each kind is given every tensor of data, and returns the one that the script is to go on with."""

    def __init__(self) -> None:
        self.step = 1
        self._reached: Counter[str] = Counter()

    def take(self, kind: str, place: str, tensor: Any) -> Any:
        key = f"{kind} {place}"
        self._reached[key] += 1
        if tensor.is_dist() or not tensors.has_values(tensor) or tensors.size_in_bytes(tensor) > _MOST_BYTES:
            return tensor
        return self._take(kind, f"{key} {self._reached[key]}", tensor)

    def _take(self, kind: str, key: str, tensor: Any) -> Any:
        raise NotImplementedError

    def end_step(self) -> None:
        self.step += 1
        self._reached.clear()


class Recorded(Batches):
    def __init__(self, rank: Rank) -> None:
        super().__init__()
        self._rank = rank
        self._arrays: dict[str, Any] = {}

    def _take(self, kind: str, key: str, tensor: Any) -> Any:
        self._arrays[key] = tensors.read(tensor)
        return tensor

    def checksum_of_sources(self) -> int:
        arrays = (values for key, values in self._arrays.items() if not key.startswith(ENTRY))
        return zlib.crc32(np.array([zlib.crc32(np.ascontiguousarray(values)) for values in arrays]))

    def end_step(self) -> None:
        np.savez(_path(self._rank.task.folder, self._rank.number, self.step), **self._arrays)
        self._arrays = {}
        super().end_step()


class Replayed(Batches):
    def __init__(self, folder: str, groups: list[list[int]]) -> None:
        """It joins the batches of these groups of ranks, each of which takes one."""
        super().__init__()
        self._folder, self._groups = folder, groups
        self._of_step = lru_cache(1)(self._load)

    def _load(self, step: int) -> dict[str, list[list[Any]]]:
        """By key, group and rank."""
        recorded: dict[str, list[list[Any]]] = {}
        for at, group in enumerate(self._groups):
            for path in filter(Path.exists, (_path(self._folder, rank, step) for rank in group)):
                with np.load(path) as arrays:
                    for key in arrays:
                        recorded.setdefault(key, [[] for _ in self._groups])[at].append(arrays[key])
        return recorded

    def _batch_sizes(self) -> set[int]:
        """The lengths of the tensors that differ between the groups."""
        firsts = ([held[0] for held in groups if held] for groups in self._of_step(self.step).values())
        return {len(arrays[0]) for arrays in firsts if arrays[0].ndim and not _are_equal(arrays)}

    def _take(self, kind: str, key: str, tensor: Any) -> Any:
        groups, shape = self._of_step(self.step).get(key), tuple(tensor.shape)
        if not groups or not all(groups):
            return tensor
        arrays = [held[0] for held in groups]
        is_split_among_peers = not all(map(_are_equal, groups)) and arrays[0].shape != shape
        if any(values.ndim != len(shape) for values in arrays) or (is_split_among_peers and kind != LOADER):
            return tensor
        if kind == ENTRY and (not shape or arrays[0].shape[1:] != shape[1:]):
            return tensor
        if _are_equal(arrays) and not (shape and len(arrays[0]) in self._batch_sizes()):
            is_own_larger = arrays[0].shape != shape and len(arrays) > 1 and kind != LOADER
            values = None if is_own_larger else arrays[0]
        else:
            can_be_joined = shape and all(other.shape[1:] == arrays[0].shape[1:] for other in arrays)
            values = np.concatenate(arrays) if can_be_joined else None
        if values is None or np.array_equal(values, tensors.read(tensor)):
            return tensor
        replayed = tensors.like(tensor, values)
        replayed.stop_gradient = tensor.stop_gradient
        return replayed


def _are_equal(arrays: list[Any]) -> bool:
    return all(np.array_equal(other, arrays[0]) for other in arrays[1:])
