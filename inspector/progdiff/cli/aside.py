"""Uses a second core for work whose result is small."""

import os
import pickle
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")


def aside(compute: Callable[[], Result]) -> Callable[[], Result]:
    """Start `compute` in a copy of this process, which has the programs already. The returned function waits for it.

    multiprocessing would take longer to import than most of these jobs gain.
    """
    if not hasattr(os, "sched_getaffinity") or len(os.sched_getaffinity(0)) < 2:
        return compute
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.close(reading)
            with open(writing, "wb") as pipe:
                pipe.write(pickle.dumps(compute()))
        finally:
            os._exit(0)
    os.close(writing)

    def wait() -> Result:
        with open(reading, "rb") as pipe:
            sent = pipe.read()
        os.waitpid(child, os.WNOHANG)
        # If the copy failed, the same error is raised here.
        return pickle.loads(sent) if sent else compute()

    return wait
