"""Captures the programs of a user's unchanged script."""

import os
import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from progdiff.errors import ProgdiffError
from progdiff.runner import job_folder
from progdiff.runner.environment import find_environment
from progdiff.runner.fork_server import ForkServer
from progdiff.runner.launcher import Cluster, launch
from progdiff.runner.protocol import Event, Task
from progdiff.runner.record import Record, build_record, judge, load_dumps
from progdiff.runner.session import Progress


def capture(
    script: list[str],
    out: Path,
    progress: Progress,
    ranks: int,
    mode: str | None,
    python: str | None,
    timeout: float,
    overwrite: bool,
) -> Record:
    if Path(script[0]).name.startswith("python") and len(script) > 1 and not script[0].endswith(".py"):
        python, script = python or script[0], script[1:]
    if not os.path.isfile(script[0]):
        raise ProgdiffError(f"{script[0]}: no such script")
    job_folder.check_target(out, overwrite)
    environment, scratch = find_environment(python), job_folder.scratch_beside(out)

    def watcher(events: list[Event]) -> None:
        for event in events:
            progress(script[0], event)

    def task_in(name: str) -> Task:
        (scratch / name).mkdir()
        extra = {"script": script, "directory": os.getcwd(), "mode": mode}
        return Task(
            "capture", str(scratch / name), mode or "auto", script[0], ranks=ranks, timeout=timeout, extra=extra
        )

    try:
        outcome = None
        if mode in (None, "static"):
            task = task_in("alone")
            with closing(ForkServer(environment, task.mode)) as server:
                (outcome,) = server.run([[replace(task, rank=rank) for rank in range(ranks)]], watcher)
        if outcome is None or outcome.reader.of_kind("needs peers"):
            task = task_in("together")
            outcome = launch(environment, task, Cluster(), watcher)
        job = load_dumps(Path(task.folder))
        record = build_record(environment, task, outcome, job) | {"variant": out.absolute().name}
        judge(record, job)
        job_folder.publish(Path(task.folder), out, record)
        return record | {"folder": out.name}
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
