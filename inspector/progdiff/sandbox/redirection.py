"""Carries out each system call in the view: by changing its paths, or by answering in the kernel's place."""

import errno
import os
import socket
import stat
import struct
from collections.abc import Callable

from progdiff.sandbox.holding import Holding
from progdiff.sandbox.listing import Listings
from progdiff.sandbox.lookup import Location, Lookup
from progdiff.sandbox.syscalls import FOLLOW, NO_FOLLOW, REMOVE_FOLDER, Name, Syscall
from progdiff.sandbox.tracee import Tracee
from progdiff.sandbox.view import View, error, is_within, mode_of

_WORKING_FOLDER = -100
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
_NO_REPLACE = 1
_LONGEST_ADDRESS = 128
_FAMILY = struct.Struct("H")


class Redirection:
    """Each public method is the effect of some system calls. It may raise the OSError that the script is to get."""

    def __init__(
        self, view: View, store_port: int | None, on_denial: Callable[[str], None], holding: Holding | None
    ) -> None:
        """Paddle's store, if it listens on `store_port`, is kept to the loopback interface."""
        self._view, self._store_port, self._on_denial = view, store_port, on_denial
        self._lookup, self._listings = Lookup(view), Listings(view)
        self._holding = holding
        self._socket_folders: dict[int, int] = {}

    def _open_file(self, tracee: Tracee, descriptor: int) -> str:
        """Where it really is."""
        try:
            return os.readlink(
                f"/proc/{tracee.thread}/{'cwd' if descriptor == _WORKING_FOLDER else f'fd/{descriptor}'}"
            )
        except FileNotFoundError:
            raise error(errno.EBADF) from None

    def _locate_text(self, tracee: Tracee, given: str, folder: int, follows_link: bool) -> Location:
        if not given:
            raise error(errno.ENOENT)
        if given.startswith("/"):
            return self._lookup.locate(given, tracee.thread, follows_link)
        start = self._open_file(tracee, folder)
        if not start.startswith("/"):
            raise error(errno.ENOTDIR)
        shown = self._view.path_of(start)
        location = self._lookup.locate(os.path.join(shown, given), tracee.thread, follows_link)
        return Location(location.path, location.is_diverted or shown != start)

    def _locate(self, tracee: Tracee, name: Name, follows_link: bool) -> Location:
        folder = _WORKING_FOLDER if name.folder is None else tracee.integer(name.folder)
        return self._locate_text(tracee, tracee.text(name.path), folder, follows_link)

    def _locate_only(self, tracee: Tracee, call: Syscall) -> Location:
        return self._locate(tracee, call.names[0], call.follows_link and not _flags(tracee, call) & NO_FOLLOW)

    def _send_to(self, tracee: Tracee, name: Name, location: Location, real: str) -> None:
        if location.is_diverted or real != location.path:
            slash = "/" if tracee.text(name.path).endswith("/") else ""
            tracee.set_argument(name.path, os.fsencode(real + slash))

    def read(self, tracee: Tracee, call: Syscall) -> None:
        if not self._view.is_unchanged and tracee.text(call.names[0].path):
            location = self._locate_only(tracee, call)
            self._send_to(tracee, call.names[0], location, self._view.real(location.path))

    def execute(self, tracee: Tracee, call: Syscall) -> None:
        if self._holding:
            real = self._view.real(self._locate_only(tracee, call).path)
            directory = self._view.path_of(self._open_file(tracee, _WORKING_FOLDER))
            if self._holding.holds(tracee, os.path.join(directory, tracee.text(0)), real, directory):
                return
        self.read(tracee, call)

    def open(self, tracee: Tracee, call: Syscall) -> None:
        view = self._view
        flags = os.O_CREAT | os.O_WRONLY | os.O_TRUNC if call.name == "creat" else _flags(tracee, call)
        if view.is_unchanged and not flags & (_WRITES | os.O_CREAT):
            return
        must_be_new = flags & os.O_CREAT and flags & os.O_EXCL
        location = self._locate(tracee, call.names[0], not (flags & os.O_NOFOLLOW or must_be_new))
        real = view.real(location.path)
        mode = mode_of(real)
        if flags & os.O_TMPFILE == os.O_TMPFILE and stat.S_ISDIR(mode):
            real = view.for_changing(location.path)
        elif flags & os.O_CREAT and not mode:
            real = view.for_creating(location.path)
        elif flags & _WRITES and not mode:
            raise error(errno.ENOENT)
        elif flags & _WRITES and stat.S_ISREG(mode) and not must_be_new and not view.is_shared(location.path):
            if not is_within(real, view.store) and not os.access(real, os.W_OK):
                raise error(errno.EACCES)
            real = view.for_changing(location.path, keeps_content=not flags & os.O_TRUNC)
        self._send_to(tracee, call.names[0], location, real)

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
        self._send_to(tracee, call.names[0], location, self._view.for_changing(location.path))

    def change_open_file(self, tracee: Tracee, call: Syscall) -> None:
        """One that was opened for writing is private already. One that was opened for reading is the user's own."""
        real = self._open_file(tracee, tracee.integer(0))
        if real.startswith("/") and mode_of(real) and not self._view.is_shared(real):
            self._on_denial(f"{call.name} of {real}")
            raise error(errno.EROFS)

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
        old, new = (self._locate(tracee, name, False) for name in call.names)
        if view.is_shared(old.path) and view.for_creating(new.path) == new.path and view.is_shared(new.path):
            for name, location in zip(call.names, (old, new)):
                self._send_to(tracee, name, location, location.path)
            return
        if view.is_shared(old.path) or view.is_shared(new.path):
            raise error(errno.EXDEV)  # as between two disks, so that `mv` and `shutil.move` copy
        if flags & ~_NO_REPLACE:
            self._on_denial(f"exchanging {old.path} with {new.path}")
            raise error(errno.EINVAL)
        if flags and mode_of(view.real(new.path)):
            raise error(errno.EEXIST)
        view.rename(old.path, new.path)
        tracee.answer(0)

    def tell_working_folder(self, tracee: Tracee, call: Syscall) -> None:
        real = self._open_file(tracee, _WORKING_FOLDER)
        shown = self._view.path_of(real)
        if shown != real:
            text = os.fsencode(shown) + b"\0"
            if len(text) > tracee.arguments[1]:
                raise error(errno.ERANGE)
            tracee.write(tracee.arguments[0], text)
            tracee.answer(len(text))

    def list_folder(self, tracee: Tracee, call: Syscall) -> None:
        folder = self._view.path_of(self._open_file(tracee, tracee.integer(0)))
        if self._view.lists_differently(folder):
            self._listings.answer(tracee, folder)

    def bind(self, tracee: Tracee, call: Syscall) -> None:
        address = _address(tracee)
        is_internet = address[:2] == _FAMILY.pack(socket.AF_INET)
        if is_internet and int.from_bytes(address[2:4], "big") == self._store_port:
            tracee.set_argument(1, address[:4] + socket.inet_aton("127.0.0.1") + address[8:])
        elif self._view.store:
            self._redirect_socket(tracee, address, self._view.for_creating)

    def connect(self, tracee: Tracee, call: Syscall) -> None:
        self._redirect_socket(tracee, _address(tracee), self._view.real)

    def _redirect_socket(self, tracee: Tracee, address: bytes, place: Callable[[str], str]) -> None:
        given = os.fsdecode(address[2:].partition(b"\0")[0])
        if address[:2] != _FAMILY.pack(socket.AF_UNIX) or not given:
            return
        location = self._locate_text(tracee, given, _WORKING_FOLDER, True)
        real = place(location.path)
        if location.is_diverted or real != location.path:
            # An address holds 108 bytes, which may be too few for the real path. So it goes through an open folder.
            folder, name = os.path.split(real)
            if (inode := os.stat(folder).st_ino) not in self._socket_folders:
                self._socket_folders[inode] = os.open(folder, os.O_PATH)
            short = address[:2] + os.fsencode(f"/proc/{os.getpid()}/fd/{self._socket_folders[inode]}/{name}")
            tracee.set_argument(1, short)
            tracee.set_argument(2, len(short) + 1)

    def deny(self, tracee: Tracee, call: Syscall) -> None:
        self._on_denial(call.name)
        raise error(errno.EPERM)


def _flags(tracee: Tracee, call: Syscall) -> int:
    return 0 if call.flags is None else tracee.integer(call.flags)


def _address(tracee: Tracee) -> bytes:
    return tracee.read(tracee.arguments[1], min(max(tracee.integer(2), 0), _LONGEST_ADDRESS))
