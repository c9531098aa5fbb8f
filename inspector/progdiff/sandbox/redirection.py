"""Carries out each system call on files in the view: by changing its paths, or by answering in the kernel's place."""

import errno
import fcntl
import os
import stat
import struct
from collections.abc import Callable
from functools import partial

from progdiff.sandbox.descriptors import follow_the_copy
from progdiff.sandbox.listing import Listings
from progdiff.sandbox.lookup import Location, Lookup
from progdiff.sandbox.settings import Journal
from progdiff.sandbox.syscalls import BY_PATH, FOLLOW, NO_FOLLOW, REMOVE_FOLDER, Name, Syscall
from progdiff.sandbox.tracee import WORKING_FOLDER, Tracee
from progdiff.sandbox.view import View, error, is_within, mode_of

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
_NO_REPLACE = 1
_KERNELS_SETTINGS = ("/proc/sys/", "/sys/")
#: For each call of the `stat` family: the argument that is its buffer, and the offsets of mode, mtime and ctime in it.
_STATUS = {
    "stat": (1, 24, 88, 104),
    "lstat": (1, 24, 88, 104),
    "newfstatat": (2, 24, 88, 104),
    "statx": (4, 28, 112, 96),
}


class Redirection:
    """Each public method is the effect of some system calls. It may raise the OSError that the script is to get."""

    def __init__(self, view: View, lookup: Lookup, journal: Journal, on_look: Callable[[str], None] | None) -> None:
        """`on_look` is told of each path that is looked for. That of a folder which is listed ends in a slash."""
        self._view, self._lookup, self._journal, self._on_look = view, lookup, journal, on_look
        self._listings = Listings(view)

    def _locate(self, tracee: Tracee, name: Name, follows_link: bool) -> Location:
        return self._lookup.find(tracee, tracee.text(name.path), _folder(tracee, name), follows_link)

    def _locate_only(self, tracee: Tracee, call: Syscall) -> Location:
        return self._locate(tracee, call.names[0], call.follows_link and not _flags(tracee, call) & NO_FOLLOW)

    def _send_to(self, tracee: Tracee, name: Name, location: Location, real: str) -> None:
        if location.is_diverted or real != location.path:
            slash = "/" if tracee.text(name.path).endswith("/") else ""
            tracee.set_argument(name.path, os.fsencode(real + slash))

    def _note_look(self, tracee: Tracee, name: Name) -> None:
        if self._on_look and (given := tracee.text(name.path)):
            start = "" if given.startswith("/") else self._view.path_of(tracee.open_file(_folder(tracee, name)))
            self._on_look(os.path.join(start, given).rstrip("/") or "/")

    def read(self, tracee: Tracee, call: Syscall) -> None:
        self._note_look(tracee, call.names[0])
        if self._view.is_unchanged or not tracee.text(call.names[0].path):
            return
        location = self._locate_only(tracee, call)
        self._send_to(tracee, call.names[0], location, self._view.real(location.path))
        # A folder keeps its original's inode, which `rm -r` checks as it goes, and shows the stored one's times.
        if call.name in _STATUS and (stored := self._view.changed_folder(location.path)):
            tracee.on_success = partial(_show_status, tracee, call, os.stat(stored))

    def _change(self, tracee: Tracee, path: str, keeps_content: bool = True) -> str:
        original, stored = self._view.real(path), self._view.for_changing(path, keeps_content)
        if original != stored and original in self._view.copied:
            follow_the_copy(tracee, original, stored)
        return stored

    def open(self, tracee: Tracee, call: Syscall) -> None:
        view = self._view
        flags = os.O_CREAT | os.O_WRONLY | os.O_TRUNC if call.name == "creat" else _flags(tracee, call)
        must_be_new = flags & os.O_CREAT and flags & os.O_EXCL
        if not (must_be_new or flags & (os.O_WRONLY | os.O_TRUNC)):
            self._note_look(tracee, call.names[0])
        if view.is_unchanged and not flags & (_WRITES | os.O_CREAT):
            return
        location = self._locate(tracee, call.names[0], not (flags & os.O_NOFOLLOW or must_be_new))
        real = view.real(location.path)
        mode = mode_of(real)
        if flags & os.O_TMPFILE == os.O_TMPFILE and stat.S_ISDIR(mode):
            real = view.for_changing(location.path)
        elif flags & os.O_CREAT and not mode:
            real = view.for_creating(location.path)
        elif flags & _WRITES and not mode:
            raise error(errno.ENOENT)
        elif flags & _WRITES and not must_be_new:
            real = self._for_writing(tracee, location.path, mode, keeps_content=not flags & os.O_TRUNC)
        self._send_to(tracee, call.names[0], location, real)

    def _for_writing(self, tracee: Tracee, path: str, mode: int, keeps_content: bool) -> str:
        view, real = self._view, self._view.real(path)
        is_anothers_pipe = stat.S_ISFIFO(mode) and not view.is_stored(real) and not view.is_shared(real)
        if is_anothers_pipe or path.startswith(_KERNELS_SETTINGS):
            self._journal(denied_files=f"writing to {path}")
            return os.devnull
        if not stat.S_ISREG(mode) or view.is_shared(path):
            return real
        if not is_within(real, view.store) and not os.access(real, os.W_OK):
            raise error(errno.EACCES)
        return self._change(tracee, path, keeps_content)

    def lock(self, tracee: Tracee, call: Syscall) -> None:
        """A writer would lock the private copy, so whoever is to exclude it, or be excluded, must lock that too."""
        view, real = self._view, tracee.open_file(tracee.integer(0))
        if not (real.startswith("/") and stat.S_ISREG(mode_of(real)) and view.is_original(real)):
            return
        path = view.path_of(real)
        if real in view.copied:
            follow_the_copy(tracee, real, view.real(path))
        elif tracee.integer(1) & fcntl.LOCK_EX and view.real(path) == real:
            self._change(tracee, path)

    def create(self, tracee: Tracee, call: Syscall, is_folder: bool = False) -> None:
        location = self._locate_only(tracee, call)
        self._send_to(tracee, call.names[0], location, self._view.for_creating(location.path, is_folder))

    def make_folder(self, tracee: Tracee, call: Syscall) -> None:
        self.create(tracee, call, is_folder=True)

    def change(self, tracee: Tracee, call: Syscall) -> None:
        if call.names[0].folder is not None and not tracee.text(call.names[0].path):
            self.change_open_file(tracee, call)
            return
        location = self._locate_only(tracee, call)
        self._send_to(tracee, call.names[0], location, self._change(tracee, location.path))

    def change_open_file(self, tracee: Tracee, call: Syscall) -> None:
        """One that was opened for writing is private already. One that was opened for reading is the user's own."""
        real = tracee.open_file(tracee.integer(0))
        if not (real.startswith("/") and mode_of(real) and self._view.is_original(real)):
            return
        if not call.names and call.name not in BY_PATH:
            self._journal(denied_files=f"{call.name} of {real}")
            raise error(errno.EROFS)
        stored = os.fsencode(self._change(tracee, self._view.path_of(real)))
        if call.names:
            tracee.set_argument(call.names[0].path, stored)
        else:
            tracee.call_instead(BY_PATH[call.name], stored)

    def link(self, tracee: Tracee, call: Syscall) -> None:
        old = self._locate(tracee, call.names[0], bool(_flags(tracee, call) & FOLLOW))
        new = self._locate(tracee, call.names[1], False)
        self._send_to(tracee, call.names[0], old, self._view.for_changing(old.path))
        self._send_to(tracee, call.names[1], new, self._view.for_creating(new.path))

    def remove(self, tracee: Tracee, call: Syscall) -> None:
        location = self._locate_only(tracee, call)
        if self._view.is_shared(location.path):
            self._send_to(tracee, call.names[0], location, location.path)
            return
        self._view.remove(location.path, call.name == "rmdir" or bool(_flags(tracee, call) & REMOVE_FOLDER))
        tracee.answer(0)

    def rename(self, tracee: Tracee, call: Syscall) -> None:
        view, flags = self._view, _flags(tracee, call)
        self._note_look(tracee, call.names[0])
        old, new = (self._locate(tracee, name, False) for name in call.names)
        if view.is_shared(old.path) and view.for_creating(new.path) == new.path and view.is_shared(new.path):
            for name, location in zip(call.names, (old, new)):
                self._send_to(tracee, name, location, location.path)
            return
        if view.is_shared(old.path) or view.is_shared(new.path):
            raise error(errno.EXDEV)  # as between two disks, so that `mv` and `shutil.move` copy
        if flags & ~_NO_REPLACE:
            self._journal(denied_files=f"exchanging {old.path} with {new.path}")
            raise error(errno.EINVAL)
        if flags and mode_of(view.real(new.path)):
            raise error(errno.EEXIST)
        view.rename(old.path, new.path)
        tracee.answer(0)

    def tell_working_folder(self, tracee: Tracee, call: Syscall) -> None:
        real = tracee.open_file(WORKING_FOLDER)
        shown = self._view.path_of(real)
        if shown != real:
            text = os.fsencode(shown) + b"\0"
            if len(text) > tracee.arguments[1]:
                raise error(errno.ERANGE)
            tracee.write(tracee.arguments[0], text)
            tracee.answer(len(text))

    def list_folder(self, tracee: Tracee, call: Syscall) -> None:
        folder = self._view.path_of(tracee.open_file(tracee.integer(0)))
        if self._on_look:
            self._on_look(os.path.join(folder, ""))
        if self._view.lists_differently(folder):
            self._listings.answer(tracee, folder)

    def deny(self, tracee: Tracee, call: Syscall) -> None:
        self._journal(denied_files=call.name)
        raise error(errno.EPERM)


def _flags(tracee: Tracee, call: Syscall) -> int:
    return 0 if call.flags is None else tracee.integer(call.flags)


def _folder(tracee: Tracee, name: Name) -> int:
    return WORKING_FOLDER if name.folder is None else tracee.integer(name.folder)


def _show_status(tracee: Tracee, call: Syscall, status: os.stat_result) -> None:
    argument, mode, modified, changed = _STATUS[call.name]
    buffer = tracee.arguments[argument]
    tracee.write(buffer + mode, struct.pack("H", status.st_mode))
    for offset, nanoseconds in ((modified, status.st_mtime_ns), (changed, status.st_ctime_ns)):
        tracee.write(buffer + offset, struct.pack("qq", *divmod(nanoseconds, 10**9)))
