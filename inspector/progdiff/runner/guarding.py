"""Starts the guard that keeps a script inside its run, and reads its journal."""

import json
import os
import platform
import secrets
import signal
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

from progdiff.errors import OwnFailure, ProgdiffError, StartsLauncher
from progdiff.protocol.lifetime import end_with_parent
from progdiff.protocol.task import Task, work_folder
from progdiff.runner.downloads import keep_downloads
from progdiff.runner.environment import BOOT
from progdiff.runner.processes import last_words
from progdiff.sandbox.settings import GuardSettings, python_settings

_LOG = "guard.log"
_CAN_GUARD = (sys.platform, platform.machine()) == ("linux", "x86_64")


class Guard:
    """For one task. Ending it ends every process that the task's ranks started, however those detached themselves."""

    def __init__(self, task: Task, hidden: list[str]) -> None:
        self._work, self._process = work_folder(task.folder), None
        #: The entries of each kind. They come through a pipe, since some hold a command's secrets.
        self.journal: defaultdict[str, list[Any]] = defaultdict(list)
        self._unread = b""
        if task.has_private_files and not _CAN_GUARD:
            raise ProgdiffError(
                "a script's writes can be kept from your files only on Linux on x86-64. With --in-place it writes them "
                "for real, so use that in a copy of the project"
            )
        if _CAN_GUARD and (task.runs_users_code or not task.is_alone):
            self._process = self._start(task, hidden)

    def _start(self, task: Task, hidden: list[str]) -> "subprocess.Popen[bytes]":
        from progdiff.sandbox.guard import SIGNALS

        def prepare() -> None:
            signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
            end_with_parent(signal.SIGTERM)

        settings = GuardSettings(
            work=str(self._work),
            scratch=os.path.dirname(task.folder),
            has_private_files=task.has_private_files,
            earlier=task.files_from and str(work_folder(task.files_from)),
            hidden=hidden,
            store_port=task.store_port,
            python=python_settings(task),
            job_number=task.job_number,
            salt=task.salt,
        )
        with (self._work / _LOG).open("wb") as log:
            process = subprocess.Popen(
                [sys.executable, "-I", "-S", BOOT, "guard", json.dumps(settings)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
                start_new_session=True,
                preexec_fn=prepare,
            )
        assert process.stdout is not None
        os.set_blocking(process.stdout.fileno(), False)
        return process

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def _take(self, said: bytes | None) -> None:
        *lines, self._unread = (self._unread + (said or b"")).split(b"\n")
        for line in lines:
            for kind, entry in json.loads(line).items():
                self.journal[kind].append(entry)

    def check(self) -> None:
        """To be called often, since the guard waits while its journal is unread."""
        if self._process and self._process.stdout:
            self._take(self._process.stdout.read())
            if self.journal.get("launchers"):
                raise StartsLauncher("a rank starts Paddle's launcher again; give the command of that launcher")
            if self._process.poll() is not None:
                raise OwnFailure(f"its guard of the user's files was killed or died: {last_words(self._work / _LOG)}")

    def is_copying(self) -> bool:
        """Whether it has been at work on a file that the script is changing, since this was last asked."""
        return bool(self.journal.pop("copying", None))

    def close(self) -> None:
        if self._process and self._process.returncode is None:
            self._process.terminate()
            try:
                self._take(self._process.communicate(timeout=30)[0])
            except subprocess.TimeoutExpired:  # it is copying a large file
                self._process.kill()
                self._process.communicate()


@contextmanager
def guarded(task: Task, hidden: list[str]) -> Iterator[tuple[Task, Guard]]:
    """The task as its ranks are to get it. No folder's listing shows them the `hidden` paths."""
    task = replace(task, channel=f"progdiff-{secrets.token_hex(8)}", password=secrets.token_hex(16))
    with closing(Guard(task, hidden)) as guard:
        yield replace(task, guard=guard.pid), guard
    keep_downloads(task)
