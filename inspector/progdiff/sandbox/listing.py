"""Answers `getdents64` for a folder whose entries differ between the view and the disk."""

import os
import stat
import struct
from collections import deque
from itertools import count
from pathlib import Path

from progdiff.sandbox.syscalls import LSEEK
from progdiff.sandbox.tracee import Tracee
from progdiff.sandbox.view import View

#: How far a listing has come is kept as the open folder's position. These are far from those of any file system.
_ENDED = 0x5D1FF000
#: `struct linux_dirent64`, up to the name.
_ENTRY = struct.Struct("QqHB")


class Listings:
    def __init__(self, view: View) -> None:
        self._view, self._positions = view, count(_ENDED + 1)
        #: The names that are still to come, by position.
        self._unread: dict[int, deque[str]] = {}

    def answer(self, tracee: Tracee, folder: str) -> None:
        descriptor, room = tracee.integer(0), tracee.integer(2)
        position = int(Path(f"/proc/{tracee.thread}/fdinfo/{descriptor}").read_text().split()[1])
        if position == _ENDED:
            tracee.answer(0)
            return
        if position and position not in self._unread:
            return  # the kernel began this listing before the folder changed, and so finishes it
        names = self._unread.pop(position) if position else deque([".", "..", *self._view.names_in(folder)])
        following, entries = next(self._positions), bytearray()
        while names and len(entries) + len(entry := self._entry(folder, names[0], following)) <= room:
            entries += entry
            names.popleft()
        if names:
            self._unread[following] = names
        tracee.write(tracee.arguments[1], bytes(entries))
        tracee.call_instead(LSEEK, descriptor, following if names else _ENDED, os.SEEK_SET)
        tracee.result = len(entries)

    def _entry(self, folder: str, name: str, following: int) -> bytes:
        try:
            status = os.lstat(self._view.real(os.path.normpath(os.path.join(folder, name))))
        except OSError:
            return b""  # it was removed during the listing
        encoded = os.fsencode(name)
        size = (_ENTRY.size + len(encoded) + 8) // 8 * 8
        return (_ENTRY.pack(status.st_ino, following, size, stat.S_IFMT(status.st_mode) >> 12) + encoded).ljust(
            size, b"\0"
        )
