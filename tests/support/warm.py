"""The command in this process, with real ranks. Importing Paddle is most of a short run, so runs share one import.

Ranks get the environment variables of the first run. Tests of those, of signals and of exiting use `commands`.
"""

import atexit
import io
import os
from contextlib import redirect_stderr, redirect_stdout
from functools import cache, partial
from subprocess import CompletedProcess

import pytest

from progdiff.cli.main import run
from progdiff.runner import workers
from progdiff.runner.fork_server import ForkServer
from tests.support import commands


class _LastingServer(ForkServer):
    def close(self):
        """It serves the next run too."""


@cache
def _server(environment, mode):
    server = _LastingServer(environment, mode)
    atexit.register(ForkServer.close, server)
    return server


def progdiff(*arguments, cwd=None):
    out, errors = io.StringIO(), io.StringIO()
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(out), redirect_stderr(errors):
        patch.setattr(workers, "ForkServer", _server)
        patch.chdir(cwd or os.getcwd())
        try:
            status = run([*map(str, arguments)])
        except BaseException:
            _server.cache_clear()  # it may be in the middle of a request
            raise
    return CompletedProcess(arguments, status, out.getvalue(), errors.getvalue())


build = partial(commands.build, command=progdiff)
