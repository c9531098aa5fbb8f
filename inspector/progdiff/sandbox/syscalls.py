"""The system calls of Linux on x86-64 that name a file, an address or a process, and the filter that stops at them."""

import errno
import struct
from typing import NamedTuple

NO_FOLLOW, REMOVE_FOLDER, FOLLOW, EMPTY_PATH = 0x100, 0x200, 0x400, 0x1000
OPEN, CLOSE, LSEEK, KILL, FLOCK, DUP3 = 2, 3, 8, 62, 73, 292
#: For a call that changes an open file, the one that takes its path in the descriptor's place.
BY_PATH = {"fchmod": 90, "fchown": 92, "fsetxattr": 188, "fremovexattr": 197}


class Name(NamedTuple):
    """The arguments that hold a path, and the folder that it starts from if that is not the working one."""

    path: int
    folder: int | None = None


class Syscall(NamedTuple):
    name: str
    #: The method of `Redirection`, or of another part of the guard, that carries it out.
    effect: str
    names: tuple[Name, ...] = ()
    #: The argument that holds its flags.
    flags: int | None = None
    follows_link: bool = True


_FIRST, _SECOND, _AT = (Name(0),), (Name(1),), (Name(1, 0),)
_BOTH, _BOTH_AT = (Name(0), Name(1)), (Name(1, 0), Name(3, 2))
_ON_FILES = {
    2: Syscall("open", "open", _FIRST, 1),
    257: Syscall("openat", "open", _AT, 2),
    85: Syscall("creat", "open", _FIRST),
    4: Syscall("stat", "read", _FIRST),
    6: Syscall("lstat", "read", _FIRST, follows_link=False),
    262: Syscall("newfstatat", "read", _AT, 3),
    332: Syscall("statx", "read", _AT, 2),
    137: Syscall("statfs", "read", _FIRST),
    21: Syscall("access", "read", _FIRST),
    269: Syscall("faccessat", "read", _AT),
    439: Syscall("faccessat2", "read", _AT, 3),
    89: Syscall("readlink", "read", _FIRST, follows_link=False),
    267: Syscall("readlinkat", "read", _AT, follows_link=False),
    191: Syscall("getxattr", "read", _FIRST),
    192: Syscall("lgetxattr", "read", _FIRST, follows_link=False),
    194: Syscall("listxattr", "read", _FIRST),
    195: Syscall("llistxattr", "read", _FIRST, follows_link=False),
    254: Syscall("inotify_add_watch", "read", _SECOND),
    80: Syscall("chdir", "read", _FIRST),
    322: Syscall("execveat", "read", _AT, 4),
    83: Syscall("mkdir", "make_folder", _FIRST, follows_link=False),
    258: Syscall("mkdirat", "make_folder", _AT, follows_link=False),
    133: Syscall("mknod", "create", _FIRST, follows_link=False),
    259: Syscall("mknodat", "create", _AT, follows_link=False),
    88: Syscall("symlink", "create", _SECOND, follows_link=False),
    266: Syscall("symlinkat", "create", (Name(2, 1),), follows_link=False),
    86: Syscall("link", "link", _BOTH),
    265: Syscall("linkat", "link", _BOTH_AT, 4),
    76: Syscall("truncate", "change", _FIRST),
    90: Syscall("chmod", "change", _FIRST),
    268: Syscall("fchmodat", "change", _AT),
    452: Syscall("fchmodat2", "change", _AT, 3),
    92: Syscall("chown", "change", _FIRST),
    94: Syscall("lchown", "change", _FIRST, follows_link=False),
    260: Syscall("fchownat", "change", _AT, 4),
    132: Syscall("utime", "change", _FIRST),
    235: Syscall("utimes", "change", _FIRST),
    261: Syscall("futimesat", "change", _AT),
    280: Syscall("utimensat", "change", _AT, 3),
    188: Syscall("setxattr", "change", _FIRST),
    189: Syscall("lsetxattr", "change", _FIRST, follows_link=False),
    197: Syscall("removexattr", "change", _FIRST),
    198: Syscall("lremovexattr", "change", _FIRST, follows_link=False),
    91: Syscall("fchmod", "change_open_file"),
    93: Syscall("fchown", "change_open_file"),
    190: Syscall("fsetxattr", "change_open_file"),
    199: Syscall("fremovexattr", "change_open_file"),
    16: Syscall("ioctl", "change_open_file"),
    87: Syscall("unlink", "remove", _FIRST, follows_link=False),
    84: Syscall("rmdir", "remove", _FIRST, follows_link=False),
    263: Syscall("unlinkat", "remove", _AT, 2, follows_link=False),
    82: Syscall("rename", "rename", _BOTH),
    264: Syscall("renameat", "rename", _BOTH_AT),
    316: Syscall("renameat2", "rename", _BOTH_AT, 4),
    79: Syscall("getcwd", "tell_working_folder"),
    217: Syscall("getdents64", "list_folder"),
    FLOCK: Syscall("flock", "lock"),
    155: Syscall("pivot_root", "deny"),
    161: Syscall("chroot", "deny"),
    163: Syscall("acct", "deny"),
    165: Syscall("mount", "deny"),
    166: Syscall("umount2", "deny"),
    167: Syscall("swapon", "deny"),
    304: Syscall("open_by_handle_at", "deny"),
    429: Syscall("move_mount", "deny"),
    442: Syscall("mount_setattr", "deny"),
}
#: These are looked at even where files are written in place.
_ON_THE_REST = {
    59: Syscall("execve", "execute", _FIRST),
    49: Syscall("bind", "bind"),
    50: Syscall("listen", "listen"),
    42: Syscall("connect", "connect"),
    44: Syscall("sendto", "send_to"),
    46: Syscall("sendmsg", "send_message"),
    307: Syscall("sendmmsg", "send_message"),
    KILL: Syscall("kill", "signal"),
    129: Syscall("rt_sigqueueinfo", "signal"),
    200: Syscall("tkill", "signal"),
    234: Syscall("tgkill", "signal"),
    297: Syscall("rt_tgsigqueueinfo", "signal"),
    424: Syscall("pidfd_send_signal", "signal"),
}
SYSCALLS = _ON_FILES | _ON_THE_REST
#: Libraries try these, and use older calls on a kernel that lacks them: io_uring, openat2, and all from setxattrat on.
_ABSENT, _FIRST_UNKNOWN = (425, 437), 463
#: The requests of `ioctl` that change a file which is open for reading: its flags, as `chattr` sets them.
_CHANGING_REQUESTS = (0x40086602, 0x401C5820)

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_ALLOW, _STOP, _NO_SUCH_CALL = 0x7FFF0000, 0x7FF00000, 0x50000 | errno.ENOSYS
#: Offsets in `struct seccomp_data`.
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16
_X86_64 = 0xC000003E


