"""How a process puts itself under the guard, and how it then speaks to it."""

import ctypes
import json
import os
import re
import signal
import struct
import time
from pathlib import Path
from typing import Any

from progdiff.sandbox.syscalls import KILL, seccomp_filter
from progdiff.sandbox.tracee import libc

#: A process asks to be followed with this signal. It is queued, and says who sent it.
JOIN = getattr(signal, "SIGRTMIN", signal.SIGUSR1)
#: A message is a `kill` of this id, which no process can have, with the text as a third argument.
NOBODY = 2**31 - 1
_SET_SECCOMP, _FILTER, _NO_NEW_PRIVILEGES, _SET_PTRACER = 22, 2, 38, 0x59616D61
#: Before it, a seccomp stop comes ahead of the call's entry, and the guard would put a path back before it is used.
_OLDEST_KERNEL = (4, 8)


def _prctl(option: int, *arguments: int) -> int:
    return int(libc.prctl(option, *map(ctypes.c_ulong, (*arguments, 0, 0, 0)[:4])))


def join(guard: int, work: Path, is_private: bool) -> str | None:
    """Put this process, which must have one thread, under the guard. If that cannot be done, say why."""
    release = os.uname().release
    if tuple(map(int, re.findall(r"\d+", release)[:2])) < _OLDEST_KERNEL:
        return f"that needs Linux {_OLDEST_KERNEL[0]}.{_OLDEST_KERNEL[1]} or later, and this is {release}"
    _prctl(_SET_PTRACER, guard)  # only Yama asks for this, and without Yama it fails
    os.kill(guard, JOIN)
    while not (work / f"joined.{os.getpid()}").exists():
        time.sleep(0.001)
    if f"TracerPid:\t{guard}\n" not in Path("/proc/self/status").read_text():
        return "this system does not allow ptrace, or a debugger is attached"
    steps = seccomp_filter(is_private)
    instructions = ctypes.create_string_buffer(b"".join(steps))
    program = ctypes.create_string_buffer(struct.pack("HP", len(steps), ctypes.addressof(instructions)))
    if _prctl(_NO_NEW_PRIVILEGES, 1) or _prctl(_SET_SECCOMP, _FILTER, ctypes.addressof(program)):
        return f"this system does not allow a seccomp filter ({os.strerror(ctypes.get_errno())})"
    return None


def tell_guard(subject: str, *details: Any) -> bool:
    """The guard's answer. Where there is no guard, it is no."""
    if os.uname().sysname != "Linux" or os.uname().machine != "x86_64":
        return False
    message = json.dumps([subject, *details]).encode()
    return bool(libc.syscall(ctypes.c_long(KILL), ctypes.c_long(NOBODY), ctypes.c_long(0), message) == 1)
