"""Runs a script as one rank, with each mode's overrides, probes and stand-ins in place."""

import builtins
import contextlib
import os
import runpy
import sys
import unittest
from functools import partial
from typing import Any

import paddle

from progdiff.worker import exchange, hints, inputs, shutdown, workarounds
from progdiff.worker.compat import IS_PADDLE_2_4, IS_PADDLE_3
from progdiff.worker.eager.mode import EagerMode
from progdiff.worker.failures import CannotRun
from progdiff.worker.gpu import transfers
from progdiff.worker.pir.mode import PirMode
from progdiff.worker.rank import Rank
from progdiff.worker.static.mode import StaticMode
from progdiff.worker.watch import Mode, Watch


def _modes(watch: Watch) -> list[Mode]:
    """Unless the task names one, the script's first step decides."""
    named = watch.rank.task.mode
    kinds = [StaticMode, *[PirMode] * IS_PADDLE_3, EagerMode]
    return [kind(watch) for kind in kinds if named in ("auto", kind.name)]


def _fail_with_unittest(rank: Rank) -> None:
    """unittest keeps a test's error to itself, and exits with no more than True."""
    result: Any = unittest.TestResult
    result.addError = result.addFailure = lambda self, test, error: rank.fail(error[1])
    result.addSubTest = lambda self, test, subtest, error: error and rank.fail(error[1])


def _notice_optimizers(watch: Watch) -> None:
    def make(cls: Any, *arguments: Any, **options: Any) -> Any:
        watch.has_optimizer = True
        return object.__new__(cls)

    paddle.optimizer.Optimizer.__new__ = make


def _apply_flags_at_import() -> None:
    """Paddle reads FLAGS_ variables when it is imported, which here was before the script could set any."""
    before, plain_import = dict(os.environ), builtins.__import__

    def importing(name: str, *arguments: Any, **options: Any) -> Any:
        if name.partition(".")[0] == "paddle":
            builtins.__import__ = plain_import
            for flag, text in dict(os.environ).items():
                if flag.startswith("FLAGS_") and before.get(flag) != text:
                    with contextlib.suppress(ValueError):  # not a flag of Paddle's core, or fixed once it has started
                        kind = type(paddle.get_flags(flag)[flag])
                        paddle.set_flags({flag: text.lower() in ("1", "true") if kind is bool else kind(text)})
        return plain_import(name, *arguments, **options)

    builtins.__import__ = importing


def _spawn(rank: Rank, spawn: Any, func: Any, args: Any = (), nprocs: int = -1, *rest: Any, **options: Any) -> Any:
    if nprocs not in (-1, rank.task.ranks):
        raise CannotRun(f"the script spawns {nprocs} processes, so it needs --ranks {nprocs}")
    return workarounds.be_a_spawned_process(rank, func, args)


def perform(rank: Rank) -> None:
    task, watch = rank.task, Watch(rank)
    hints.rank, rank.on_finish = rank, partial(exchange.collect_files, rank)
    rank.tell(paddle=paddle.__version__)
    if task.device == "cpu" and task.directory:
        workarounds.pretend_to_have_gpus(rank, task.ranks)
    if task.directory and IS_PADDLE_2_4:
        workarounds.run_scripts_written_for_paddle_1(rank)
    modes = _modes(watch)
    for mode in modes:
        mode.install()
    _fail_with_unittest(rank)
    _notice_optimizers(watch)
    workarounds.wrap(paddle.distributed, "spawn", partial(_spawn, rank))
    if task.directory:
        os.chdir(task.directory)
        sys.path.insert(0, os.path.dirname(os.path.realpath(task.script[0])))
    # A file that is edited within a second of its .pyc would go unnoticed.
    sys.argv, sys.dont_write_bytecode = list(task.script), True
    if task.extra.get("salt"):
        inputs.track(rank)
    _apply_flags_at_import()
    try:
        runpy.run_path(task.script[0], run_name="__main__")
    except BaseException as error:
        if rank.is_forked:
            shutdown.end_forked_child(error)
        if not isinstance(error, SystemExit) or error.code:
            for mode in modes:
                mode.at_script_error()
            raise
    if rank.is_forked:
        shutdown.end_forked_child(None)
    transfers.synchronise(rank)
    for mode in modes:
        mode.at_script_end()
    watch.at_script_end()
