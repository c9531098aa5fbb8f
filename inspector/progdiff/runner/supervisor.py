"""Follows the live ranks of one task until they have finished, failed or hung."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from progdiff.errors import OwnFailure, ProgdiffError, Refusal
from progdiff.protocol.events import Event, EventReader
from progdiff.protocol.task import STACK_SIGNAL, Task
from progdiff.runner import hangs
from progdiff.runner.guarding import Guard
from progdiff.runner.processes import (
    POLL_SECONDS,
    START_SECONDS,
    Outcome,
    Watcher,
    check_disk,
    is_alive,
    last_words,
)
from progdiff.runner.time_limit import TimeLimit

#: After one rank fails, the others get this long to say why they did.
_SETTLE_SECONDS = 0.5


def failure_of(reader: EventReader, log_of: Callable[[int], Path]) -> tuple[str, str] | None:
    """The status and reason of the first failure that a rank reported."""
    for event in reader.of_kind("failed")[:1]:
        message = event["message"]
        if event["outcome"] == "bad input":
            raise ProgdiffError(message)
        if event["outcome"] == "refused":
            raise Refusal(message)
        if event["outcome"] == "own failure":
            raise OwnFailure(f"on rank {event['rank']}, {message}")
        if event["outcome"] == "built, not run":
            return event["outcome"], message
        where = f" in {event['raised_in']}" if event["raised_in"] else ""
        if event["is_exit"]:
            said = f"; {last_words(log_of(event['rank']))}" if message.startswith("with status") else ""
            return event["outcome"], f"rank {event['rank']} exited{where} {message}{said}"
        who = f"the data loader of rank {event['rank']}" if event["in_thread"] else f"rank {event['rank']}"
        return event["outcome"], f"{who} raised{where}: {message}"
    return None


def out_of_time(limit: TimeLimit) -> str:
    if limit.is_own_fault:
        raise OwnFailure(f"watching the script took {limit.waited:.0f} s for one step; raise --timeout")
    return f"no progress for {limit.seconds if limit.waited < 2 * limit.seconds else round(limit.waited):g} s"


class Supervisor:
    def __init__(self, task: Task, guard: Guard, count: int, log_of: Callable[[int], Path]) -> None:
        """`count` ranks run on this machine."""
        self.task, self.guard, self.count, self.log_of = task, guard, count, log_of
        self.outcome = Outcome(EventReader(task.folder))
        self.processes: dict[int, psutil.Process] = {}
        self._latest: dict[int, Event] = {}
        self._limit = TimeLimit(task.timeout)

    def follow(self, watcher: Watcher, starter_error: Callable[[], str | None]) -> None:
        """`starter_error` says what became of the process that starts the ranks, once it has ended."""
        while True:
            # Look at the processes first: whatever a dead one reported is then already on disk.
            dead = self._dead()
            error = starter_error()
            self._take(events := self.outcome.reader.poll())
            watcher(events)
            dead |= self._latest.keys() - self.processes.keys()
            if dead or any(event["kind"] == "failed" for event in self._latest.values()):
                # It may have failed only for losing a peer or its starter, whose death is yet to be seen.
                time.sleep(_SETTLE_SECONDS)
                dead, error = dead | self._dead(), starter_error()
                self._take(self.outcome.reader.poll())
            self.guard.check()
            if self._is_over(dead, error):
                return
            time.sleep(POLL_SECONDS)

    def _dead(self) -> set[int]:
        return {rank for rank, process in self.processes.items() if not is_alive(process)}

    def _take(self, events: list[Event]) -> None:
        if self.guard.is_copying():
            self._limit.see({"kind": "progress"})
        for event in events:
            rank = event["rank"]
            if event["kind"] == "started" and len(self._latest) < self.count:  # later ones are from other nodes
                self._latest[rank] = event
                with contextlib.suppress(psutil.Error):
                    self.processes[rank] = psutil.Process(event["pid"])
            elif rank in self._latest and event["kind"] not in ("facts", "busy"):
                self._latest[rank] = event
            self._limit.see(event)

    def _reached(self, kind: str) -> set[int]:
        return {event["rank"] for event in self.outcome.reader.of_kind(kind)}

    def _is_over(self, dead: set[int], starter_error: str | None) -> bool:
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
        if self._limit.is_over and (has_started or self._limit.waited > START_SECONDS):
            return self._time_out()
        return False

    def _time_out(self) -> bool:
        waited = out_of_time(self._limit)
        for process in self.processes.values():
            with contextlib.suppress(psutil.Error):
                process.send_signal(STACK_SIGNAL)
        time.sleep(_SETTLE_SECONDS)
        self._take(self.outcome.reader.poll())
        for rank, event in self._latest.items():
            # A rank that holds Python's lock in a call to C cannot say where it is.
            if "where" not in event and (place := hangs.line_in_stack(self.log_of(rank))):
                self._latest[rank] = event | {"where": f"is busy, at {place}"}
        self.outcome.hang = hang = hangs.hang_of("timeout", self._latest)
        return self._end("hung", f"{waited}: {hangs.describe(hang)}; each workerlog ends with a stack")

    def _end(self, status: str, reason: str) -> bool:
        check_disk(self.task.folder)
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
