"""The process that follows the ranks of one start. It prints its journal, a line of JSON for each entry."""

import contextlib
import errno
import json
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from progdiff.sandbox import signals
from progdiff.sandbox import tracee as ptracing
from progdiff.sandbox.joining import JOIN, NOBODY, join
from progdiff.sandbox.lookup import Lookup
from progdiff.sandbox.pythons import Pythons
from progdiff.sandbox.redirection import Redirection
from progdiff.sandbox.settings import GuardSettings, PythonSettings
from progdiff.sandbox.sockets import Sockets
from progdiff.sandbox.syscalls import SYSCALLS, Syscall
from progdiff.sandbox.tracee import WORKING_FOLDER, Errand, Tracee, ptrace
from progdiff.sandbox.view import View

#: The guard must have these blocked from its start.
SIGNALS = {JOIN, signal.SIGCHLD, signal.SIGTERM}

#: Mark system call stops; follow fork, vfork, clone and exec; stop for seccomp; and kill all when the guard ends.
_OPTIONS = 0x1 | 0x2 | 0x4 | 0x8 | 0x10 | 0x80 | 0x100000
_SECCOMP, _GROUP_STOP = 7, 128
_CALL_RETURNS = signal.SIGTRAP | 0x80
_ALL_THREADS = 0x40000000


def _journal(**entry: Any) -> None:
    with contextlib.suppress(BrokenPipeError):  # the runner was killed, and a SIGTERM is on its way
        print(json.dumps(entry), flush=True)


class Guard:
    def __init__(self, settings: GuardSettings) -> None:
        self._settings = settings
        self._view = view = View(
            settings.work, settings.scratch, settings.earlier, settings.hidden, lambda: _journal(copying=True)
        )
        self._lookup, on_look = Lookup(view), None
        if settings.salt:
            from progdiff.sandbox.looks import Looks

            on_look = Looks(settings, view, _journal).note
        self._files = Redirection(view, self._lookup, _journal, on_look)
        self._sockets = Sockets(settings, view, self._lookup, _journal)
        self._pythons = Pythons(settings, view, _journal)
        parts = (self._files, self._sockets, self)
        self._effects: dict[int, Callable[[Tracee, Syscall], None]] = {
            number: next(getattr(part, call.effect) for part in parts if hasattr(part, call.effect))
            for number, call in SYSCALLS.items()
        }
        #: The threads whose calls were altered, until those return.
        self._altered: dict[int, Tracee] = {}
        #: The threads that are on an errand, with the result of its last call.
        self._errands: dict[int, tuple[Errand, Any]] = {}

    def execute(self, tracee: Tracee, call: Syscall) -> None:
        real = self._view.real(self._lookup.find(tracee, tracee.text(0), WORKING_FOLDER, True).path)
        directory = self._view.path_of(tracee.open_file(WORKING_FOLDER))
        self._pythons.see_start(tracee, os.path.join(directory, tracee.text(0)), real, directory)
        self._files.read(tracee, call)

    def signal(self, tracee: Tracee, call: Syscall) -> None:
        if call.name == "kill" and tracee.integer(0) == NOBODY:
            tracee.answer(int(self._hear(tracee, *json.loads(tracee.text_at(tracee.arguments[2])))))
        else:
            signals.send(tracee, call, _journal)

    def _hear(self, tracee: Tracee, subject: str, *details: Any) -> bool:
        """What a Python says through `tell_guard`."""
        if subject == "is own server":
            return self._sockets.is_own_server(*details)
        if subject == "only reads":
            self._sockets.vouched_for.add(tracee.thread)
        elif subject == "answered":
            _journal(answered=details[0])
        elif subject == "nodes":
            self._sockets.admit(*details)
        elif subject == "is the job":
            self._pythons.hold_as_the_job(tracee)
        return True

    def _follow(self, process: int) -> None:
        with contextlib.suppress(OSError):  # the rank sees that it is not followed
            ptrace(ptracing.SEIZE, process, _OPTIONS)
        Path(self._settings.work, f"joined.{process}").touch()

    def _goes_on_an_errand(self, tracee: Tracee, errand: Errand, result: Any) -> bool:
        try:
            number, arguments = errand.send(result)
        except (StopIteration, FileNotFoundError):  # or another thread has closed the file
            return False
        tracee.errand = errand
        tracee.call_instead(number, *arguments)
        return True

    def _on_call(self, thread: int) -> None:
        tracee = Tracee(thread)
        if not (thread in self._errands and self._goes_on_an_errand(tracee, *self._errands.pop(thread))):
            try:
                self._effects[tracee.number](tracee, SYSCALLS[tracee.number])
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT):
                    raise
                tracee.answer(-(error.errno or errno.EIO))
            if (errand := tracee.errand) and not self._goes_on_an_errand(tracee, errand, None):
                tracee.errand = None
        if not tracee.is_held and tracee.resume():
            self._altered[thread] = tracee

    def _on_stop(self, thread: int, status: int) -> None:
        event, number, altered = status >> 16, os.WSTOPSIG(status), self._altered.pop(thread, None)
        if event == _SECCOMP:
            self._on_call(thread)
        elif number == _CALL_RETURNS and altered:
            result = altered.finish()
            if altered.errand:
                self._errands[thread] = altered.errand, result
            ptrace(ptracing.CONTINUE, thread)
        elif event == _GROUP_STOP and number != signal.SIGTRAP:
            ptrace(ptracing.LISTEN, thread)
        else:
            ptrace(ptracing.CONTINUE, thread, 0 if event else number)

    def _serve_stopped(self) -> None:
        try:
            while (stopped := os.waitpid(-1, _ALL_THREADS | os.WNOHANG))[0]:
                thread, status = stopped
                if os.WIFSTOPPED(status):
                    with contextlib.suppress(ProcessLookupError):  # it was killed meanwhile
                        self._on_stop(thread, status)
                else:
                    self._altered.pop(thread, None)
                    self._errands.pop(thread, None)
                    self._pythons.see_end(thread)
        except ChildProcessError:
            _journal(all_have_ended=True)

    def serve(self) -> NoReturn:
        """Until SIGTERM. Leaving kills every followed process."""
        try:
            while (received := signal.sigwaitinfo(SIGNALS)).si_signo != signal.SIGTERM:
                if received.si_signo == JOIN:
                    self._follow(received.si_pid)
                self._serve_stopped()
            for path in self._view.removed():
                _journal(removed=path)
            self._view.end()
        finally:
            for segment in self._view.shared_memory:
                Path(segment).unlink(missing_ok=True)
        os._exit(0)


def main(arguments: list[str]) -> NoReturn:
    """`guard SETTINGS`; or `guarded JOINING COMMAND...`, which runs a command under a guard."""
    if arguments[0] == "guard":
        settings = GuardSettings(*json.loads(arguments[1]))
        Guard(settings._replace(python=PythonSettings(*settings.python))).serve()
    guard, work, is_private = json.loads(arguments[1])
    if obstacle := join(guard, Path(work), is_private):
        sys.exit(f"a shell script cannot be followed here: {obstacle}")
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and a shell's commands must not
        signal.signal(number, signal.SIG_DFL)
    os.execvp(arguments[2], arguments[2:])
