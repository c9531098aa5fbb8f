"""Starting this machine's CPU ranks with one import of Paddle."""

import contextlib
import json
import select
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import psutil

from progdiff.errors import OwnFailure, ProgdiffError
from progdiff.protocol.events import Event, EventReader
from progdiff.protocol.task import Task
from progdiff.runner.environment import BOOT, Environment
from progdiff.runner.guarding import Guard
from progdiff.runner.processes import (
    POLL_SECONDS,
    START_SECONDS,
    Outcome,
    Watcher,
    check_disk,
    descendants,
    end_all,
    end_tree,
    is_alive,
    last_words,
)
from progdiff.runner.supervisor import Supervisor, failure_of, out_of_time
from progdiff.runner.time_limit import TimeLimit


def _log_of(task: Task, rank: int) -> Path:
    return Path(task.folder) / f"workerlog.{rank}"


class ForkServer:
    """One process that imports Paddle when it is first needed, and forks for each rank."""

    def __init__(self, environment: Environment, mode: str) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  closed with the server
        self._environment, self._mode = environment, mode
        self._started: subprocess.Popen[bytes] | None = None

    def close(self) -> None:
        if self._started:
            end_tree(self._started)
            for stream in filter(None, (self._started.stdin, self._started.stdout)):
                stream.close()
        self._log.close()

    def _reply(self, watch: Callable[[], None], seconds: float = float("inf")) -> bytes:
        assert self._started is not None and self._started.stdout is not None
        deadline, python = time.monotonic() + seconds, self._environment.python
        while not select.select([self._started.stdout], [], [], POLL_SECONDS)[0]:
            watch()
            if time.monotonic() > deadline:
                raise ProgdiffError(f"{python}: importing Paddle took more than {seconds:.0f} s")
        if reply := self._started.stdout.readline():
            return reply
        if self._started.wait() == -signal.SIGKILL or seconds == float("inf"):
            self._check_alive()
        self._log.seek(0)
        said = self._log.read().decode(errors="replace").strip().splitlines() or ["it printed nothing"]
        raise ProgdiffError(f"{python}: Paddle could not be started: {said[-1]}")

    def _check_alive(self) -> None:
        """The ranks end with it."""
        if self._started and (status := self._started.poll()) is not None:
            self._started = None
            how = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
            raise OwnFailure(f"the process that forks its ranks {how}")

    def _request(self, tasks: list[Task], watcher: Watcher) -> "subprocess.Popen[bytes]":
        if self._started is None:
            self._started = subprocess.Popen(
                [self._environment.python, BOOT, "serve"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env=self._environment.variables(self._mode, "cpu"),
                start_new_session=True,
                bufsize=0,
            )
            self._reply(lambda: watcher([]), START_SECONDS)
        assert self._started.stdin is not None
        request = json.dumps([asdict(task) for task in tasks]).encode() + b"\n"
        while request:
            request = request[self._started.stdin.write(request) or 0 :]
        return self._started

    def _end_ranks(self, server: "subprocess.Popen[bytes]") -> None:
        """After a refusal too, or the next request would take this one's reply for its own."""
        if self._started:
            end_all(descendants(server.pid))
            self._reply(lambda: end_all(descendants(server.pid)))

    def run_together(self, task: Task, guard: Guard, watcher: Watcher) -> Outcome:
        """Run all ranks of a task at once."""
        server = self._request([replace(task, rank=rank) for rank in range(task.ranks)], watcher)
        supervisor = Supervisor(task, guard, task.ranks, partial(_log_of, task))
        try:
            supervisor.follow(watcher, self._check_alive)
        finally:
            self._end_ranks(server)
        return supervisor.outcome

    def run_alone(self, groups: list[list[Task]], guards: list[Guard], watcher: Watcher) -> list[Outcome]:
        """Run ranks that need no peers, a few at a time. The tasks of a group share a folder, and have one outcome."""
        followed = [_LoneRanks(tasks, guard) for tasks, guard in zip(groups, guards)]

        def watch() -> None:
            watcher([event for ranks in followed for event in ranks.look()])

        self._request([task for tasks in groups for task in tasks], watcher)
        codes = iter(json.loads(self._reply(watch)))
        watch()
        return [ranks.outcome([next(codes) for _ in ranks.tasks]) for ranks in followed]


class _LoneRanks:
    """The ranks of one task that run without each other. Each has a time limit of its own."""

    def __init__(self, tasks: list[Task], guard: Guard) -> None:
        self.tasks, self._guard, self._reader = tasks, guard, EventReader(tasks[0].folder)
        self._running: dict[int, tuple[psutil.Process, TimeLimit]] = {}
        self._late: tuple[int, TimeLimit] | None = None

    def look(self) -> list[Event]:
        self._guard.check()
        events, is_copying = self._reader.poll(), self._guard.is_copying()
        for event in events:
            if event["kind"] == "started":
                with contextlib.suppress(psutil.Error):
                    self._running[event["rank"]] = psutil.Process(event["pid"]), TimeLimit(self.tasks[0].timeout)
            elif event["rank"] in self._running:
                self._running[event["rank"]][1].see(event)
        if self.tasks[0].is_one_card and self._reader.of_kind("failed"):  # the other copies would wait for it
            end_all([process for process, _ in self._running.values()])
        for rank, (process, limit) in list(self._running.items()):
            if is_copying:
                limit.see({"kind": "progress"})
            if limit.is_over:
                del self._running[rank]
                self._late = self._late or ((rank, limit) if is_alive(process) else None)
                end_all([process])
        return events

    def outcome(self, codes: list[int]) -> Outcome:
        outcome, log_of = Outcome(self._reader), partial(_log_of, self.tasks[0])
        dead = [(task.rank or 0, code) for task, code in zip(self.tasks, codes) if code]
        if dead:
            check_disk(self.tasks[0].folder)
        if failure := failure_of(self._reader, log_of):
            outcome.status, outcome.reason = failure
        elif self._late:
            outcome.status, outcome.reason = "hung", f"{out_of_time(self._late[1])} on rank {self._late[0]}"
        elif dead:
            rank, code = dead[0]
            outcome.status = "build failed"
            outcome.reason = f"rank {rank} ended with status {code}: {last_words(log_of(rank))}"
        return outcome
