"""The parts of Python's own shutdown that scripts rely on. A rank leaves out the rest, which can hang in Paddle."""

import atexit
import contextlib
import gc
import io
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import Any, NoReturn

_BUFFERED = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)


@contextlib.contextmanager
def without_paddles_exit_handlers() -> Iterator[None]:
    register = atexit.register

    def register_others(function: Any, /, *arguments: Any, **options: Any) -> Any:
        is_paddles = sys._getframe(1).f_globals["__name__"].partition(".")[0] == "paddle"
        return function if is_paddles else register(function, *arguments, **options)

    atexit.register = register_others
    try:
        yield
    finally:
        atexit.register = register


def run_exit_handlers() -> None:
    if threading.current_thread() is threading.main_thread():
        threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()


def flush_open_files() -> None:
    files = [found for found in gc.get_objects() if type(found) in _BUFFERED]
    for file in (sys.stdout, sys.stderr, *files):
        with contextlib.suppress(Exception):  # it may be closed, or be the script's own stand-in for a stream
            file.flush()


def end_forked_child(error: BaseException | None) -> NoReturn:
    """With the status that Python would give it."""
    status = error.code if isinstance(error, SystemExit) else int(error is not None)
    if error is not None and not isinstance(error, SystemExit):
        traceback.print_exception(error)
    run_exit_handlers()
    flush_open_files()
    os._exit(status if isinstance(status, int) else int(status is not None))
