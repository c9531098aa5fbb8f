"""One rank's identity, and how it reports and ends."""

import contextlib
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from progdiff.protocol.events import EventWriter
from progdiff.protocol.task import Task, write_whole
from progdiff.recording.recording import plain_fields
from progdiff.recording.records import Facts, Record
from progdiff.worker import failures, shutdown
from progdiff.worker.source_lines import without_own_frames

if TYPE_CHECKING:
    from progdiff.worker.channel import Channel


class Rank:
    #: Only a rank that has peers has one.
    channel: "Channel"

    def __init__(self, task: Task) -> None:
        self.task, self._process = task, os.getpid()
        self.number = int(os.environ.get("PADDLE_TRAINER_ID", "0"))
        self.local_number = int(os.environ.get("PADDLE_LOCAL_RANK", "0"))
        self.is_on_one_machine = int(os.environ.get("PADDLE_LOCAL_SIZE", task.ranks)) == task.ranks
        self.is_built = self.has_stepped = False
        #: How far training has come, as in "in step 3".
        self.progress = "before its first step"
        #: Whether half precision is emulated, so that time and memory mean nothing.
        self.emulated = False
        #: Called, from another thread, before a long wait is reported.
        self.on_standstill: Callable[[], None] = lambda: None
        #: Called once the script and its exit handlers are over.
        self.on_finish: Callable[[], None] = lambda: None
        #: What killed a thread of the script's, or of its data loader's.
        self.thread_error: BaseException | None = None
        #: The last report to make, while a script that was stopped is shutting down.
        self.ending: dict[str, Any] | None = None
        self.events = EventWriter(task.folder, self.number)
        self.reporting, self.last_report = threading.RLock(), time.monotonic()

    @property
    def has_peers(self) -> bool:
        return self.task.ranks > 1 and not self.task.is_alone

    @property
    def is_forked(self) -> bool:
        """Whether this is a child that the script has forked, which is no rank."""
        return os.getpid() != self._process

    def report(self, kind: str, **details: Any) -> None:
        if not self.is_forked:
            with self.reporting:
                self.last_report = time.monotonic()
                self.events.write(kind, **details)

    def report_progress(self) -> None:
        if time.monotonic() - self.last_report > min(1, self.task.timeout / 4):
            self.report("progress")

    def record(self, record: Record) -> None:
        self.report(record.kind, **plain_fields(record))

    def tell(self, **facts: Any) -> None:
        """Fields of `Facts`. They are sent at once, so that they outlive a crash."""
        if not self.is_forked:
            self.events.write(Facts.kind, **plain_fields(Facts(**facts)))

    def note_emulation(self) -> None:
        self.emulated = True
        self.tell(emulated=["half precision"])

    def report_built(self) -> None:
        if not self.is_built:
            self.is_built = True
            self.report("built")

    def write(self, stem: str, content: str | bytes) -> None:
        write_whole(Path(self.task.folder) / f"{stem}.{self.number}", content)

    def finish(self, where: str, was_stopped: bool = True) -> NoReturn:
        """End as Python would. The threads of a script that was stopped may wait for it for ever, so the watchdog
        gives up on them once they write nothing."""
        self.ending = {"where": where} if was_stopped else None
        shutdown.run_exit_handlers()
        self.conclude(where)

    def conclude(self, where: str) -> NoReturn:
        with self.reporting:
            self.ending = None
            shutdown.flush_open_files()
        self.on_finish()
        self.leave("finished", where=where)

    def leave(self, kind: str, **details: Any) -> NoReturn:
        """Never through an exception: the script may catch them all, and Paddle's teardown can wait for ever."""
        self.reporting.acquire()  # this stays the last report
        shutdown.flush_open_files()
        self.report(kind, sent=self.channel.sent if hasattr(self, "channel") else {}, **details)
        is_needed = not (self.task.is_alone or self.task.hollow_kernels or self.is_forked)
        while is_needed:  # its peers may still need it; the runner ends it
            time.sleep(1)
        os._exit(int(kind == "failed"))

    def fail(self, error: BaseException) -> NoReturn:
        raised = error
        if self.thread_error and failures.only_echoes_a_loader(error):
            error = self.thread_error
        outcome, message = failures.classify(error, self.is_built, self.task.device == "cpu")
        if not isinstance(raised, SystemExit):
            is_shown_whole = outcome == "own failure" or os.environ.get("PROGDIFF_DEBUG")
            trace = raised.__traceback__ if is_shown_whole else without_own_frames(raised.__traceback__)
            with contextlib.suppress(OSError, ValueError):  # the disk may be full, or the script has closed it
                traceback.print_exception(type(raised), raised, trace, file=sys.__stderr__)
        self.leave(
            "failed",
            outcome=outcome,
            message=message,
            raised_in=failures.raised_in(error),
            is_exit=isinstance(error, SystemExit),
            in_thread=error is self.thread_error,
        )
