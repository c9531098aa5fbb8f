"""Runs a command as a default Docker container would: with no capabilities, and no way to make a namespace."""

import ctypes
import errno
import os
import struct
import sys

_DROP_CAPABILITY, _NO_NEW_PRIVILEGES, _SET_SECCOMP, _FILTER = 24, 38, 22, 2
_UNSHARE, _SETNS, _CLONE3, _CLONE, _NEW_USER = 272, 308, 435, 56, 0x10000000


def deny(numbers):
    """Make these system calls fail in this process and its children."""
    libc, refusal = ctypes.CDLL(None), 0x50000 | errno.EPERM
    steps = [(0x20, 0, 0, 0), (0x15, 0, 1, _CLONE3), (0x06, 0, 0, 0x50000 | errno.ENOSYS)]
    for number in numbers:
        steps += [(0x15, 0, 1, number), (0x06, 0, 0, refusal)]
    steps += [(0x15, 0, 3, _CLONE), (0x20, 0, 0, 16), (0x45, 0, 1, _NEW_USER), (0x06, 0, 0, refusal)]
    steps += [(0x06, 0, 0, 0x7FFF0000)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    for capability in range(64):
        libc.prctl(_DROP_CAPABILITY, capability, 0, 0, 0)
    assert libc.prctl(_NO_NEW_PRIVILEGES, 1, 0, 0, 0) == 0
    assert libc.prctl(_SET_SECCOMP, _FILTER, struct.pack("HP", len(steps), ctypes.addressof(code)), 0, 0) == 0


if __name__ == "__main__":
    deny([_UNSHARE, _SETNS, *map(int, filter(None, sys.argv[1].split(",")))])
    os.execvp(sys.argv[2], sys.argv[2:])
