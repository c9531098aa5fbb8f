"""Sees a single value leave its tensor, where the script itself asks for that."""

import sys
from functools import partial
from typing import Any

from progdiff.worker.eager.listener import Listener
from progdiff.worker.ops.dispatch import Dispatch
from progdiff.worker.ops.tensors import Tensor
from progdiff.worker.patches import wrap
from progdiff.worker.source_lines import is_shown


def _read(
    dispatch: Dispatch, listeners: list[Listener], read: Any, tensor: Any, *arguments: Any, **options: Any
) -> Any:
    value, frame = read(tensor, *arguments, **options), sys._getframe(2)
    if is_shown(frame.f_code.co_filename) and dispatch.is_visible and tensor._numel() == 1:
        for listener in listeners:
            value = listener.reads(tensor, value, frame)
    return value


def watch_reads(dispatch: Dispatch, listeners: list[Listener]) -> None:
    for name in ("item", "numpy", "__float__", "__bool__"):
        wrap(Tensor, name, partial(_read, dispatch, listeners))
