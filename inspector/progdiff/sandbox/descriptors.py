"""Makes a process's open file follow the private copy, so that it sees later writes and shares their locks."""

import contextlib
import fcntl
import os

from progdiff.sandbox.syscalls import CLOSE, DUP3, FLOCK, LSEEK, OPEN
from progdiff.sandbox.tracee import Errand, Tracee, fields_of


def _reopen(thread: int, descriptors: list[int], stored: str) -> Errand:
    for descriptor in descriptors:
        state = fields_of(f"/proc/{thread}/fdinfo/{descriptor}")
        flags = int(state["flags"], 8)
        if (copy := (yield OPEN, [os.fsencode(stored), flags | os.O_CLOEXEC])) < 0:
            return
        yield LSEEK, [copy, int(state["pos"]), os.SEEK_SET]
        if "FLOCK" in state.get("lock", ""):  # only a shared lock is ever taken on an original
            yield FLOCK, [copy, fcntl.LOCK_SH | fcntl.LOCK_NB]
        yield DUP3, [copy, descriptor, flags & os.O_CLOEXEC]
        yield CLOSE, [copy]


def follow_the_copy(tracee: Tracee, original: str, stored: str) -> None:
    """Only this process is stopped, so another that has the original open goes on reading that."""
    descriptors = []
    for descriptor in map(int, os.listdir(f"/proc/{tracee.thread}/fd")):
        with contextlib.suppress(OSError):  # another thread has closed it
            if tracee.open_file(descriptor) == original:
                descriptors.append(descriptor)
    if descriptors:
        tracee.errand = _reopen(tracee.thread, descriptors, stored)
