"""What an exception in a rank means, in one line."""

import errno
import re
import traceback
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, TypeVar

from progdiff.errors import ProgdiffError
from progdiff.ir.authors import is_users
from progdiff.protocol.catalogue import INSTALL_PADDLE_2_4
from progdiff.worker.source_lines import current_line, innermost

_MISSING_KERNEL = re.compile(
    r"kernel[^\n]*(?:is not registered|fail to fallback|not found)|no kernels? (?:which are )?registered|"
    r"does not have (?:a )?kernel|(?:not|Do not|don't) support[^\n]* (?:cpu|gloo)|Unimplemented cpu kernel|"
    r"ProcessGroup\w* does not support|only supports? (?:on )?(?:GPU|CUDA)|"
    r"should compile with GPU|Unsupported reduce type",
    re.IGNORECASE,
)
_NEEDS_FLUID = re.compile(r"No module named 'paddle\.fluid|(attribute|import name) 'fluid'")
_NO_HALF_OPS = re.compile(r"Check data type error for op: .*dtype: float16")
_MANY_STAGES = (
    "This is a bug of Paddle 2.6's, whose pipeline strategy cannot set up more than two stages. Let sharding set them "
    "up (pipeline+sharding:sharding_degree=1), or use two (pipeline:stages=2)"
)
_ON_GPUS = "Run it on GPUs with --device gpu, or switch that part of the script off"
_OF_THE_DEVICE = re.compile(r"\(External\)|ExternalError|CUDA error|NCCL error")
Function = TypeVar("Function", bound=Callable[..., Any])
_OWN_WORK: set[CodeType] = set()


def own_work(function: Function) -> Function:
    """Marks a probe that runs nothing of the script's, so that what goes wrong in it is progdiff's own failure."""
    _OWN_WORK.add(function.__code__)
    return function


class CannotRun(Exception):
    """This device, or this number of ranks, cannot run the script."""

    def __init__(self, cause: str, remedy: str = _ON_GPUS) -> None:
        super().__init__(f"{cause}. {remedy}")


def lacks_kernel(error: BaseException) -> bool:
    return isinstance(error, CannotRun) or bool(_MISSING_KERNEL.search(str(error)))


def summarise(error: BaseException) -> str:
    """Paddle's own message, without the call stacks that it wraps around it."""
    text = str(error)
    starts = [found.start() for found in re.finditer(r"^\s*(?:\w+Error: |\(\w+\) )", text, re.MULTILINE)]
    message = re.sub(r"\(at [^()]*:\d+\)|\[Hint:.*?\]\s", "", text[starts[-1] if starts else 0 :])
    return f"{type(error).__name__}: {' '.join(message.split())[:600]}".removesuffix(": ")


def _meta_optimizer_in(error: BaseException) -> str | None:
    """The innermost one on the stack."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    owners = (type(frame.f_locals.get("self")) for frame in reversed(frames))
    meta = (owner.__name__ for owner in owners if "meta_optimizers" in owner.__module__)
    return next((name for name in meta if name.endswith("Optimizer")), None)


def raised_in(error: BaseException) -> str | None:
    """The innermost meta optimizer or line that is worth naming, and the user's own line if that is further out."""
    places = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    inner = _meta_optimizer_in(error) or innermost(places)
    own = innermost(place for place in places if is_users(place[0]))
    return inner if own in (None, inner) else f"{inner} (called from {own})"


def with_line(error: BaseException) -> str:
    line = raised_in(error)
    return summarise(error) + (f", at {line}" if line else "")


def is_loaders(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(("paddle.io.", "paddle.base.reader", "paddle.reader"))


def was_in_a_loader(error: BaseException) -> bool:
    return any(is_loaders(frame) for frame, _ in traceback.walk_tb(error.__traceback__))


def only_echoes_a_loader(error: BaseException) -> bool:
    return "Blocking queue is killed" in str(error)


def _why_own(error: BaseException) -> str | None:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return "the disk is full"
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    probe = next((frame.f_code.co_name for frame in frames if frame.f_code in _OWN_WORK), None)
    if probe is None or isinstance(error, (ProgdiffError, CannotRun)) or _OF_THE_DEVICE.search(str(error)):
        return None
    if isinstance(error, MemoryError):
        return "there is too little memory to watch the script"
    return f"its probe {probe} raised {summarise(error)}"


def _root_cause(error: BaseException) -> BaseException | None:
    """The first of a chain that was raised on purpose, with `from`."""
    cause, seen = error.__cause__, {id(error)}
    while cause and cause.__cause__ and id(cause) not in seen:
        seen.add(id(cause))
        cause = cause.__cause__
    return cause


def classify(error: BaseException, is_built: bool, on_cpu: bool) -> tuple[str, str]:
    """The run's status, `bad input`, `refused` or `own failure`; and the message."""
    message, failed = summarise(error), "crashed" if is_built else "build failed"
    if why := _why_own(error):
        return "own failure", why
    if isinstance(error, ProgdiffError):
        return "bad input", str(error)
    if (cause := _root_cause(error)) and summarise(cause) not in message:
        message += f", caused by {with_line(cause)}"
    if isinstance(error, (ImportError, AttributeError)) and _NEEDS_FLUID.search(message):
        return "bad input", (
            f"{raised_in(error) or 'the script'} uses paddle.fluid, which needs Paddle 2.4 or older. Install that with "
            f"`{INSTALL_PADDLE_2_4}`, then add `--python ./paddle24 --build-only` to build and check the programs"
        )
    if isinstance(error, SystemExit):
        return failed, f"with status {error.code:d}" if isinstance(error.code, int) else f"saying: {error.code}"
    if isinstance(error, CannotRun):
        line = raised_in(error) or current_line()
        return "built, not run" if is_built else "refused", f"at {line}, {error}" if line else str(error)
    if on_cpu and _NO_HALF_OPS.search(message):
        return "bad input", (
            "this Paddle cannot write a PIR op on float16 tensors for a CPU. Ask for AMP through the strategy "
            f"(`strategy.amp`), which is emulated, or run on GPUs ({message})"
        )
    if on_cpu and lacks_kernel(error):
        subject = (
            "it, so it needs GPUs"
            if is_built
            else f"the script, at {raised_in(error) or 'its start'}, so it needs GPUs"
        )
        return (
            "built, not run" if is_built else "refused",
            f"Paddle has no CPU kernel for part of {subject} ({message})",
        )
    if "gloo" in message and re.search("TIMEOUT|Timed out", message):
        return "hung", "a Gloo collective waited for its peers until its own time limit"
    if _meta_optimizer_in(error) == "PipelineOptimizer" and "can only join an iterable" in message:
        return failed, f"{message}. {_MANY_STAGES}"
    return failed, message
