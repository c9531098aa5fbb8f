"""A thread that tells the runner what a rank is doing while it reports nothing."""

import os
import sys
import threading
import time
import traceback
from collections import deque
from types import FrameType
from typing import Any, NoReturn

from progdiff.ir.authors import Author, author_of
from progdiff.worker import failures
from progdiff.worker.channel import Wait
from progdiff.worker.rank import Rank
from progdiff.worker.source_lines import line_of_frame

_LOOK_SECONDS = 0.25
#: How long the threads of a script that was stopped may write nothing, and how long a dead loader may be waited for.
_QUIET_SECONDS = 3


def _main_frame() -> FrameType | None:
    return sys._current_frames().get(threading.main_thread().ident or 0)


class Watchdog:
    def __init__(self, rank: Rank) -> None:
        self._rank, self._parent = rank, os.getppid()
        self._seen: Wait | None = None
        self._told: Wait | None = None
        self._stalled_since = self._last_write = 0.0
        self._place: object = None
        #: For the latest looks, whether the rank was at work in progdiff's own code.
        self._own_work: deque[bool] = deque(maxlen=4)
        self._log = os.dup(1)
        self._counters = os.open("/proc/self/io", os.O_RDONLY) if os.path.exists("/proc/self/io") else None
        self._written = self._printed = 0

    def start(self) -> None:
        plain_hook = threading.excepthook

        def remember(raised: Any) -> None:
            if not isinstance(raised.exc_value, SystemExit) and self._rank.thread_error is None:
                self._rank.thread_error = raised.exc_value
                self._rank.tell(thread_errors=[[self._rank.number, failures.with_line(raised.exc_value)]])
            plain_hook(raised)

        threading.excepthook = remember
        threading.Thread(target=self._watch, daemon=True).start()

    def _where(self, doing: str) -> str:
        line = line_of_frame(_main_frame())
        return f"{doing}, {self._rank.progress}" + (f", at {line}" if line else "")

    def _is_in_own_code(self) -> bool:
        """Whether the main thread is moving, and is nearer to progdiff's code than to the script's."""
        frame = _main_frame()
        place, self._place = self._place, frame and (id(frame), frame.f_lasti)
        if frame is None or place == self._place:
            return False
        authors = (author_of(found.f_code.co_filename) for found, _ in traceback.walk_stack(frame))
        return (
            next((author for author in authors if author not in (Author.LIBRARY, Author.PADDLE)), None)
            is Author.PROGDIFF
        )

    def _has_written(self) -> bool:
        """Saving is work. So is printing, while the script prepares its data; later it may only say that it waits."""
        printed = os.fstat(self._log).st_size
        total = int(os.pread(self._counters, 200, 0).split()[3]) if self._counters else printed
        written = total - printed - self._rank.events.bytes_written
        has_written = written > self._written or (printed > self._printed and not self._rank.has_stepped)
        self._written, self._printed = max(written, self._written), printed
        return has_written

    def _waits_for_a_dead_loader(self) -> bool:
        error, frame = self._rank.thread_error, _main_frame()
        is_loading = frame is not None and any(failures.is_loaders(found) for found, _ in traceback.walk_stack(frame))
        return error is not None and is_loading and failures.was_in_a_loader(error)

    def _look(self) -> None:
        rank, now = self._rank, time.monotonic()
        wait = rank.channel.wait if rank.has_peers else None
        self._own_work.append(wait is None and self._is_in_own_code())
        has_written, is_own = self._has_written(), sum(self._own_work) > len(self._own_work) / 2
        self._last_write = now if has_written or not rank.ending else self._last_write
        if now - rank.last_report > _LOOK_SECONDS and (has_written or is_own):
            rank.events.write("busy", is_own=not has_written)
        # A wait that ends at once, as nearly all do, costs no report.
        if wait and wait is self._seen and wait is not self._told:
            self._told = wait
            rank.on_standstill()
            rank.events.write("waiting", **vars(wait), where=self._where(wait.doing))
        elif not wait and self._stalled_since != rank.last_report < now - rank.task.timeout + 2 * _LOOK_SECONDS:
            self._stalled_since = rank.last_report
            rank.events.write("stalled", where=self._where("is busy"))
        self._seen = wait

    def _watch(self) -> NoReturn:
        rank = self._rank
        while True:
            time.sleep(_LOOK_SECONDS)
            if os.getppid() != self._parent:
                os._exit(1)
            with rank.reporting:
                self._look()
                now = time.monotonic()
                if rank.ending and now - self._last_write > _QUIET_SECONDS:
                    rank.conclude(**rank.ending)
                if rank.thread_error and now - rank.last_report > _QUIET_SECONDS and self._waits_for_a_dead_loader():
                    rank.fail(rank.thread_error)
