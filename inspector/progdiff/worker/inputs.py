"""Notes the files and environment variables that a script reads, so that a matrix can tell when a result is stale."""

import importlib.util
import os
import sys
from typing import Any

from progdiff.protocol.digests import file_digest, variable_digest
from progdiff.worker.rank import Rank
from progdiff.worker.source_lines import is_users

#: A script that opens more is run again every time.
_MOST_FILES = 500
_NOT_INPUTS = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/", "/run/")
#: The runner sets these.
_OWN_VARIABLES = ("PADDLE_", "FLAGS_selected_", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS")


def track(rank: Rank) -> None:
    files: set[str] = set()
    written: set[str] = set()
    salt = rank.task.extra["salt"]
    started_with, variables = dict(os.environ), set[str]()
    scratch = os.path.dirname(rank.task.folder) + os.sep

    def on_audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or isinstance(arguments[0], int):
            return
        path = os.path.abspath(os.fsdecode(arguments[0]))
        if arguments[2] & (os.O_WRONLY | os.O_RDWR):
            written.add(path)
        if path in written:
            return
        if os.path.basename(os.path.dirname(path)) == "__pycache__" and path.endswith(".pyc"):
            path = importlib.util.source_from_cache(path)
        is_input = is_users(path) and not path.startswith((scratch, *_NOT_INPUTS))
        if (is_input or path == os.path.abspath(rank.task.script[0])) and path not in files:
            files.add(path)
            if len(files) <= _MOST_FILES + 1:
                rank.tell(files=[(path, file_digest(path, salt) if len(files) <= _MOST_FILES else "one of too many")])

    def reading(environ: Any, name: str) -> Any:
        frame = sys._getframe(1)
        while frame.f_back and frame.f_code.co_name in ("get", "getenv", "__contains__"):
            frame = frame.f_back
        if isinstance(name, str) and name not in variables and is_users(frame.f_code.co_filename):
            variables.add(name)
            if not name.startswith(_OWN_VARIABLES):
                rank.tell(variables=[(name, variable_digest(name, started_with.get(name), salt))])
        return read(environ, name)

    environment: Any = type(os.environ)
    read, environment.__getitem__ = environment.__getitem__, reading
    sys.addaudithook(on_audit)
