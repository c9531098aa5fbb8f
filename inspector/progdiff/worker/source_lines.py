"""Telling the user's code from the libraries under it."""

import os
import re
import traceback
from collections.abc import Iterable
from types import FrameType

from progdiff.ir.program import Op

OWN_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARY = re.compile(r"[/\\](site|dist)-packages[/\\]|^<|[/\\]lib[/\\]python\d")


def is_users(path: str) -> bool:
    return not (_LIBRARY.search(path) or path.startswith(OWN_PACKAGE))


def innermost(places: Iterable[tuple[str, int]]) -> str | None:
    """`train.py:12`, for the last of these that is the user's."""
    return next((f"{os.path.basename(path)}:{line}" for path, line in reversed(list(places)) if is_users(path)), None)


def line_of_frame(frame: FrameType | None) -> str | None:
    stack = [(found.f_code.co_filename, line) for found, line in traceback.walk_stack(frame)] if frame else []
    return innermost(reversed(stack))


def line_of_op(op: Op) -> str | None:
    found = (re.search(r'File "(.*)", line (\d+)', line) for line in op.callstack)
    return innermost((place[1], int(place[2])) for place in found if place)
