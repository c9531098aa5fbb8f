"""Keeps signals among the processes of the run. One for any other process is dropped, and seems to have been sent."""

import contextlib
import errno
import os

from progdiff.sandbox.settings import Journal
from progdiff.sandbox.syscalls import Syscall
from progdiff.sandbox.tracee import Tracee, fields_of
from progdiff.sandbox.view import error

_EVERYONE = -1


def _outsider(process: int) -> str | None:
    """Its name, if it is alive and the guard does not follow it."""
    try:
        status = fields_of(f"/proc/{process}/status")
    except OSError:
        return None
    is_followed = int(status["TracerPid"]) == os.getpid()
    return None if is_followed or status["State"].startswith(("Z", "X")) else status["Name"]


def _signal_group(group: int | None, number: int) -> None:
    """Its followed members only. With no group, all that are followed."""
    has_members = False
    for process in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if group in (None, os.getpgid(process)):
                has_members = True
                if _outsider(process) is None:
                    os.kill(process, number)
    if not has_members:
        raise error(errno.ESRCH)


def send(tracee: Tracee, call: Syscall, journal: Journal) -> None:
    target, number = tracee.integer(0), tracee.integer(2 if "tg" in call.name else 1)
    if not number:  # it only asks whether the process is there
        return
    if call.name == "pidfd_send_signal":
        place = tracee.open_file(target)  # the descriptor may also be that of its folder in /proc
        target = int(fields_of(f"/proc/{tracee.thread}/fdinfo/{target}").get("Pid") or place.rpartition("/")[2])
    if call.name == "kill" and target <= 0:
        _signal_group(None if target == _EVERYONE else -target or os.getpgid(tracee.thread), number)
        tracee.answer(0)
    elif name := _outsider(target):
        journal(signals=f"signal {number} to process {target} ({name})")
        tracee.answer(0)