def _step(code: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> list[bytes]:
    return [struct.pack("HBBI", code, skip_if_true, skip_if_false, value)]


def _when(test: int, value: int, steps: list[bytes]) -> list[bytes]:
    return _step(test, value, 0, len(steps)) + steps


def _decision(call: Syscall) -> list[bytes]:
    stop, allow = _step(_RETURN, _STOP), _step(_RETURN, _ALLOW)
    if call.name == "ioctl":
        tests = [step for request in _CHANGING_REQUESTS for step in _when(_IF_EQUAL, request, stop)]
        return _step(_LOAD, _ARGUMENTS + 8) + tests + allow
    if call.name in ("newfstatat", "statx"):  # `fstat` is made this way, and is too frequent to stop at
        assert call.flags is not None
        return _step(_LOAD, _ARGUMENTS + 8 * call.flags) + _when(_IF_ANY_BIT, EMPTY_PATH, allow) + stop
    if call.name == "sendto":  # `send` is made this way, with an address of size 0
        return _step(_LOAD, _ARGUMENTS + 8 * 5) + _when(_IF_EQUAL, 0, allow) + stop
    return stop


def seccomp_filter(is_private: bool) -> list[bytes]:
    """Its BPF instructions."""
    absent = _step(_RETURN, _NO_SUCH_CALL)
    steps = _step(_LOAD, _ARCHITECTURE) + _step(_IF_EQUAL, _X86_64, 1, 0)
    steps += (absent if is_private else _step(_RETURN, _ALLOW)) + _step(_LOAD, _NUMBER)
    for number, call in (SYSCALLS if is_private else _ON_THE_REST).items():
        steps += _when(_IF_EQUAL, number, _decision(call))
    if is_private:
        steps += _when(_IF_AT_LEAST, _FIRST_UNKNOWN, absent)
        for number in _ABSENT:
            steps += _when(_IF_EQUAL, number, absent)
    return steps + _step(_RETURN, _ALLOW)
