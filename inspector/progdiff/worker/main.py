"""A worker's entry points: one task in this process, or a server that forks for each task."""

import faulthandler
import gc
import importlib
import inspect
import json
import os
import secrets
import socket
import sys
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from progdiff.errors import ProgdiffError
from progdiff.protocol.lifetime import end_with_parent
from progdiff.protocol.task import STACK_SIGNAL, Task, work_folder
from progdiff.sandbox.joining import join, tell_guard
from progdiff.worker import shutdown
from progdiff.worker.hollow.turns import run_in_turns
from progdiff.worker.importing import import_paddle
from progdiff.worker.rank import Rank

#: Every other action runs the script.
_ACTIONS = {"resolve": "settings", "try_devices": "device_trial"}
#: Fleet writes endpoints into startup programs. Nothing listens on these.
_FIRST_PORT = 6170


def _import_paddle() -> None:
    import_paddle()
    with shutdown.without_paddles_exit_handlers():
        importlib.import_module("progdiff.worker.script")


def _take_identity(task: Task, rank: int) -> None:
    """What Paddle's launcher would have put in the environment."""
    endpoints = [f"127.0.0.1:{_FIRST_PORT + other}" for other in range(task.ranks)]
    os.environ.update(
        dict.fromkeys(
            ("PADDLE_TRAINER_ID", "PADDLE_GLOBAL_RANK", "PADDLE_LOCAL_RANK", "PADDLE_RANK_IN_NODE"), str(rank)
        )
        | dict.fromkeys(("PADDLE_TRAINERS_NUM", "PADDLE_GLOBAL_SIZE", "PADDLE_LOCAL_SIZE"), str(task.ranks)),
        PADDLE_NNODES="1",
        POD_NAME="progdiff",
        PADDLE_TRAINER_ENDPOINTS=",".join(endpoints),
        PADDLE_CURRENT_ENDPOINT=endpoints[rank],
        PADDLE_MASTER=f"127.0.0.1:{task.store_port or _FIRST_PORT}",
    )


def _join_guard(rank: Rank) -> None:
    task = rank.task
    obstacle = join(task.guard, work_folder(task.folder), task.has_private_files) if task.guard else None
    if obstacle and task.has_private_files:
        raise ProgdiffError(
            f"the script's writes cannot be kept from your files: {obstacle}. With --in-place it writes them for real, "
            "so use that in a copy of the project"
        )
    if obstacle and task.runs_users_code:
        rank.tell(notes=[f"only Python's HTTP clients were kept from changing what is outside the run: {obstacle}"])
    if not rank.is_on_one_machine:
        endpoints = [*os.environ["PADDLE_TRAINER_ENDPOINTS"].split(","), os.environ["PADDLE_MASTER"]]
        tell_guard("nodes", sorted({socket.gethostbyname(endpoint.rpartition(":")[0]) for endpoint in endpoints}))


def _start_threads(rank: Rank) -> None:
    from progdiff.worker.channel import Channel
    from progdiff.worker.compat import core
    from progdiff.worker.hollow.mailbox import Mailbox
    from progdiff.worker.watchdog import Watchdog

    if rank.task.hollow_kernels:
        vars(rank)["channel"] = Mailbox(rank)
    elif rank.has_peers or (rank.task.is_one_card and rank.task.ranks > 1):
        store = None if rank.is_on_one_machine else core.create_or_get_global_tcp_store()
        rank.channel = Channel(rank.task, rank.number, store)
    Watchdog(rank).start()


def _perform(task: Task) -> NoReturn:
    faulthandler.register(STACK_SIGNAL, os.dup(2))
    os.environ.update(task.secret_variables)
    if task.rank is not None:
        _take_identity(task, task.rank)
    rank = Rank(task)
    if task.is_one_card:
        _take_identity(replace(task, ranks=1), 0)
        rank.local_number, rank.is_on_one_machine = 0, True
    os.chdir(work_folder(task.folder))
    if task.device == "cpu":
        os.environ.update(CUDA_VISIBLE_DEVICES="", FLAGS_selected_gpus=str(rank.local_number))
    try:
        _join_guard(rank)
        _import_paddle()
    except BaseException as error:
        rank.report("started", pid=os.getpid())
        rank.fail(error)
    rank.report("started", pid=os.getpid())
    try:
        _start_threads(rank)
        importlib.import_module(f"progdiff.worker.{_ACTIONS.get(task.action, 'script')}").perform(rank)
    except BaseException as error:
        rank.fail(error)
    rank.finish("has ended", was_stopped=False)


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
    sys.modules["progdiff.worker.compat"].core.default_cpu_generator().manual_seed(secrets.randbits(31))
    _perform(task)


def _run(tasks: list[Task]) -> list[int | None]:
    """The exit statuses. Ranks that need no peers run a few at a time."""
    waiting, running = list(enumerate(tasks)), dict[int, int]()
    have_peers = any(not task.is_alone or (task.is_one_card and task.ranks > 1) for task in tasks)
    at_once = len(waiting) if have_peers else min(os.cpu_count() or 1, 16)
    statuses: list[int | None] = [None] * len(waiting)
    while waiting or running:
        while waiting and len(running) < at_once:
            index, task = waiting.pop(0)
            running[_fork(task)] = index
        pid, status = os.wait()
        if pid in running:
            statuses[running.pop(pid)] = os.waitstatus_to_exitcode(status)
    return statuses


def _serve() -> None:
    """Fleet keeps global state, so each task gets a process. Forking after one import saves seconds on each."""
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    _import_paddle()
    # Each rank would otherwise list all modules twice: for the workarounds, and for Paddle's look at its callers.
    sys.modules["progdiff.worker.patches"].names_in_paddle()
    inspect.stack()
    sys.modules["progdiff.worker.paddle_api"].missing_names()  # it imports some modules
    gc.freeze()  # a rank that looks for open files need not look through Paddle
    print("ready", file=replies, flush=True)
    for request in sys.stdin:
        tasks = [Task.of(fields) for fields in json.loads(request)]
        statuses = run_in_turns(tasks, _fork) if tasks[0].hollow_kernels else _run(tasks)
        print(json.dumps(statuses), file=replies, flush=True)


def main(arguments: list[str]) -> None:
    end_with_parent()
    if arguments[0] == "serve":
        _serve()
    else:
        _perform(Task.of(json.loads(Path(arguments[1]).read_text())))
