"""Runs a script as one rank, with each mode's overrides, probes and stand-ins in place."""

import builtins
import contextlib
import importlib.util
import os
import runpy
import sys
import threading
import unittest
from functools import partial
from typing import Any, NoReturn

import paddle

from progdiff.errors import ProgdiffError
from progdiff.ir.authors import is_script
from progdiff.sandbox import inside
from progdiff.sandbox.joining import tell_guard
from progdiff.sandbox.settings import python_settings
from progdiff.worker import exchange, hints, inputs, paddle_api, patches, room, shutdown, workarounds
from progdiff.worker.checkpoints import watch_checkpoints
from progdiff.worker.compat import IS_PADDLE_2_4, IS_PADDLE_3, base
from progdiff.worker.eager.mode import EagerMode
from progdiff.worker.failures import CannotRun
from progdiff.worker.gpu import flags, transfers
from progdiff.worker.gpu.callers import asker
from progdiff.worker.gpu.process_group import ProcessGroup
from progdiff.worker.gpu.setup import put_stand_ins_in_place
from progdiff.worker.hollow.groups import HollowGroup
from progdiff.worker.hollow.setup import step_on_shapes_alone
from progdiff.worker.one_card.summaries import NotComparable
from progdiff.worker.ops.dispatch import Dispatch
from progdiff.worker.pir.mode import PirMode
from progdiff.worker.pir.plain import PlainPirMode
from progdiff.worker.rank import Rank
from progdiff.worker.source_lines import keep_own_frames_out_of_ops
from progdiff.worker.static.mode import StaticMode
from progdiff.worker.watch import Mode, Watch


def _modes(watch: Watch, dispatch: Dispatch | None) -> list[Mode]:
    """Unless the task names one, the script's first step decides."""
    named = watch.rank.task.mode
    eager = EagerMode(watch, dispatch or Dispatch())
    modes: list[Mode] = [StaticMode(watch), eager]
    if IS_PADDLE_3:
        modes.insert(1, PirMode(watch, lambda: eager.compared))
        modes.insert(1, PlainPirMode(watch))
    # A PIR script makes its batches eagerly.
    return [mode for mode in modes if named in ("auto", mode.name) or (named, mode) == ("pir", eager)]


def _fail_with_unittest(rank: Rank) -> None:
    """unittest keeps a test's error to itself, and exits with no more than True."""
    result: Any = unittest.TestResult
    result.addError = result.addFailure = lambda self, test, error: rank.fail(error[1])
    result.addSubTest = lambda self, test, subtest, error: error and rank.fail(error[1])


def _notice_optimizers(watch: Watch) -> None:
    def make(cls: Any, *arguments: Any, **options: Any) -> Any:
        watch.has_optimizer = True
        return object.__new__(cls)

    patches.assign(paddle.optimizer.Optimizer, "__new__", make)


def _apply_flags_at_import() -> None:
    """Paddle reads FLAGS_ variables when it is imported, which here was before the script could set any."""
    before, plain_import = dict(os.environ), builtins.__import__

    def importing(name: str, *arguments: Any, **options: Any) -> Any:
        if name.partition(".")[0] == "paddle":
            builtins.__import__ = plain_import
            for flag, text in dict(os.environ).items():
                if flag.startswith("FLAGS_") and before.get(flag) != text:
                    with contextlib.suppress(ValueError):  # not a flag of Paddle's core, or fixed once it has started
                        paddle.set_flags({flag: flags.parsed(text, paddle.get_flags(flag)[flag])})
        return plain_import(name, *arguments, **options)

    builtins.__import__ = importing


def _spawn(rank: Rank, spawn: Any, func: Any, args: Any = (), nprocs: int = -1, *rest: Any, **options: Any) -> Any:
    if nprocs not in (-1, rank.task.ranks) and not rank.task.is_one_card:
        raise CannotRun(f"the script spawns {nprocs} processes", f"Pass --ranks {nprocs}")
    return workarounds.be_a_spawned_process(rank, func, args)


def _run_module(name: str) -> None:
    try:
        is_there = importlib.util.find_spec(name) is not None
    except ModuleNotFoundError as error:
        is_there = not f"{name}.".startswith(f"{error.name}.")  # its package may lack another module
    if not is_there:
        raise ProgdiffError(f"{name}: no such module")
    runpy.run_module(name, run_name="__main__", alter_sys=True)


