"""Importing Paddle without what that does besides. Run as a command, this is Paddle's launcher."""

import os
import runpy
import sys

from progdiff.worker import shutdown


def import_paddle() -> None:
    # It makes a folder for data sets in the user's cache, and this process may not be under the guard.
    make_folders, os.makedirs = os.makedirs, lambda *arguments, **options: None
    try:
        with shutdown.without_paddles_exit_handlers():
            import numpy.random  # noqa: F401  Paddle 2.6.2 can crash if this is first imported after it
            import paddle.distributed.fleet  # noqa: F401
    finally:
        os.makedirs = make_folders


def main(arguments: list[str]) -> None:
    import_paddle()
    sys.argv = arguments
    runpy.run_module("paddle.distributed.launch", run_name="__main__")
