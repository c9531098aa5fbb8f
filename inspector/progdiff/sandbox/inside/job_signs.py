"""Tells a shell script's job from the Pythons that prepare it. The job starts ranks, or makes an optimizer."""

import importlib
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

from progdiff.sandbox.inside.imports import when_imported
from progdiff.sandbox.joining import tell_guard


def _as_a_sign(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def give_the_sign(*arguments: Any, **options: Any) -> Any:
        tell_guard("is the job")  # this returns only in a Python that runs no script
        return function(*arguments, **options)

    return give_the_sign


def _watch_paddle(paddle: Any) -> None:
    fleet = importlib.import_module("paddle.distributed.fleet")
    for owner, name in ((paddle.distributed, "init_parallel_env"), (paddle.distributed, "spawn"), (fleet, "init")):
        setattr(owner, name, _as_a_sign(getattr(owner, name)))
    paddle.optimizer.Optimizer.__new__ = _as_a_sign(lambda kind, *arguments, **options: object.__new__(kind))
    # Outside progdiff's ranks, a job may fail before any of these, as on asking for a GPU.
    sys.excepthook = _as_a_sign(sys.excepthook)


def watch() -> None:
    when_imported("paddle", _watch_paddle)
