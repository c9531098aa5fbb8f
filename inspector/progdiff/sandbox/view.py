"""The file system as a script sees it: the user's files, with the script's changes laid over them.

A *path* here is absolute, free of links, and as the script sees it. Its *original* is the user's file that shows there,
and its *stored* form is the place in progdiff's folder that takes what is written to it.
"""

import errno
import os
import shutil
import stat
from collections.abc import Callable

_NEVER_PRIVATE = ("/proc", "/sys", "/dev")
_SHARED_MEMORY = "/dev/shm"
_COPIED_AT_ONCE = 16 * 2**20


def error(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder + "/")


def mode_of(real: str | None) -> int:
    """Its type and permissions, without following a link. 0 if there is nothing."""
    try:
        return os.lstat(real).st_mode if real else 0
    except OSError:
        return 0


class View:
    def __init__(self, store: str, scratch: str, hidden: list[str], on_copying: Callable[[], None]) -> None:
        """`scratch` is progdiff's working folder, which ranks write for real. No listing shows the `hidden` paths."""
        self.store, self.scratch, self._hidden, self._on_copying = store, scratch, {scratch, *hidden}, on_copying
        self._folders_with_hidden = set(map(os.path.dirname, self._hidden))
        #: For a path that was removed, None. For one that something was renamed to, the original of that.
        self.origins: dict[str, str | None] = {}
        #: The segments that the script has made. Data loaders and NCCL need them to be in memory.
        self.shared_memory: set[str] = set()
        self.is_unchanged = True
        #: It grows whenever a path may have come to mean something else.
        self.generation = 0

    def is_shared(self, path: str) -> bool:
        """Whether changes to it are real."""
        if is_within(path, _SHARED_MEMORY) and not is_within(path, self.scratch):
            return path in self.shared_memory
        return is_within(path, self.scratch) or any(is_within(path, folder) for folder in _NEVER_PRIVATE)

    def original(self, path: str) -> str | None:
        above = path if self.origins else ""
        while above:
            if above in self.origins:
                origin = self.origins[above]
                return origin and origin + path[len(above) :]
            above = above.rpartition("/")[0]
        return path

    def real(self, path: str) -> str:
        """Where it is read. For a folder that the user has too, that is the user's."""
        if self.is_unchanged or self.is_shared(path):
            return path
        stored, original = self.store + path, self.original(path)
        mode = mode_of(stored)
        if original and (not mode or (stat.S_ISDIR(mode) and stat.S_ISDIR(mode_of(original)))):
            return original
        return stored

    def path_of(self, real: str) -> str:
        """The inverse of `real`."""
        if self.store and is_within(real, self.store):
            return real[len(self.store) :] or "/"
        if self.is_shared(real) or self.original(real) == real:
            return real
        moved = [(origin, path) for path, origin in self.origins.items() if origin and is_within(real, origin)]
        origin, path = max(moved, default=("", ""))
        return path + real[len(origin) :]

    def start_from(self, store: str, origins: dict[str, str | None]) -> None:
        """Begin with the changes that another view ended with."""
        if os.path.isdir(store):
            shutil.copytree(store, self.store, symlinks=True, copy_function=self._copy_if_regular)
            self.origins, self.is_unchanged = origins, False

    def _copy_if_regular(self, source: str, target: str) -> None:
        if stat.S_ISREG(mode_of(source)):
            self._copy(source, target, keeps_content=True)

    def removed(self) -> list[str]:
        """The user's files and folders that the script has removed, or renamed to something else."""
        return sorted(path for path in self.origins if mode_of(path) and not mode_of(self.real(path)))

    def lists_differently(self, folder: str) -> bool:
        has_changes = not self.is_shared(folder) and os.path.isdir(self.store + folder) and not self.is_unchanged
        return has_changes or folder in self._folders_with_hidden

    def names_in(self, folder: str) -> list[str]:
        names: set[str] = set()
        for real in (self.store + folder, self.original(folder)):
            if real and os.path.isdir(real):
                names.update(os.listdir(real))
        for path, origin in self.origins.items():
            parent, name = os.path.split(path)
            if parent == folder and origin:
                names.add(name)
            elif parent == folder and not mode_of(self.store + path):
                names.discard(name)
        return sorted(name for name in names if os.path.join(folder, name) not in self._hidden)

    def stored_folder(self, folder: str) -> str:
        self.is_unchanged = False
        os.makedirs(self.store + folder, exist_ok=True)
        return self.store + folder

    def _prepare_parent(self, path: str) -> None:
        """The script may do only what it could do to the user's files."""
        parent = os.path.dirname(path)
        if not os.access(self.real(parent), os.W_OK):
            raise error(errno.EACCES)
        self.stored_folder(parent)

    def for_creating(self, path: str, is_folder: bool = False) -> str:
        """Where to make it. If it exists that is where it is, so that the kernel says so."""
        if self.is_shared(path) or mode_of(self.real(path)):
            return self.real(path)
        if os.path.dirname(path) == _SHARED_MEMORY and not is_folder and path not in self.origins:
            self.shared_memory.add(path)
            return path
        self._prepare_parent(path)
        return self.store + path

    def for_changing(self, path: str, keeps_content: bool = True) -> str:
        """The private copy of something that exists. It is made on first use."""
        real, stored = self.real(path), self.store + path
        mode = mode_of(real)
        if self.is_shared(path) or real == stored or not mode:
            return real
        if stat.S_ISDIR(mode):
            return self.stored_folder(path)
        if not (stat.S_ISREG(mode) or stat.S_ISLNK(mode)):
            raise error(errno.EPERM)
        self.stored_folder(os.path.dirname(path))
        if stat.S_ISLNK(mode):
            os.symlink(os.readlink(real), stored)
        else:
            self._copy(real, stored, keeps_content)
        return stored

    def _copy(self, original: str, stored: str, keeps_content: bool) -> None:
        with open(original if keeps_content else os.devnull, "rb") as source, open(stored, "wb") as copy:
            while piece := source.read(_COPIED_AT_ONCE):
                copy.write(piece)
                self._on_copying()
        shutil.copystat(original, stored)

    def remove(self, path: str, is_folder: bool) -> None:
        mode = mode_of(self.real(path))
        if not mode:
            raise error(errno.ENOENT)
        if stat.S_ISDIR(mode) != is_folder:
            raise error(errno.ENOTDIR if is_folder else errno.EISDIR)
        if is_folder and self.names_in(path):
            raise error(errno.ENOTEMPTY)
        self._prepare_parent(path)
        if mode_of(self.store + path):
            (shutil.rmtree if is_folder else os.unlink)(self.store + path)
        has_original = mode_of(self.original(path))
        if is_folder:
            self.origins = {known: origin for known, origin in self.origins.items() if not is_within(known, path)}
        if has_original or mode_of(self.original(path)):
            self.origins[path] = None
        self.generation += 1

    def rename(self, old: str, new: str) -> None:
        """Nothing is copied: the new path is only noted to show the old one's original."""
        mode = mode_of(self.real(old))
        if not mode:
            raise error(errno.ENOENT)
        if old == new:
            return
        if is_within(new, old):
            raise error(errno.EINVAL)
        self._prepare_parent(old)
        self._prepare_parent(new)
        if mode_of(self.real(new)):
            self.remove(new, stat.S_ISDIR(mode))
        if mode_of(self.store + old):
            os.rename(self.store + old, self.store + new)
        original = self.original(old)
        for inside in [path for path in self.origins if path.startswith(old + "/")]:
            self.origins[new + inside[len(old) :]] = self.origins.pop(inside)
        if mode_of(original):
            self.origins[old], self.origins[new] = None, original
        self.generation += 1
