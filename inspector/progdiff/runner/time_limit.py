"""How long ranks may go without progress."""

import time

from progdiff.protocol.events import Event

#: Ranks that are saving, or are held up by progdiff's own work, get this many times the limit.
PATIENCE = 10
#: A rank that only says where it is makes no progress.
_STANDSTILL = ("waiting", "stalled", "facts")


class TimeLimit:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._last_progress = self._last_activity = time.monotonic()
        self._was_own_work = False

    def see(self, event: Event) -> None:
        if event["kind"] == "busy":
            self._last_activity, self._was_own_work = time.monotonic(), event["is_own"]
        elif event["kind"] not in _STANDSTILL:
            self._last_progress = self._last_activity = time.monotonic()
            self._was_own_work = False

    @property
    def waited(self) -> float:
        return time.monotonic() - self._last_progress

    @property
    def _is_active(self) -> bool:
        return time.monotonic() - self._last_activity <= self.seconds

    @property
    def is_over(self) -> bool:
        return not self._is_active or self.waited > PATIENCE * self.seconds

    @property
    def is_own_fault(self) -> bool:
        return self._is_active and self._was_own_work
