"""Follows a path through the view, as the kernel would through the real file system."""

import errno
import os
import stat
from typing import NamedTuple

from progdiff.sandbox.tracee import Tracee
from progdiff.sandbox.view import View, error, is_within, mode_of

_MOST_LINKS = 40
_MOST_REMEMBERED = 10_000


class Location(NamedTuple):
    path: str
    #: Whether the kernel would find something else, as the way leads through what the script has changed.
    is_diverted: bool


class Lookup:
    def __init__(self, view: View) -> None:
        self._view = view
        self._folders: dict[str, Location] = {}
        self._generation = view.generation

    def find(self, tracee: Tracee, given: str, folder: int, follows_link: bool) -> Location:
        """`folder` is the descriptor that a relative path starts from."""
        if not given:
            raise error(errno.ENOENT)
        if given.startswith("/"):
            return self.locate(given, tracee.thread, follows_link)
        start = tracee.open_file(folder)
        if not start.startswith("/"):
            raise error(errno.ENOTDIR)
        shown = self._view.path_of(start)
        location = self.locate(os.path.join(shown, given), tracee.thread, follows_link)
        return Location(location.path, location.is_diverted or shown != start)

    def locate(self, given: str, thread: int, follows_link: bool) -> Location:
        """`given` is absolute. Only its last part need not exist."""
        view = self._view
        if view.is_stored(given):
            return Location(self.locate(view.path_of(given), thread, follows_link).path, True)
        if is_within(given, view.scratch) and "/.." not in given:  # the script may have removed a folder above it
            return Location(os.path.normpath(given), False)
        if self._generation != view.generation or len(self._folders) > _MOST_REMEMBERED:
            self._folders, self._generation = {}, view.generation
        return self._locate(given.rstrip("/"), thread, follows_link or given.endswith("/"), 0)

    def _folder(self, given: str, thread: int, links: int) -> Location:
        if given in self._folders:
            return self._folders[given]
        folder = self._locate(given, thread, True, links)
        if not stat.S_ISDIR(os.lstat(self._view.real(folder.path)).st_mode):
            raise error(errno.ENOTDIR)
        if not given.startswith(("/proc", "/dev")) and not folder.path.startswith("/proc"):  # these differ by process
            self._folders[given] = folder
        return folder

    def _locate(self, given: str, thread: int, follows_link: bool, links: int) -> Location:
        if not given:
            return Location("/", False)
        above, _, name = given.rpartition("/")
        folder = self._folder(above, thread, links)
        if name in ("", ".", ".."):
            return folder._replace(path=os.path.dirname(folder.path)) if name == ".." else folder
        path = os.path.join(folder.path, name)
        if path in ("/proc/self", "/proc/thread-self"):
            return folder._replace(path=f"/proc/{thread}")
        real = self._view.real(path)
        is_diverted = folder.is_diverted or real != path
        if not (follows_link and stat.S_ISLNK(mode_of(real))):
            return Location(path, is_diverted)
        if links == _MOST_LINKS:
            raise error(errno.ELOOP)
        target = os.readlink(real)
        if path.startswith("/proc/") and target.startswith("/") and mode_of(target):  # a process's open file
            shown = self._view.path_of(target)
            return Location(shown, is_diverted or self._view.real(shown) != target)
        if path.startswith("/proc/") and not mode_of(os.path.join(folder.path, target)):  # a pipe, or a removed file
            return Location(path, is_diverted)
        linked = self._locate(os.path.join(folder.path, target).rstrip("/"), thread, True, links + 1)
        return Location(linked.path, is_diverted or linked.is_diverted)
