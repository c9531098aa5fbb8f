"""A worker's entry points: one task in this process, or a server that forks for each task."""

import faulthandler
import importlib
import inspect
import json
import os
import secrets
import signal
import sys
import threading
from pathlib import Path
from typing import NoReturn

from progdiff.runner.lifetime import end_with_parent
from progdiff.runner.protocol import Task, work_folder
from progdiff.runner.worker.rank import Rank

#: Every other action runs the script.
_ACTIONS = {"resolve": "settings", "try_devices": "device_trial"}
#: Fleet writes endpoints into startup programs. Nothing listens on these.
_FIRST_PORT = 6170


def _import_paddle() -> None:
    import numpy.random  # noqa: F401  Paddle 2.6.2 can crash if this is first imported after it
    import paddle.distributed.fleet  # noqa: F401

    importlib.import_module("progdiff.runner.worker.script")


def _take_identity(task: Task, rank: int) -> None:
    """What Paddle's launcher would have put in the environment."""
    endpoints = [f"127.0.0.1:{_FIRST_PORT + other}" for other in range(task.ranks)]
    os.environ.update(
        dict.fromkeys(
            ("PADDLE_TRAINER_ID", "PADDLE_GLOBAL_RANK", "PADDLE_LOCAL_RANK", "PADDLE_RANK_IN_NODE"), str(rank)
        )
        | dict.fromkeys(("PADDLE_TRAINERS_NUM", "PADDLE_GLOBAL_SIZE", "PADDLE_LOCAL_SIZE"), str(task.ranks)),
        PADDLE_NNODES="1",
        PADDLE_TRAINER_ENDPOINTS=",".join(endpoints),
        PADDLE_CURRENT_ENDPOINT=endpoints[rank],
        PADDLE_MASTER=task.extra.get("master", endpoints[0]),
    )


def _perform(task: Task) -> NoReturn:
    faulthandler.register(signal.SIGUSR1)  # the runner asks a hung rank for its stack
    if task.rank is not None:
        _take_identity(task, task.rank)
    rank = Rank(task)
    os.chdir(work_folder(task.folder))
    if task.device == "cpu":
        os.environ.update(CUDA_VISIBLE_DEVICES="", FLAGS_selected_gpus="0", PADDLE_DISTRI_BACKEND="gloo")
        if rank.has_peers and hasattr(os, "SCHED_BATCH"):
            # Gloo's thread spins on a lock. If waking it preempts the lock's holder, a collective costs a time slice.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        _import_paddle()
        rank.report("started", pid=os.getpid())
        if not task.is_alone:
            threading.Thread(target=rank.report_standstills, daemon=True).start()
        importlib.import_module(f"progdiff.runner.worker.{_ACTIONS.get(task.action, 'script')}").perform(rank)
    except BaseException as error:
        rank.fail(error)
    rank.leave("finished", where="has ended")


def _fork(task: Task) -> int:
    if pid := os.fork():
        return pid
    end_with_parent()
    log = os.open(Path(task.folder) / f"workerlog.{task.rank}", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(log, 1)
    os.dup2(log, 2)
    # Ranks that start on their own draw different numbers until the script seeds them.
    sys.modules["numpy.random"].seed()
    sys.modules["progdiff.runner.worker.compat"].core.default_cpu_generator().manual_seed(secrets.randbits(31))
    _perform(task)


def _serve() -> None:
    """Fleet keeps global state, so each task gets a process. Forking after one import saves seconds on each."""
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    _import_paddle()
    # Each rank would otherwise list all modules twice: for the workarounds, and for Paddle's look at its callers.
    sys.modules["progdiff.runner.worker.workarounds"].names_in_paddle()
    inspect.stack()
    print("ready", file=replies, flush=True)
    for request in sys.stdin:
        waiting = list(enumerate(Task(**fields) for fields in json.loads(request)))
        at_once = min(os.cpu_count() or 1, 16) if waiting[0][1].is_alone else len(waiting)
        running: dict[int, int] = {}
        statuses: list[int | None] = [None] * len(waiting)
        while waiting or running:
            while waiting and len(running) < at_once:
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
    else:
        _perform(Task(**json.loads(Path(arguments[1]).read_text())))
