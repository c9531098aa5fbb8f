"""Gathers a checkpoint from a file or a folder, in whichever formats and however its ranks have shared it out."""

import re
from functools import cache
from pathlib import Path

from progdiff.artifacts import distributed, safetensors_file, saved
from progdiff.artifacts.kinds import RANK, checkpoint_files, is_safetensors
from progdiff.artifacts.saved import Flattener, Saved
from progdiff.artifacts.tensors import Checkpoint, Parts, Stored
from progdiff.errors import ProgdiffError
from progdiff.readers.records import read_json

_SPLIT = re.compile(r"(?:tp|mp|rank)_?(\d+)")
_PIECE = re.compile(r"-\d+-of-\d+|\.index\.json$")
_SETTINGS = ("config.json", "generation_config.json", "training_args.bin")
#: In a folder, these files' keys go under their names.
_APART = ("rng_state", "scheduler", "scaler", "trainer_state", "master_weights")
_THE_MODEL = ("model", "model_state")
_NO_STATE = ("best_model_checkpoint", "is_local_process_zero", "is_world_process_zero")
_NO_LOSSES = "trainer_state.json holds no losses. Compare the logs, or metrics_rank0.json, for those"


def _read_file(path: Path) -> Saved:
    if path.suffix != ".json":
        return safetensors_file.read(str(path)) if is_safetensors(path) else saved.read(str(path))
    flattener = Flattener(str(path))
    try:
        flattener.add("", read_json(path))
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise ProgdiffError(f"{path}: {error}") from None
    return flattener.saved


def _beside(listing: Path, name: object) -> Path:
    """Only a plain name is taken from a file."""
    if not isinstance(name, str) or re.search(r"[/\\\0]", name) or len(name) > 255 or name in ("", ".", ".."):
        raise ProgdiffError(f"{listing}: names the file {str(name)[:80]!r}, which is not in its folder")
    if not listing.with_name(name).is_file():
        raise ProgdiffError(f"{listing}: names the file {name}, which is missing")
    return listing.with_name(name)


def _indexed(index: Path) -> list[Path]:
    listed = document.get("weight_map") if isinstance(document := read_json(index), dict) else None
    if not isinstance(listed, dict):
        raise ProgdiffError(f"{index}: has no weight_map")
    return [_beside(index, name) for name in dict.fromkeys(map(str, listed.values()))]


def _aliases(keys: list[str], table: dict[str, str]) -> dict[str, str]:
    aliases = {}
    for key in keys:
        folder, slash, name = key.rpartition("/")
        starts = [name[: found.start()] for found in re.finditer("_|$", name[:200])]
        if made := next((start for start in reversed(starts) if start in table), None):
            aliases[key] = f"{folder}{slash}{table[made]}/{name[len(made) + 1 :]}".rstrip("/")
    return aliases


