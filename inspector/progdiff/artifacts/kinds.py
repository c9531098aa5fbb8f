"""Which files are of a checkpoint. This is asked before every diff, so it imports little."""

import re
from pathlib import Path

#: A rank's place in the name of a file or a folder.
RANK = re.compile(r"(?<![a-z])[._]?((?:tp|mp|pp|dp|shard|sharding|moe|rank)_?\d+)")
_SUFFIXES = (".pdparams", ".pdopt", ".pdema", ".pdckpt", ".pdstates", ".safetensors", ".distcp", ".metadata")
_COMPANIONS = re.compile(
    r"rng_state.*\.pth|.*\.index\.json|(trainer_state|(generation_)?config)\.json|training_args\.bin|.*\.pdscaler"
)


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(9)


def is_safetensors(path: Path) -> bool:
    return path.suffix == ".safetensors" or _head(path)[4:] == b"\0\0\0\0{"


def checkpoint_files(folder: Path) -> list[Path]:
    """With those in folders of single ranks. Empty if none holds tensors."""
    folders = [folder, *(own for own in folder.iterdir() if own.is_dir() and not RANK.sub("", own.name).strip("_."))]
    files = sorted(path for own in folders for path in own.iterdir() if path.is_file())
    has_tensors = any(path.suffix in _SUFFIXES for path in files)
    return [path for path in files if has_tensors and (path.suffix in _SUFFIXES or _COMPANIONS.fullmatch(path.name))]


def is_checkpoint(path: Path) -> bool:
    if path.is_dir():
        return bool(checkpoint_files(path))
    if not path.is_file():
        return False
    is_pickle = re.match(b"\x80[\x02-\x05]", _head(path)) is not None
    is_named = path.suffix in _SUFFIXES or re.search(r"trainer_state.*\.json$|\.index\.json$", path.name) is not None
    return is_pickle or is_named or is_safetensors(path)
