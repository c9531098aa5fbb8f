"""The process that follows the ranks of one start, and how a rank puts itself under it."""

import contextlib
import ctypes
import errno
import json
import os
import signal
import struct
import sys
import time
from pathlib import Path
from typing import Any, NoReturn

from progdiff.sandbox import tracee as ptracing
from progdiff.sandbox.holding import Holding
from progdiff.sandbox.redirection import Redirection
from progdiff.sandbox.syscalls import SYSCALLS, seccomp_filter
from progdiff.sandbox.tracee import Tracee, libc, ptrace
from progdiff.sandbox.view import View

#: A rank asks to be followed with this signal. It is queued, and says who sent it.
_JOIN = signal.SIGRTMIN
#: The guard must have these blocked from its start.
SIGNALS = {_JOIN, signal.SIGCHLD, signal.SIGTERM}

#: Mark system call stops; follow fork, vfork, clone and exec; stop for seccomp; and kill all when the guard ends.
_OPTIONS = 0x1 | 0x2 | 0x4 | 0x8 | 0x10 | 0x80 | 0x100000
_SECCOMP, _GROUP_STOP = 7, 128
_CALL_RETURNS = signal.SIGTRAP | 0x80
_ALL_THREADS = 0x40000000
_SET_SECCOMP, _FILTER, _NO_NEW_PRIVILEGES, _SET_PTRACER = 22, 2, 38, 0x59616D61


class Guard:
    def __init__(
        self,
        journal: str,
        store: str,
        scratch: str,
        hidden: list[str],
        store_port: int | None,
        first_held: int | None,
        start: Any,
    ) -> None:
        """With no `store`, files are written in place. The `journal` is in the ranks' work folder."""
        self._work, self._journal = Path(journal).parent, os.open(journal, os.O_WRONLY | os.O_APPEND)
        self._view = View(store, scratch, hidden, self._note_copying)
        if store and start:
            self._view.start_from(**start)
        holding = None if first_held is None else Holding(first_held, lambda call: self._record(held=[call]))
        self._redirection = Redirection(self._view, store_port, self._note_denial, holding)
        #: The threads whose calls were altered, until those return.
        self._altered: dict[int, Tracee] = {}

    def _record(self, **entry: Any) -> None:
        os.write(self._journal, json.dumps(entry).encode() + b"\n")

    def _note_copying(self) -> None:
        os.utime(self._journal)  # the runner takes this for progress

    def _note_denial(self, what: str) -> None:
        self._record(denied=[what])

    def _follow(self, process: int) -> None:
        with contextlib.suppress(OSError):  # the rank sees that it is not followed
            ptrace(ptracing.SEIZE, process, _OPTIONS)
        (self._work / f"joined.{process}").touch()

    def _on_call(self, thread: int) -> None:
        tracee = Tracee(thread)
        call = SYSCALLS[tracee.number]
        try:
            getattr(self._redirection, call.effect)(tracee, call)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise
            tracee.answer(-(error.errno or errno.EIO))
        if tracee.resume():
            self._altered[thread] = tracee

    def _on_stop(self, thread: int, status: int) -> None:
        event, number, altered = status >> 16, os.WSTOPSIG(status), self._altered.pop(thread, None)
        if event == _SECCOMP:
            self._on_call(thread)
        elif number == _CALL_RETURNS and altered:
            altered.finish()
            ptrace(ptracing.CONTINUE, thread)
        elif event == _GROUP_STOP and number != signal.SIGTRAP:
            ptrace(ptracing.LISTEN, thread)
        else:
            ptrace(ptracing.CONTINUE, thread, 0 if event else number)

    def _serve_stopped(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (stopped := os.waitpid(-1, _ALL_THREADS | os.WNOHANG))[0]:
                thread, status = stopped
                if os.WIFSTOPPED(status):
                    with contextlib.suppress(ProcessLookupError):  # it was killed meanwhile
                        self._on_stop(thread, status)
                else:
                    self._altered.pop(thread, None)

    def serve(self) -> NoReturn:
        """Until SIGTERM. Leaving kills every followed process."""
        try:
            while (received := signal.sigwaitinfo(SIGNALS)).si_signo != signal.SIGTERM:
                if received.si_signo == _JOIN:
                    self._follow(received.si_pid)
                self._serve_stopped()
            self._record(removed=self._view.removed(), origins=list(self._view.origins.items()))
        finally:
            for segment in self._view.shared_memory:
                Path(segment).unlink(missing_ok=True)
        os._exit(0)


def main(arguments: list[str]) -> NoReturn:
    """`guard SETTINGS`; or `guarded TASK COMMAND...`, which runs a command under that task's guard."""
    settings = json.loads(arguments[1])
    if arguments[0] == "guard":
        Guard(**settings).serve()
    if obstacle := join(settings["guard"], Path(settings["folder"], "work"), not settings["in_place"]):
        sys.exit(f"a shell script cannot be followed here: {obstacle}")
    os.execvp(arguments[2], arguments[2:])


def _prctl(option: int, *arguments: int) -> int:
    return int(libc.prctl(option, *map(ctypes.c_ulong, (*arguments, 0, 0, 0)[:4])))


def join(guard: int, work: Path, is_private: bool) -> str | None:
    """Put this process, which must have one thread, under the guard. If that cannot be done, say why."""
    _prctl(_SET_PTRACER, guard)  # only Yama asks for this, and without Yama it fails
    os.kill(guard, _JOIN)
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
