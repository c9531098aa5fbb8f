"""Starting this machine's CPU ranks with one import of Paddle."""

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

from progdiff.errors import ProgdiffError
from progdiff.runner.environment import BOOT, Environment
from progdiff.runner.processes import (
    POLL_SECONDS,
    START_SECONDS,
    Outcome,
    Watcher,
    descendants,
    end_all,
    end_tree,
    last_words,
)
from progdiff.runner.protocol import EventReader, Task, free_port
from progdiff.runner.supervisor import Supervisor, failure_of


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
        self._log.seek(0)
        said = self._log.read().decode(errors="replace").strip().splitlines() or ["it printed nothing"]
        raise ProgdiffError(f"{python}: Paddle could not be started: {said[-1]}")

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

    def run_together(self, task: Task, watcher: Watcher) -> Outcome:
        """Run all ranks of a task at once."""
        task = replace(task, extra=task.extra | {"master": f"127.0.0.1:{free_port('127.0.0.1')}"})
        server = self._request([replace(task, rank=rank) for rank in range(task.ranks)], watcher)
        supervisor = Supervisor(task, task.ranks, partial(_log_of, task))
        try:
            supervisor.follow(watcher, lambda: None if server.poll() is None else "the process that forks ranks died")
        finally:
            end_all(descendants(server.pid))
            # After a refusal too, or the next request would take this reply for its own.
            self._reply(lambda: end_all(descendants(server.pid)))
        return supervisor.outcome

    def run_alone(self, groups: list[list[Task]], watcher: Watcher) -> list[Outcome]:
        """Run ranks that need no peers, a few at a time. The tasks of a group share a folder, and have one outcome."""
        outcomes = [Outcome(EventReader(tasks[0].folder)) for tasks in groups]

        def watch() -> None:
            watcher([event for outcome in outcomes for event in outcome.reader.poll()])

        self._request([replace(task, is_alone=True) for tasks in groups for task in tasks], watcher)
        codes = iter(json.loads(self._reply(watch)))
        watch()
        for tasks, outcome in zip(groups, outcomes):
            dead = [(task, code) for task, code in zip(tasks, codes) if code]
            if failure := failure_of(outcome.reader, partial(_log_of, tasks[0])):
                outcome.status, outcome.reason = failure
            elif dead:
                task, code = dead[0]
                if code == -signal.SIGALRM:
                    outcome.status, outcome.reason = "hung", f"rank {task.rank} made no progress for {task.timeout:g} s"
                else:
                    said = last_words(_log_of(task, task.rank or 0))
                    outcome.status, outcome.reason = (
                        "build failed",
                        f"rank {task.rank} ended with status {code}: {said}",
                    )
        return outcomes
