"""Telling the user's code from the libraries under it."""

import linecache
import os
import re
import sys
import traceback
from collections.abc import Iterable
from functools import cache
from types import FrameType

from progdiff.ir.program import Op

OWN_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARY = re.compile(r"[/\\](site|dist)-packages[/\\]|^<|[/\\]lib[/\\]python\d")
_PACKAGE = re.compile(r"[/\\](?:site|dist)-packages[/\\](\w+)")
_IMPORTS_PADDLE = re.compile(r"^(import|from) paddle\b", re.MULTILINE)


def is_users(path: str) -> bool:
    return not (_LIBRARY.search(path) or path.startswith(OWN_PACKAGE))


def is_called_by_script() -> bool:
    """Whether the collective that is under way is one that the script wrote, and not one of Fleet's."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith(
        ("paddle.distributed.communication", "progdiff.", "functools")
    ):
        frame = frame.f_back
    return frame is not None and is_users(frame.f_code.co_filename)


@cache
def is_shown(path: str) -> bool:
    """Whether a line in this file is worth naming: it is the user's, or of an installed model or trainer."""
    if is_users(path):
        return True
    package = _PACKAGE.search(path)
    return (
        package is not None
        and package[1] != "paddle"
        and _IMPORTS_PADDLE.search("".join(linecache.getlines(path))) is not None
    )


def innermost(places: Iterable[tuple[str, int]]) -> str | None:
    """`train.py:12`, for the last of these that is worth naming."""
    return next((f"{os.path.basename(path)}:{line}" for path, line in reversed(list(places)) if is_shown(path)), None)


def line_of_frame(frame: FrameType | None) -> str | None:
    stack = [(found.f_code.co_filename, line) for found, line in traceback.walk_stack(frame)] if frame else []
    return innermost(reversed(stack))


def line_of_op(op: Op) -> str | None:
    found = (re.search(r'File "(.*)", line (\d+)', line) for line in op.callstack)
    return innermost((place[1], int(place[2])) for place in found if place)


def current_line() -> str | None:
    frame: FrameType | None = sys._getframe(1)
    while frame and not is_shown(frame.f_code.co_filename):
        frame = frame.f_back
    return innermost([(frame.f_code.co_filename, frame.f_lineno)]) if frame else None
