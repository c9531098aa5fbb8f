"""Who is asking. A script is told that it has a GPU, while most of Paddle must know that it runs on a CPU."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

import paddle

from progdiff.ir.authors import is_script
from progdiff.worker.patches import replace_everywhere

#: The parts of Paddle that refuse to work eagerly on anything but an accelerator.
_NEED_A_GPU = tuple(
    f"paddle.distributed.{name}"
    for name in (
        *("fleet.meta_parallel", "fleet.meta_optimizers.dygraph_optimizer", "fleet.recompute", "fleet.layers"),
        *("fleet.utils", "fleet.scaler", "sharding", "utils.nccl_utils"),
    )
)
#: These choose a kernel of attention by the device, and on a CPU would make the whole matrix of scores.
_CHOOSE_ATTENTION = ("paddle.nn.functional.flash_attention", "paddle.nn.functional.sdpa")


def asker(depth: int = 2) -> str:
    """The module that called the function which calls this."""
    return str(sys._getframe(depth).f_globals.get("__name__", ""))


def sees_tensors_on_a_gpu(module: str) -> bool:
    return is_script(module) or (module in _CHOOSE_ATTENTION and paddle.in_dynamic_mode())


def is_told_of_a_gpu(module: str) -> bool:
    return sees_tensors_on_a_gpu(module) or (module.startswith(_NEED_A_GPU) and paddle.in_dynamic_mode())


def answering(question: Callable[..., Any], answer: Callable[..., Any]) -> None:
    """Give a GPU's answer to those who are told of one, and the true one to the rest."""

    @wraps(question)
    def ask(*arguments: Any, **options: Any) -> Any:
        return (answer if is_told_of_a_gpu(asker()) else question)(*arguments, **options)

    replace_everywhere(question, ask)
