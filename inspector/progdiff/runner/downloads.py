"""Moves the downloads that a start has finished to where later starts find them."""

import contextlib
import filecmp
import os
import shutil
from pathlib import Path

from progdiff.protocol.task import Task
from progdiff.runner.kept_files import is_of_the_account, stored_files
from progdiff.sandbox.inside.downloads import HEADERS, UNVERSIONED, VERSIONED
from progdiff.sandbox.settings import python_settings


def own_cache(otherwise: Path) -> Path:
    """progdiff's own folder among the user's caches. A user with no home has none."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    can_be_made = cache.is_absolute() and os.access(cache if cache.exists() else cache.parent, os.W_OK)
    return cache / "progdiff" if can_be_made else otherwise


def _move(body: Path, folder: Path) -> None:
    with contextlib.suppress(OSError):  # the next start fetches it again
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for source in (body.with_suffix(HEADERS), body):
            os.replace(shutil.move(source, folder / f".{source.name}.{os.getpid()}"), folder / source.name)


def keep_downloads(task: Task) -> None:
    """One with no version could go stale, so it outlasts the command only if the script meant to keep it for good."""
    new = Path(python_settings(task).new_downloads)
    if not new.is_dir():
        return
    of_the_command, lasting = map(Path, task.kept_downloads)
    for body in new.glob(f"*{VERSIONED}"):
        _move(body, lasting)
    saved: dict[int, list[tuple[Path, Path]]] = {}
    for stored, path in stored_files(task):
        saved.setdefault(stored.lstat().st_size, []).append((stored, path))
    for body in new.glob(f"*{UNVERSIONED}"):
        paths = [path for stored, path in saved.get(body.stat().st_size, ()) if filecmp.cmp(stored, body, False)]
        if paths:
            _move(body, lasting if any(is_of_the_account(path, task) for path in paths) else of_the_command)
    shutil.rmtree(new)
