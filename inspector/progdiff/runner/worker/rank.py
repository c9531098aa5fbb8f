"""One rank's identity, its time limit, and how it reports."""

import multiprocessing
import os
import re
import signal
import sys
import traceback
from pathlib import Path
from typing import Any, NoReturn

from progdiff.errors import ProgdiffError
from progdiff.runner.protocol import Task, append_event, write_whole

#: A rank outlives the runner's own limit by this long, so that the runner can say where it hung.
_GRACE_SECONDS = 20
_IMPORT_SECONDS = 300
_MISSING_KERNEL = re.compile(
    r"kernel[^\n]*(?:is not registered|fail to fallback|not found)|no kernels? (?:which are )?registered|"
    r"does not have (?:a )?kernel|(?:not|Do not|don't) support[^\n]* (?:cpu|gloo)|Unimplemented cpu kernel|"
    r"ProcessGroup\w* does not support|only supports? (?:on )?(?:GPU|CUDA)|"
    r"should compile with GPU|Unsupported reduce type",
    re.IGNORECASE,
)


class CannotRun(Exception):
    """The program is built, but this device cannot run it."""


class Rank:
    def __init__(self, task: Task) -> None:
        self.task = task
        self.number = int(os.environ.get("PADDLE_TRAINER_ID", "0"))
        self.is_built = False
        self.workarounds: list[str] = []
        #: What the rank has found out about its build, kept for the report even if the build then fails.
        self.facts: dict[str, Any] = {}
        signal.alarm(_IMPORT_SECONDS)

    def report(self, kind: str, **details: Any) -> None:
        # SIGALRM's default action ends the process even while it waits inside a collective.
        signal.alarm(int(self.task.timeout) + 1 + _GRACE_SECONDS * (self.task.rank is None))
        append_event(self.task.folder, self.number, kind, **details)

    def report_built(self) -> None:
        self.is_built = True
        self.report("built", workarounds=self.workarounds, **self.facts)

    def write(self, stem: str, content: str | bytes) -> None:
        write_whole(Path(self.task.folder) / f"{stem}.{self.number}", content)

    def leave(self, kind: str, **details: Any) -> NoReturn:
        self.report(kind, **details)
        sys.stdout.flush()
        sys.stderr.flush()
        for child in multiprocessing.active_children():  # a script's data loaders
            child.kill()
        os._exit(int(kind == "failed"))  # Paddle's own teardown can wait for ever on a lost peer

    def fail(self, error: BaseException) -> NoReturn:
        message = summarise(error)
        if isinstance(error, ProgdiffError):
            outcome, message = "bad input", str(error)
        elif not self.is_built:
            outcome = "build failed"
        elif isinstance(error, CannotRun):
            outcome, message = "built, not run", str(error)
        elif self.task.device == "cpu" and _MISSING_KERNEL.search(str(error)):
            outcome, message = "built, not run", f"Paddle has no CPU kernel for part of it ({message})"
        elif "gloo" in message and re.search("TIMEOUT|Timed out", message):
            outcome, message = "hung", "a Gloo collective waited for its peers until its own time limit"
        else:
            outcome = "crashed"
        self.leave(
            "failed",
            outcome=outcome,
            message=message,
            raised_in=_raised_in(error),
            workarounds=self.workarounds,
            **self.facts,
        )


def summarise(error: BaseException) -> str:
    """Paddle's own message, without the call stacks that it wraps around it."""
    text = str(error)
    starts = [found.start() for found in re.finditer(r"^\s*(?:\w+Error: |\(\w+\) )", text, re.MULTILINE)]
    message = re.sub(r"\(at [^()]*:\d+\)|\[Hint:.*?\]\s", "", text[starts[-1] if starts else 0 :])
    return f"{type(error).__name__}: {' '.join(message.split())[:600]}"


def _raised_in(error: BaseException) -> str | None:
    """The innermost meta optimizer on the stack, else the innermost line outside Paddle and progdiff."""
    culprit = line = None
    for frame, number in traceback.walk_tb(error.__traceback__):
        owner, path = type(frame.f_locals.get("self")), frame.f_code.co_filename
        if "meta_optimizers" in owner.__module__ and owner.__name__.endswith("Optimizer"):
            culprit = owner.__name__
        elif not re.search(r"[/\\](paddle|progdiff|numpy|decorator)[/\\.]|^<|[/\\]lib[/\\]python", path):
            line = f"{os.path.basename(path)}:{number}"
    return culprit or line
