"""Stops a run on CPUs that cannot fit the machine, before it takes the memory."""

import contextlib
import os
import re
from math import prod
from pathlib import Path
from typing import Any

import paddle

from progdiff.errors import ProgdiffError
from progdiff.ir.program import dtype_bytes
from progdiff.worker.ops.tensors import dtype_name
from progdiff.worker.patches import wrap

#: Less than this is not worth a look at the machine.
_SMALL = 2**22
#: So much is left to the rest of the machine.
_SPARE = 2**29


def _free_bytes() -> int:
    free = 1024 * int(re.findall(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())[0])
    with contextlib.suppress(OSError, ValueError, IndexError):  # there is no container's limit
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        free = min(free, limit - int(re.findall(r"anon (\d+)", Path("/sys/fs/cgroup/memory.stat").read_text())[0]))
    return free


def _require(needed: int, what: str) -> None:
    if needed > _SMALL and needed > (free := _free_bytes()) - _SPARE:
        raise ProgdiffError(
            f"the job cannot fit this machine: {what} would take another {needed / 2**30:,.1f} GiB, and "
            f"{free / 2**30:,.1f} GiB are free. With --shapes-only it is checked at this size, without the memory"
        )


def _make_parameter(make: Any, parameter: Any, *arguments: Any, **options: Any) -> None:
    given = dict(zip(("shape", "dtype"), arguments)) | options
    if isinstance(given.get("shape"), (list, tuple)):  # Paddle 3 also takes a tensor, which has its memory already
        ranks, width = int(os.environ["PADDLE_LOCAL_SIZE"]), dtype_bytes(dtype_name(given.get("dtype"))) or 4
        _require(prod(map(int, given["shape"])) * width * ranks, f"its next parameter, on {ranks} ranks,")
    make(parameter, *arguments, **options)


def _make_optimizer(make: Any, optimizer: Any, *arguments: Any, **options: Any) -> None:
    """However they are sharded, the machine holds the gradients and Adam's two moments at least once."""
    make(optimizer, *arguments, **options)
    groups = optimizer._parameter_list or ()
    parameters = [own for group in groups for own in (group["params"] if isinstance(group, dict) else (group,))]
    sizes = [
        prod(own.shape) * own.element_size()
        for own in parameters
        if isinstance(own, paddle.Tensor) and not own.stop_gradient
    ]
    _require(
        sum(sizes) * (3 if isinstance(optimizer, (paddle.optimizer.Adam, paddle.optimizer.AdamW)) else 1),
        "its gradients and optimizer state",
    )


def refuse_what_cannot_fit() -> None:
    if Path("/proc/meminfo").exists():
        wrap(paddle.base.framework.EagerParamBase, "__init__", _make_parameter)
        for kind in (paddle.optimizer.Optimizer, paddle.optimizer.AdamW):  # AdamW does not call its parent's
            wrap(kind, "__init__", _make_optimizer)
