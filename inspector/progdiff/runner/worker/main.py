"""A worker's entry points: one task in this process, or a server that forks for each task."""

import faulthandler
import importlib
import json
import os
import signal
import sys
import traceback
from pathlib import Path
from typing import NoReturn

from progdiff.runner.lifetime import end_with_parent
from progdiff.runner.protocol import Task, work_folder
from progdiff.runner.worker.rank import Rank

_ACTIONS = {
    "resolve": "settings.resolve",
    "build": "training.build",
    "train": "training.train",
    "reference": "training.reference",
    "capture": "capture.capture",
}
#: Fleet writes endpoints into startup programs. Nothing listens on these.
_FIRST_PORT = 6170


def _import_paddle() -> None:
    import numpy.random  # noqa: F401  Paddle 2.6.2 can crash if this is first imported after it
    import paddle.distributed.fleet  # noqa: F401


def _perform(task: Task) -> NoReturn:
    faulthandler.register(signal.SIGUSR1)  # the runner asks a hung rank where it is
    rank = Rank(task)
    os.chdir(work_folder(task.folder))
    if task.device == "cpu":
        os.environ.update(CUDA_VISIBLE_DEVICES="", FLAGS_selected_gpus="0", PADDLE_DISTRI_BACKEND="gloo")
    try:
        _import_paddle()
        rank.report("started", pid=os.getpid())
        module, _, function = _ACTIONS[task.action].rpartition(".")
        getattr(importlib.import_module(f"progdiff.runner.worker.{module}"), function)(rank)
    except BaseException as error:
        traceback.print_exc()
        rank.fail(error)
    rank.leave("finished")


def _fork(task: Task) -> int:
    if pid := os.fork():
        return pid
    end_with_parent()
    rank = task.rank or 0
    log = os.open(Path(task.folder) / f"workerlog.{rank}", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(log, 1)
    os.dup2(log, 2)
    endpoints = [f"127.0.0.1:{_FIRST_PORT + other}" for other in range(task.ranks)]
    os.environ.update(
        PADDLE_TRAINER_ID=str(rank),
        PADDLE_TRAINERS_NUM=str(task.ranks),
        PADDLE_TRAINER_ENDPOINTS=",".join(endpoints),
        PADDLE_CURRENT_ENDPOINT=endpoints[rank],
    )
    _perform(task)


def _serve() -> None:
    """Fleet keeps global state, so each task gets a process. Forking after one import saves seconds on each."""
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    _import_paddle()
    print("ready", file=replies, flush=True)
    for request in sys.stdin:
        waiting = list(enumerate(Task(**fields) for fields in json.loads(request)))
        running: dict[int, int] = {}
        statuses: list[int | None] = [None] * len(waiting)
        while waiting or running:
            while waiting and len(running) < min(os.cpu_count() or 1, 16):
                index, task = waiting.pop(0)
                running[_fork(task)] = index
            pid, status = os.wait()
            if pid in running:
                statuses[running.pop(pid)] = os.waitstatus_to_exitcode(status)
        print(json.dumps(statuses), file=replies, flush=True)


def main(arguments: list[str]) -> None:
    end_with_parent()
    if arguments[0] == "serve":
        _serve()
    elif arguments[0] == "count-gpus":
        import paddle

        print(paddle.device.cuda.device_count())
    else:
        _perform(Task(**json.loads(Path(arguments[1]).read_text())))
