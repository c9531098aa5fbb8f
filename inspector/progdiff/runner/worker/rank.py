"""One rank's identity, its time limit, and how it reports."""

import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from progdiff.ir.run import OpPlace
from progdiff.runner.protocol import Task, append_event, work_folder, write_whole
from progdiff.runner.worker import failures
from progdiff.runner.worker.source_lines import line_of_frame

#: A rank outlives the runner's own limit by this long, so that the runner can say where it hung.
_GRACE_SECONDS = 20
_IMPORT_SECONDS = 300
_LOOK_SECONDS = 0.25


@dataclass
class Wait:
    """The `number`th meeting of a group of ranks."""

    group: str
    number: int
    members: list[int]
    #: What the rank is doing, as in "waits in an all-reduce".
    doing: str
    op: OpPlace | None = None
    is_mismatched: bool = False


class Rank:
    def __init__(self, task: Task) -> None:
        self.task = task
        self.number = int(os.environ.get("PADDLE_TRAINER_ID", "0"))
        self.is_built = False
        #: How far training has come, as in "in step 3".
        self.progress = "before its first step"
        #: Whether half precision is emulated, so that time and memory mean nothing.
        self.emulated = False
        self.wait: Wait | None = None
        self.arrivals: Counter[str] = Counter()
        #: Called, from another thread, before a long wait is reported.
        self.on_standstill: Callable[[], None] = lambda: None
        self._reporting, self._last_report = threading.Lock(), time.time()
        signal.alarm(_IMPORT_SECONDS)

    @property
    def has_peers(self) -> bool:
        return self.task.ranks > 1 and not self.task.is_alone

    def _extend_time_limit(self) -> None:
        # SIGALRM's default action ends the process even while it waits inside a collective.
        signal.alarm(int(self.task.timeout) + 1 + _GRACE_SECONDS * (not self.task.is_alone))
        self._last_report = time.time()

    def report(self, kind: str, **details: Any) -> None:
        with self._reporting:
            self._extend_time_limit()
            append_event(self.task.folder, self.number, kind, **details)

    def report_progress(self) -> None:
        if time.time() - self._last_report > min(1, self.task.timeout / 4):
            self.report("progress")

    def tell(self, **facts: Any) -> None:
        """Facts for the run's record. They are sent at once, so that they outlive a crash."""
        append_event(self.task.folder, self.number, "facts", **facts)

    def note_emulation(self) -> None:
        self.emulated = True
        self.tell(emulated=["half precision"])

    def report_built(self) -> None:
        if not self.is_built:
            self.is_built = True
            self.report("built")

    def write(self, stem: str, content: str | bytes) -> None:
        write_whole(Path(self.task.folder) / f"{stem}.{self.number}", content)

    def _where(self, doing: str) -> str:
        line = line_of_frame(sys._current_frames().get(threading.main_thread().ident or 0))
        return f"{doing}, {self.progress}" + f", at {line}" * bool(line)

    def report_standstills(self) -> NoReturn:
        """For a thread of its own. Waits that end at once, as nearly all do, cost no report."""
        seen = told = None
        stalled_since = 0.0
        while True:
            time.sleep(_LOOK_SECONDS)
            with self._reporting:
                wait, folder = self.wait, self.task.folder
                if wait and wait is seen and wait is not told:
                    self.on_standstill()
                    told, details = wait, {"where": self._where(wait.doing), "arrivals": self.arrivals}
                    append_event(folder, self.number, "waiting", **vars(wait), **details)
                elif wait and wait is told:
                    if max(path.stat().st_mtime for path in work_folder(folder).glob("events.*")) > self._last_report:
                        self._extend_time_limit()  # the ranks that it waits for are at work
                elif stalled_since != self._last_report < time.time() - self.task.timeout + 2 * _LOOK_SECONDS:
                    stalled_since = self._last_report
                    append_event(folder, self.number, "stalled", where=self._where("is busy"))
                seen = wait

    def leave(self, kind: str, **details: Any) -> NoReturn:
        """Never through an exception: the script may catch them all, and Paddle's teardown can wait for ever."""
        sys.stdout.flush()
        sys.stderr.flush()
        self.report(kind, arrivals=self.arrivals, **details)
        self._reporting.acquire()  # this stays the last report
        for child in multiprocessing.active_children():  # a script's data loaders
            child.kill()
        while not self.task.is_alone:  # peers may still need its store; the runner ends it, or else the time limit
            time.sleep(1)
        os._exit(int(kind == "failed"))

    def fail(self, error: BaseException) -> NoReturn:
        if not isinstance(error, SystemExit):
            traceback.print_exception(error)
        outcome, message = failures.classify(error, self.is_built, self.task.device == "cpu")
        self.leave(
            "failed",
            outcome=outcome,
            message=message,
            raised_in=failures.raised_in(error),
            is_exit=isinstance(error, SystemExit),
        )
