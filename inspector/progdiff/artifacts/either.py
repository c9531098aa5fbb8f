"""Paths may be of programs, of logs or of checkpoints. A log that holds a program counts as that."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from progdiff.artifacts.kinds import is_checkpoint
from progdiff.artifacts.result import FileDiff
from progdiff.errors import NoProgram
from progdiff.readers.folder import has_dumps

Loaded = TypeVar("Loaded")


def programs_or_files(paths: Sequence[str], load: Callable[[], Loaded]) -> Loaded | FileDiff:
    """What `load` makes of them as programs, or else their comparison as files."""
    try:
        for path in map(Path, paths):
            if is_checkpoint(path) and not (path.is_dir() and has_dumps(path)):
                raise NoProgram(f"{path}: is a checkpoint, and those are compared two at a time")
        return load()
    except NoProgram as failure:
        if len(paths) != 2:
            raise
        from progdiff.artifacts.compare import compare

        return compare(paths[0], paths[1], failure)
