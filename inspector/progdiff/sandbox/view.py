"""The file system as a script sees it: the user's files, with the script's changes laid over them.

A *path* here is absolute, free of links, and as the script sees it. Its *original* is the file that shows there from
below, and its *stored* form is the place in progdiff's folder that takes what is written to it. Below a view is the
disk, or the view that an earlier start ended with. Nothing of that is copied, so its files keep their times and order.
"""

import errno
import json
import os
import shutil
import stat
from collections.abc import Callable

from progdiff.sandbox.renames import Renames

#: In a work folder: the stored files, and the rest of a view that has ended.
STORE, _STATE = "files", "view.json"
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


class Disk:
    def real(self, path: str) -> str:
        """Where it is read. For a folder that the user has too, that is the user's."""
        return path

    def path_of(self, real: str) -> str:
        """The inverse of `real`."""
        return real

    def is_stored(self, real: str) -> bool:
        return False

    def names_in(self, folder: str) -> list[str]:
        return os.listdir(folder) if os.path.isdir(folder) else []

    def lists_differently(self, folder: str) -> bool:
        return False

    def changed_folder(self, path: str) -> str | None:
        """For a folder whose times or permissions the script has changed, the stored one, which has them."""
        return None


class View(Disk):
    def __init__(
        self, work: str, scratch: str, earlier: str | None, hidden: list[str], on_copying: Callable[[], None]
    ) -> None:
        """`scratch` is progdiff's working folder, which ranks write for real. No listing shows the `hidden` paths."""
        self._work, self._earlier, self._on_copying = work, earlier, on_copying
        self.store, self.scratch, self._hidden = os.path.join(work, STORE), scratch, {scratch, *hidden}
        self._folders_with_hidden = set(map(os.path.dirname, self._hidden))
        self._below = View.ended(earlier) if earlier else Disk()
        self._renames = Renames()
        #: The inodes of the stored folders that stand for their originals in `stat`.
        self._changed_folders: set[int] = set()
        #: The originals that were copied.
        self.copied: set[str] = set()
        #: The segments that the script has made. Data loaders and NCCL need them to be in memory.
        self.shared_memory: set[str] = set()
        self.is_unchanged = earlier is None
        #: The first grows with every change, and the second whenever a path may have come to mean something else.
        self.changes = self.generation = 0

    def end(self) -> None:
        state = [self.scratch, self._earlier, list(self._renames), list(self._changed_folders)]
        with open(os.path.join(self._work, _STATE), "w") as file:
            json.dump(state, file)

    @staticmethod
    def ended(work: str) -> "View":
        with open(os.path.join(work, _STATE)) as file:
            scratch, earlier, renames, changed_folders = json.load(file)
        view = View(work, scratch, earlier, [], lambda: None)
        view._changed_folders, view.is_unchanged = set(changed_folders), False
        for path, origin in renames:
            view._renames.note(path, origin)
        return view

    def is_shared(self, path: str) -> bool:
        """Whether changes to it are real."""
        if is_within(path, _SHARED_MEMORY) and not is_within(path, self.scratch):
            return path in self.shared_memory
        return is_within(path, self.scratch) or any(is_within(path, folder) for folder in _NEVER_PRIVATE)

    def is_stored(self, real: str) -> bool:
        return is_within(real, self.store) or self._below.is_stored(real)

    def is_original(self, real: str) -> bool:
        """Whether it is a file from below, which must stay as it is."""
        return self._below.is_stored(real) or not self.is_shared(real)

    def _original(self, path: str) -> str | None:
        origin = self._renames.origin_of(path)
        return origin and self._below.real(origin)

    def real(self, path: str) -> str:
        if self.is_unchanged or self.is_shared(path):
            return path
        stored, original = self.store + path, self._original(path)
        mode = mode_of(stored)
        if original and (not mode or (stat.S_ISDIR(mode) and stat.S_ISDIR(mode_of(original)))):
            return original
        return stored

    def path_of(self, real: str) -> str:
        if is_within(real, self.store):
            return real[len(self.store) :] or "/"
        return self._renames.path_of(self._below.path_of(real)) if self.is_original(real) else real

    def removed(self) -> list[str]:
        """The user's files and folders that the script has removed, or renamed to something else."""
        return sorted(path for path, _ in self._renames if mode_of(path) and not mode_of(self.real(path)))

    def lists_differently(self, folder: str) -> bool:
        if folder in self._folders_with_hidden:
            return True
        if self.is_unchanged or self.is_shared(folder):
            return False
        origin = self._renames.origin_of(folder)
        return os.path.isdir(self.store + folder) or (origin is not None and self._below.lists_differently(origin))

    def names_in(self, folder: str) -> list[str]:
        """Those that were there keep their order, on which the order of a script's samples may depend."""
        origin, moved = self._renames.origin_of(folder), self._renames.in_folder(folder)
        stored = dict.fromkeys(super().names_in(self.store + folder))
        names = dict.fromkeys([*(self._below.names_in(origin) if origin else ()), *stored, *moved])
        there = (name for name in names if name in stored or name not in moved or moved[name])
        return [name for name in there if os.path.join(folder, name) not in self._hidden]

    def changed_folder(self, path: str) -> str | None:
        stored = self.store + path
        if stat.S_ISDIR(mode_of(stored)) and os.lstat(stored).st_ino in self._changed_folders:
            return stored
        origin = self._renames.origin_of(path)
        return origin and self._below.changed_folder(origin)

    def _stored_folder(self, folder: str) -> str:
        self.is_unchanged = False
        os.makedirs(self.store + folder, exist_ok=True)
        return self.store + folder

    def _change_folder(self, folder: str) -> str:
        before, stored = self.changed_folder(folder) or self.real(folder), self._stored_folder(folder)
        if before != stored:
            status = os.stat(before)
            os.chmod(stored, stat.S_IMODE(status.st_mode))
            os.utime(stored, ns=(status.st_atime_ns, status.st_mtime_ns))
            self._changed_folders.add(os.lstat(stored).st_ino)
        return stored

    def _change_entries_around(self, path: str) -> None:
        """The script may do only what it could do to the user's files."""
        parent = os.path.dirname(path)
        if not os.access(self.changed_folder(parent) or self.real(parent), os.W_OK):
            raise error(errno.EACCES)
        os.utime(self._change_folder(parent))
        self.changes += 1

    def for_creating(self, path: str, is_folder: bool = False) -> str:
        """Where to make it. If it exists that is where it is, so that the kernel says so."""
        if self.is_shared(path) or mode_of(self.real(path)):
            return self.real(path)
        if os.path.dirname(path) == _SHARED_MEMORY and not is_folder and self._renames.origin_of(path) == path:
            self.shared_memory.add(path)
            return path
        self._change_entries_around(path)
        return self.store + path

    def for_changing(self, path: str, keeps_content: bool = True) -> str:
        """The private copy of something that exists. It is made on first use."""
        real, stored = self.real(path), self.store + path
        mode = mode_of(real)
        if self.is_shared(path) or not mode:
            return real
        self.changes += 1
        if real == stored:
            return real
        if stat.S_ISDIR(mode):
            return self._change_folder(path)
        if not (stat.S_ISREG(mode) or stat.S_ISLNK(mode)):
            raise error(errno.EPERM)
        self._stored_folder(os.path.dirname(path))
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
        self.copied.add(original)

    def remove(self, path: str, is_folder: bool) -> None:
        mode = mode_of(self.real(path))
        if not mode:
            raise error(errno.ENOENT)
        if stat.S_ISDIR(mode) != is_folder:
            raise error(errno.ENOTDIR if is_folder else errno.EISDIR)
        if is_folder and self.names_in(path):
            raise error(errno.ENOTEMPTY)
        self._change_entries_around(path)
        if mode_of(stored := self.store + path):
            self._changed_folders.discard(os.lstat(stored).st_ino)
            (shutil.rmtree if is_folder else os.unlink)(stored)
        if is_folder:
            self._renames.forget_contents(path)
        if mode_of(original := self._original(path)):
            self._renames.note(path, None)
            self.copied.discard(original)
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
        self._change_entries_around(old)
        self._change_entries_around(new)
        if mode_of(self.real(new)):
            self.remove(new, stat.S_ISDIR(mode))
        if mode_of(self.store + old):
            os.rename(self.store + old, self.store + new)
        origin, has_original = self._renames.origin_of(old), mode_of(self._original(old))
        if stat.S_ISDIR(mode):
            self._renames.move_contents(old, new)
        if has_original:
            self._renames.note(old, None)
            self._renames.note(new, origin)
        self.generation += 1