def _meet_the_other_nodes(rank: Rank) -> None:
    """Each node has tried its own GPUs, and knows its own addresses."""
    if rank.is_on_one_machine:
        return
    devices, addresses = zip(
        *exchange.meet_all(rank, "waits for the other nodes", [rank.task.device, rank.task.addresses])
    )
    tell_guard("nodes", sorted(set().union(*addresses) - set(rank.task.addresses)))
    if len(set(devices)) > 1:
        without = [number for number, device in enumerate(devices) if device == "cpu"]
        raise ProgdiffError(
            f"the node of rank {without[0]} cannot use its GPUs, and another node can. Run `progdiff doctor` there, or "
            "pass --device cpu on every node"
        )


def _end_script(watch: Watch, modes: list[Mode]) -> None:
    if watch.has_script_ended:
        return
    watch.has_script_ended = True
    transfers.synchronise(watch.rank)
    watch.rank.tell(likely_mode="eager" if paddle.in_dynamic_mode() else "static")
    for mode in modes:
        mode.at_script_end()
    watch.at_script_end()


def _see_hard_exits(watch: Watch, modes: list[Mode]) -> None:
    """Scripts end with `os._exit` to be spared Paddle's teardown. Unseen, that would look like a kill."""
    rank, hard_exit = watch.rank, os._exit

    def end(status: int) -> NoReturn:
        if rank.is_forked or not is_script(asker()) or threading.current_thread() is not threading.main_thread():
            hard_exit(status)
        try:
            if status:
                raise SystemExit(status)
            _end_script(watch, modes)
        except BaseException as error:
            rank.fail(error)
        rank.conclude("has ended")

    os._exit = end


def perform(rank: Rank) -> None:
    task, watch = rank.task, Watch(rank)
    hints.rank, rank.on_finish = rank, partial(exchange.collect_files, rank)
    rank.tell(paddle=paddle.__version__)
    paddle_api.require_all()
    _meet_the_other_nodes(rank)
    keep_own_frames_out_of_ops(base.framework)
    dispatch = None if IS_PADDLE_2_4 or task.mode == "static" else Dispatch()
    if dispatch is not None:
        dispatch.install()
    if task.device == "cpu":
        put_stand_ins_in_place(rank, dispatch, HollowGroup if task.hollow_kernels else ProcessGroup)
    if task.hollow_kernels and dispatch:
        step_on_shapes_alone(rank, rank, dispatch)
    elif task.device == "cpu" and not task.is_alone and not IS_PADDLE_2_4:
        room.refuse_what_cannot_fit()
    if task.directory and IS_PADDLE_2_4:
        workarounds.run_scripts_written_for_paddle_1(rank)
    modes = _modes(watch, dispatch)
    for mode in modes:
        mode.install()
    if task.action == "train":
        watch_checkpoints(watch, modes)
    _fail_with_unittest(rank)
    _notice_optimizers(watch)
    _see_hard_exits(watch, modes)
    patches.wrap(paddle.distributed, "spawn", partial(_spawn, rank))
    is_module = task.script[0] == "-m"
    if task.directory:
        os.chdir(task.directory)
        sys.path.insert(0, task.directory if is_module else os.path.dirname(os.path.realpath(task.script[0])))
    # A file that is edited within a second of its .pyc would go unnoticed.
    sys.argv, sys.dont_write_bytecode = task.script[is_module:], True
    if task.runs_users_code or task.salt:
        inputs.track(rank)
    inside.install(python_settings(task))
    if task.runs_users_code:  # importing Paddle would have made it
        with contextlib.suppress(OSError):
            os.makedirs(paddle.dataset.common.DATA_HOME, exist_ok=True)
    _apply_flags_at_import()
    try:
        if is_module:
            _run_module(task.script[1])
        else:
            runpy.run_path(task.script[0], run_name="__main__")
    except BaseException as error:
        if rank.is_forked:
            shutdown.end_forked_child(error)
        if isinstance(error, NotComparable):
            rank.tell(not_comparable=str(error))
        if not isinstance(error, SystemExit) or error.code:
            rank.tell(likely_mode="eager" if paddle.in_dynamic_mode() else "static")
            for mode in modes:
                mode.at_script_error()
            raise
    if rank.is_forked:
        shutdown.end_forked_child(None)
    _end_script(watch, modes)
