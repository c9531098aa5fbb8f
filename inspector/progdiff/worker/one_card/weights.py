"""The weights that a job starts from: each rank saves its own, and one card puts them together again."""

import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from progdiff.protocol.events import EventReader
from progdiff.protocol.task import work_folder
from progdiff.worker.one_card.summaries import NotComparable
from progdiff.worker.rank import Rank


@dataclass
class Saved:
    file: str
    #: Of this rank's part, before sharding flattens it and takes a stretch.
    shape: list[int]
    part: str = ""
    shard: str = ""
    #: Where a semi-automatic tensor's part begins in the whole.
    offsets: list[int] | None = None


def save(rank: Rank, values: Any) -> str:
    """The ranks of one machine keep one file of equal values."""
    values, node = np.ascontiguousarray(values), rank.number - rank.local_number
    path = work_folder(rank.task.folder) / f"recording.{node}.w{zlib.crc32(values):08x}_{values.size}.npy"
    if not path.exists():
        unfinished = path.with_name(f"unfinished.{rank.number}.npy")
        np.save(unfinished, values.reshape(-1))
        unfinished.replace(path)
    return path.name


def report_saved(rank: Rank, saved: dict[str, Saved]) -> None:
    rank.report("weights", saved={name: asdict(entry) for name, entry in saved.items()})


def _interleaved(parts: list[Any], axis: int, fused: int) -> Any:
    """Each part of a fused weight holds a piece of each of the `fused` weights in it."""
    pieces = [np.array_split(part, fused, axis) for part in parts]
    return np.concatenate([own[at] for at in range(fused) for own in pieces], axis)


class SavedWeights:
    def __init__(self, folder: str, fused: dict[str, int]) -> None:
        """`fused` says how many weights to take each of some layers' for."""
        self._folder, self._fused = work_folder(folder), fused
        self._saved: dict[str, list[Saved]] = {}
        reader = EventReader(folder)
        reader.poll()
        for event in sorted(reader.of_kind("weights"), key=lambda event: event["rank"]):
            for name, entry in event["saved"].items():
                self._saved.setdefault(name, []).append(Saved(**entry))
        #: The split weights whose layout is a guess, each with the axis that it is split on and its whole shape.
        self.guessed: dict[str, tuple[int, list[int]]] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._saved

    def _load(self, saved: Saved) -> Any:
        return np.load(Path(self._folder, saved.file))

    def _parts(self, name: str, shape: tuple[int, ...]) -> list[Any]:
        shards: dict[str, dict[str, Saved]] = {}
        for at, saved in enumerate(self._saved[name]):
            is_unmarked_part = not saved.part and tuple(saved.shape) != shape
            shards.setdefault(str(at) if is_unmarked_part else saved.part, {}).setdefault(saved.shard, saved)
        parts = []
        for first, *others in (list(by_shard.values()) for by_shard in shards.values()):
            flat = np.concatenate([self._load(saved) for saved in (first, *others)])
            parts.append(flat[: int(np.prod(first.shape))].reshape(first.shape))
        return parts

    def _placed(self, name: str, own: Any) -> Any:
        whole = own.copy()
        for saved in self._saved[name]:
            place = tuple(slice(start, start + size) for start, size in zip(saved.offsets or (), saved.shape))
            whole[place] = self._load(saved).reshape(saved.shape)
        return whole

    def whole(self, name: str, own: Any) -> Any:
        """What one card is to start from, where the script has given it `own`."""
        if self._saved[name][0].offsets is not None:
            return self._placed(name, own)
        parts = self._parts(name, own.shape)
        if parts[0].shape == own.shape:
            if not all(np.array_equal(part, parts[0]) for part in parts):
                raise NotComparable(f"each rank has a {name} of its own, and one card builds only one of them")
            return parts[0]
        axes = [axis for axis, (size, whole) in enumerate(zip(parts[0].shape, own.shape)) if size != whole]
        sizes = np.cumsum([part.shape[axes[0]] for part in parts]) if len(axes) == 1 else np.zeros(0)
        if parts[0].ndim != own.ndim or not sizes.size or own.shape[axes[0]] not in sizes:
            raise NotComparable(f"{name} has the shape {list(own.shape)} there, which the ranks' parts do not make up")
        parts = parts[: list(sizes).index(own.shape[axes[0]]) + 1]  # the others are their replicas
        joined = _interleaved(parts, axes[0], self._fused.get(name.rpartition(".")[0], 1))
        if np.array_equal(np.sort(joined, axis=None), np.sort(own, axis=None)):
            return own  # the script cut this very weight, and whether it cut it well is to be seen
        self.guessed[name] = axes[0], list(own.shape)
        return joined
