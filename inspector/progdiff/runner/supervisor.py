"""Follows the live ranks of one task until they have finished, failed or hung."""

import contextlib
import signal
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from progdiff.errors import ProgdiffError
from progdiff.runner import hangs
from progdiff.runner.processes import POLL_SECONDS, START_SECONDS, Outcome, Watcher, is_alive, last_words
from progdiff.runner.protocol import Event, EventReader, Task

#: After one rank fails, the others get this long to say why they did.
_SETTLE_SECONDS = 0.5
#: After its last step a script may evaluate, save or assert for this long.
_TAIL_SECONDS = 10
#: A rank that only says where it is makes no progress.
_STANDSTILL = ("waiting", "stalled", "facts")


def failure_of(reader: EventReader, log_of: Callable[[int], Path]) -> tuple[str, str] | None:
    """The status and reason of the first failure that a rank reported."""
    for event in reader.of_kind("failed")[:1]:
        message = event["message"]
        if event["outcome"] == "bad input":
            raise ProgdiffError(message)
        if event["outcome"] == "built, not run":
            return event["outcome"], message
        where = f" in {event['raised_in']}" if event["raised_in"] else ""
        if event["is_exit"]:
            said = f"; {last_words(log_of(event['rank']))}" if message.startswith("with status") else ""
            return event["outcome"], f"rank {event['rank']} exited{where} {message}{said}"
        return event["outcome"], f"rank {event['rank']} raised{where}: {message}"
    return None


class Supervisor:
    def __init__(self, task: Task, count: int, log_of: Callable[[int], Path]) -> None:
        """`count` ranks run on this machine."""
        self.task, self.count, self.log_of = task, count, log_of
        self.outcome = Outcome(EventReader(task.folder))
        self.processes: dict[int, psutil.Process] = {}
        self._latest: dict[int, Event] = {}
        self._last_news = time.monotonic()
        self._examined_at: float | None = None

    def follow(self, watcher: Watcher, starter_error: Callable[[], str | None]) -> None:
        """`starter_error` says what became of the process that starts the ranks, once it has ended."""
        while True:
            # Look at the processes first: whatever a dead one reported is then already on disk.
            dead = self._dead()
            error = starter_error()
            self._take(events := self.outcome.reader.poll())
            watcher(events)
            if self._is_over(dead | (self._latest.keys() - self.processes.keys()), error):
                return
            time.sleep(POLL_SECONDS)

    def _dead(self) -> set[int]:
        return {rank for rank, process in self.processes.items() if not is_alive(process)}

    def _take(self, events: list[Event]) -> None:
        for event in events:
            rank = event["rank"]
            if event["kind"] == "started" and len(self._latest) < self.count:  # later ones are from other nodes
                self._latest[rank] = event
                with contextlib.suppress(psutil.Error):
                    self.processes[rank] = psutil.Process(event["pid"])
            elif rank in self._latest and event["kind"] != "facts":
                self._latest[rank] = event
            if event["kind"] not in _STANDSTILL:
                self._last_news = time.monotonic()

    def _reached(self, kind: str) -> set[int]:
        return {event["rank"] for event in self.outcome.reader.of_kind(kind)}

    def _is_over(self, dead: set[int], starter_error: str | None) -> bool:
        if any(event["kind"] == "failed" for event in self._latest.values()):
            # It may have failed only for losing a peer, whose death is yet to be seen.
            time.sleep(_SETTLE_SECONDS)
            dead |= self._dead()
            self._take(self.outcome.reader.poll())
        kinds = {rank: event["kind"] for rank, event in self._latest.items()}
        has_started = len(kinds) == self.count
        if silent := sorted(rank for rank in dead if kinds[rank] not in ("finished", "failed")):
            return self._end("crashed", f"rank {silent[0]} was killed or died: {last_words(self.log_of(silent[0]))}")
        if "failed" in kinds.values():
            return self._end(*failure_of(self.outcome.reader, self.log_of) or ("crashed", "a rank failed"))
        if (has_started and set(kinds.values()) == {"finished"}) or "needs peers" in kinds.values():
            return True
        if hang := hangs.find_hang(self._latest, self.task.ranks):
            self.outcome.hang = hang
            start = "ranks meet in different collectives" if hang["kind"] == "mismatch" else "no rank can go on"
            return self._end("hung", f"{start}: {hangs.describe(hang)}")
        if starter_error:
            return self._end("crashed", starter_error)
        return self._is_out_of_time(has_started)

    def _is_out_of_time(self, has_started: bool) -> bool:
        now = time.monotonic()
        if self._examined_at is None and has_started and self._reached("examined") >= self._latest.keys():
            self._examined_at = now
        if self._examined_at is not None:
            if now - self._examined_at > _TAIL_SECONDS:
                self.outcome.notes.append(f"the script was stopped {_TAIL_SECONDS} s after its last step")
            return now - self._examined_at > _TAIL_SECONDS
        if now - self._last_news <= (self.task.timeout if has_started else max(self.task.timeout, START_SECONDS)):
            return False
        for process in self.processes.values():
            with contextlib.suppress(psutil.Error):
                process.send_signal(signal.SIGUSR1)
        time.sleep(_SETTLE_SECONDS)
        self._take(self.outcome.reader.poll())
        self.outcome.hang = hang = hangs.hang_of("timeout", self._latest)
        where = hangs.describe(hang)
        return self._end("hung", f"no progress for {self.task.timeout:g} s: {where}; each workerlog ends with a stack")

    def _end(self, status: str, reason: str) -> bool:
        examining, examined = self._reached("examining"), self._reached("examined")
        if examining and not examined >= self._latest.keys() and not self._failed_after(examined):
            # The script's steps are done. What went wrong in progdiff's extra ones is no fault of the job's.
            doing = self.outcome.reader.of_kind("examining")[-1]["doing"]
            self.outcome.notes.append(f"{doing} failed after training, and the run was ended: {reason}")
            self.outcome.hang = None
        else:
            self.outcome.status, self.outcome.reason = status, reason
        return True

    def _failed_after(self, examined: set[int]) -> bool:
        return any(event["rank"] in examined for event in self.outcome.reader.of_kind("failed")[:1])