class _Gatherer:
    def __init__(self, root: Path) -> None:
        self.checkpoint, self._root, self.read = Checkpoint(), root, cache(_read_file)
        #: For each key: the files that it belongs to, and its arrays by tensor-parallel rank.
        self._arrays: dict[str, tuple[str, dict[int, list[Stored]]]] = {}
        self._of_several: set[str] = set()

    def _place(self, path: Path) -> str:
        return str(path.relative_to(self._root)) if self._root.is_dir() else path.name

    def add_distributed(self, metadata: Path) -> None:
        self.checkpoint.tensors |= distributed.read(str(metadata), lambda name: self.read(_beside(metadata, name)))

    def _prefix(self, path: Path, group: str, file: Saved) -> str:
        if not self._root.is_dir():
            return ""
        if path.name.startswith(_APART):
            return f"{self._place(path) if path.name.startswith('rng_state') else group.partition('.')[0]}/"
        is_taken = any(self._arrays.get(key, (group,))[0] != group for key in file.arrays)
        return f"{group}/" if is_taken or group in self._of_several else ""

    def _group(self, path: Path) -> str:
        """The same for the files that ranks or pieces make of one."""
        return _PIECE.sub("", RANK.sub("", self._place(path))).lstrip("/")

    def find_several(self, paths: list[Path]) -> None:
        """A vision suite saves every epoch into one folder. None of those stands for the folder."""
        holders: dict[tuple[str, str], set[str]] = {}
        for path in paths:
            if path.name.startswith((*_APART, *_SETTINGS)):
                continue
            file, group = self.read(path), self._group(path)
            for key in (*file.arrays, *file.values):
                holders.setdefault((path.suffix, key), set()).add(group)
        several = (group for groups in holders.values() if len(groups) > 1 for group in groups)
        self._of_several = {group for group in several if group.partition(".")[0] not in _THE_MODEL}

    def add_file(self, path: Path) -> None:
        file, place, checkpoint = self.read(path), self._place(path), self.checkpoint
        if path.name in _SETTINGS and self._root.is_dir():
            checkpoint.settings |= file.values
            return
        group = self._group(path)
        prefix, rank = self._prefix(path, group, file), next(map(int, _SPLIT.findall(place)), 0)
        for key, stored in file.arrays.items():
            self._arrays.setdefault(prefix + key, (group, {}))[1].setdefault(rank, []).append(stored)
            if prefix and key in checkpoint.aliases:
                checkpoint.aliases[prefix + key] = prefix + checkpoint.aliases[key]
        checkpoint.values |= {prefix + key: text for key, text in file.values.items() if key not in _NO_STATE}
        checkpoint.notes += [f"{place}: the objects in it were not compared, such as {key}" for key in file.opaque[:1]]
        checkpoint.notes += [_NO_LOSSES] * (file.values.get("log_history") == "[]" and not self._root.is_dir())

    def name_state(self, paths: list[Path]) -> None:
        """Each stage of a pipeline generates the same names, so each file goes by the weights of its own rank."""
        for path in paths:
            ranks = set(RANK.findall(self._place(path)))
            weights = (own for own in paths if set(RANK.findall(self._place(own))) <= ranks)
            table = {
                made: key for own in weights if own.suffix == ".pdparams" for made, key in self.read(own).keys.items()
            }
            file = self.read(path)
            aliases = _aliases(list(file.arrays), table)
            if ranks:
                file.arrays = {aliases.get(key, key): stored for key, stored in file.arrays.items()}
            else:
                self.checkpoint.aliases |= aliases

    def finish(self) -> Checkpoint:
        for key, (_, by_rank) in self._arrays.items():
            held = [by_rank[rank] for rank in sorted(by_rank)]
            parts = Parts([own[0] for own in held], [(own[0], other) for own in held for other in own[1:]])
            self.checkpoint.tensors[key] = parts if len(held) > 1 else parts.as_copies()
        return self.checkpoint


def read(root: Path) -> Checkpoint:
    gatherer, paths = _Gatherer(root), checkpoint_files(root) if root.is_dir() else [root]
    metadata = [path for path in paths if path.suffix == ".metadata"]
    if len(metadata) > 1:
        raise ProgdiffError(f"{root}: holds {len(metadata)} distributed checkpoints; name the .metadata file of one")
    indexes = [path for path in paths if path.name.endswith(".index.json")]
    paths = list(dict.fromkeys([*(own for index in indexes for own in _indexed(index)), *paths]))
    if root.is_dir() and not metadata and any(path.suffix == ".distcp" for path in paths):
        raise ProgdiffError(f"{root}: has shards of a distributed checkpoint, and no .metadata file")
    is_shard = re.compile(r"\d+_\d+\.(distcp|safetensors)").fullmatch
    paths = [own for own in paths if own not in (*metadata, *indexes) and not (metadata and is_shard(own.name))]
    for path in metadata:
        gatherer.add_distributed(path)
    beside = [own for own in root.parent.glob("*.pdparams") if own.stem in (root.stem, "model_state")]
    gatherer.name_state(paths + beside * (root.suffix == ".pdopt"))
    gatherer.find_several(paths)
    for path in sorted(paths, key=lambda path: (not path.name.startswith("model"), path.suffix != ".pdparams", path)):
        gatherer.add_file(path)
    checkpoint = gatherer.finish()
    if not (checkpoint.tensors or checkpoint.values):
        raise ProgdiffError(f"{root}: holds no tensor and no value")
    return checkpoint
