"""Working folders. They hold unmasked logs and copies of weights, so none outlives progdiff, even after `kill -9`."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

#: Its input ends when progdiff does. The ranks may write for a moment longer.
_JANITOR = 'read -r done && exit; for turn in 1 2; do chmod -R u+rwX "$1"; rm -rf "$1"; sleep 1; done'


def files_in(folder: Path) -> Iterator[Path]:
    """Files and links. No link is followed."""
    for parent, folders, names in os.walk(folder):
        for path in (Path(parent, name) for name in sorted(folders + names)):
            if path.is_symlink() or path.is_file():
                yield path


def make_removable(folder: Path) -> None:
    """A script may have made its folders read-only."""
    for parent, folders, _ in os.walk(folder):
        for path in (Path(parent, name) for name in folders):
            if not path.is_symlink() and not os.access(path, os.R_OK | os.W_OK | os.X_OK):
                path.chmod(0o700)


def clear_away(folder: Path) -> None:
    make_removable(folder)
    shutil.rmtree(folder, ignore_errors=True)


class Scratch:
    def __init__(self, parent: Path | None = None) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix=".progdiff-", dir=parent)).resolve()
        self._janitor = subprocess.Popen(
            ["/bin/sh", "-c", _JANITOR, "progdiff-janitor", self.folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            start_new_session=True,
        )

    def close(self) -> None:
        clear_away(self.folder)
        if self._janitor.returncode is None:
            self._janitor.communicate(b"\n")
