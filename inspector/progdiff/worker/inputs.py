"""Shows what a script's result depends on, for pins and for a matrix. The guard sees the files."""

import os
import sys
from importlib.machinery import FileFinder
from typing import Any

from progdiff.ir.authors import is_users
from progdiff.protocol.digests import variable_digest
from progdiff.worker.rank import Rank

#: The runner sets these.
_OWN_VARIABLES = ("PADDLE_", "FLAGS_selected_", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS")


class _NamesOnDisk:
    def __init__(self, folder: str) -> None:
        self._folder = folder

    def __contains__(self, name: str) -> bool:
        return os.path.lexists(os.path.join(self._folder, name))


def _look_for_each_module_by_name() -> None:
    """Python lists a folder to import from it. Any new file there would then count as a change."""
    finders: Any = FileFinder
    list_folder = finders._fill_cache

    def fill_cache(finder: Any) -> None:
        if is_users(os.path.join(finder.path, "")):
            finder._path_cache = _NamesOnDisk(finder.path)
        else:
            list_folder(finder)

    finders._fill_cache = fill_cache
    for finder in sys.path_importer_cache.values():
        if isinstance(finder, FileFinder):
            finder.invalidate_caches()


def track(rank: Rank) -> None:
    started_with, variables = dict(os.environ), set[str]()

    def reading(environ: Any, name: str) -> Any:
        frame = sys._getframe(1)
        while frame.f_back and frame.f_code.co_name in ("get", "getenv", "__contains__"):
            frame = frame.f_back
        if isinstance(name, str) and name not in variables and is_users(frame.f_code.co_filename):
            variables.add(name)
            if not name.startswith(_OWN_VARIABLES):
                digests = [(name, variable_digest(name, started_with.get(name), rank.task.salt))]
                rank.tell(variables_read=[name], variables=digests * bool(rank.task.salt))
        return read(environ, name)

    environment: Any = type(os.environ)
    read, environment.__getitem__ = environment.__getitem__, reading
    if rank.task.salt:
        _look_for_each_module_by_name()
