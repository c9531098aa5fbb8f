"""Building many programs with one import of Paddle."""

import json
import select
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from progdiff.errors import ProgdiffError
from progdiff.runner.environment import BOOT, Environment
from progdiff.runner.processes import (
    POLL_SECONDS,
    START_SECONDS,
    Outcome,
    Watcher,
    end_tree,
    failure_of,
    last_words,
)
from progdiff.runner.protocol import EventReader, Task


class ForkServer:
    """One process that has imported Paddle, and forks for each build."""

    def __init__(self, environment: Environment, mode: str) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  closed with the server
        self._python, self._is_ready = environment.python, False
        self._process = subprocess.Popen(
            [environment.python, BOOT, "serve"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=environment.variables(mode, "cpu"),
            start_new_session=True,
            bufsize=0,
        )

    def close(self) -> None:
        end_tree(self._process, set())
        for stream in filter(None, (self._process.stdin, self._process.stdout, self._log)):
            stream.close()

    def _reply(self, watch: Callable[[], None], seconds: float = float("inf")) -> bytes:
        assert self._process.stdout is not None
        deadline = time.monotonic() + seconds
        while not select.select([self._process.stdout], [], [], POLL_SECONDS)[0]:
            watch()
            if time.monotonic() > deadline:
                raise ProgdiffError(f"{self._python}: importing Paddle took more than {seconds:.0f} s")
        if reply := self._process.stdout.readline():
            return reply
        self._log.seek(0)
        said = self._log.read().decode(errors="replace").strip().splitlines() or ["it printed nothing"]
        raise ProgdiffError(f"{self._python}: Paddle could not be started: {said[-1]}")

    def run(self, groups: list[list[Task]], watcher: Watcher) -> list[Outcome]:
        """Run all tasks, a few at a time. The tasks of a group share a folder, and have one outcome."""
        assert self._process.stdin is not None
        outcomes = [Outcome(EventReader(tasks[0].folder)) for tasks in groups]

        def watch() -> None:
            watcher([event for outcome in outcomes for event in outcome.reader.poll()])

        if not self._is_ready:
            self._is_ready = bool(self._reply(watch, START_SECONDS))
        request = json.dumps([asdict(task) for tasks in groups for task in tasks]).encode() + b"\n"
        while request:
            request = request[self._process.stdin.write(request) or 0 :]
        codes = iter(json.loads(self._reply(watch)))
        watch()
        for tasks, outcome in zip(groups, outcomes):
            dead = [(task, code) for task, code in zip(tasks, codes) if code]
            if failure := failure_of(outcome.reader):
                outcome.status, outcome.reason = failure
            elif dead:
                task, code = dead[0]
                if code == -signal.SIGALRM:
                    outcome.status, outcome.reason = "hung", f"rank {task.rank} made no progress for {task.timeout:g} s"
                else:
                    said = last_words(Path(task.folder) / f"workerlog.{task.rank}")
                    outcome.status, outcome.reason = (
                        "build failed",
                        f"rank {task.rank} ended with status {code}: {said}",
                    )
        return outcomes
