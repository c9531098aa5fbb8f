"""The lines of the script that led to a call."""

import linecache
import os
import re
import sys
import traceback
from collections.abc import Iterable
from functools import cache
from itertools import islice, takewhile
from types import FrameType, SimpleNamespace, TracebackType
from typing import Any

from progdiff.ir.authors import Author, author_of, is_users
from progdiff.ir.operands import REWRITING
from progdiff.ir.program import Op
from progdiff.worker import patches

_IMPORTS_PADDLE = re.compile(r"^(import|from) paddle\b", re.MULTILINE)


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
    if author_of(path) is Author.LIBRARY:
        return _IMPORTS_PADDLE.search("".join(linecache.getlines(path))) is not None
    return is_users(path)


def innermost(places: Iterable[tuple[str, int]]) -> str | None:
    """`train.py:12`, for the last of these that is worth naming."""
    return next((f"{os.path.basename(path)}:{line}" for path, line in reversed(list(places)) if is_shown(path)), None)


def line_of_frame(frame: FrameType | None) -> str | None:
    while frame and not is_shown(frame.f_code.co_filename):
        frame = frame.f_back
    return innermost([(frame.f_code.co_filename, frame.f_lineno)]) if frame else None


def line_of_op(op: Op) -> str | None:
    found = (re.search(r'File "(.*)", line (\d+)', line) for line in op.callstack)
    return innermost((place[1], int(place[2])) for place in found if place)


def current_line() -> str | None:
    return line_of_frame(sys._getframe(1))


@cache
def _would_be_there_anyway(path: str) -> bool:
    """Whether its frames are on the stack when the script runs without progdiff."""
    return author_of(path) is not Author.PROGDIFF and not path.endswith(("runpy>", "runpy.py"))


def without_own_frames(trace: TracebackType | None) -> TracebackType | None:
    kept = None
    for frame, line in reversed(list(traceback.walk_tb(trace))):
        if _would_be_there_anyway(frame.f_code.co_filename):
            kept = TracebackType(kept, frame, -1, line)
    return kept


def _scripts_stack() -> list[tuple[str, int, str, str]]:
    """The script's innermost frames, and in a rewrite the innermost one of that. Whole stacks would fill the dump."""
    places = [(frame.f_code, line) for frame, line in traceback.walk_stack(sys._getframe(1))]
    shown = [own for own in places if is_shown(own[0].co_filename) or author_of(own[0].co_filename) is Author.BUILT_IN]
    inside = (own for own in takewhile(lambda own: own not in shown, places) if _is_rewriting(own[0].co_filename))
    kept = [*islice(inside, 1), *shown[:1], *(own for own in shown[1:] if own[0].co_name == "forward")]
    return [
        (_as_stored(code.co_filename), line, code.co_name, linecache.getline(code.co_filename, line).strip())
        for code, line in reversed(kept)
    ]


@cache
def _is_rewriting(path: str) -> bool:
    return author_of(path) is Author.PADDLE and REWRITING.search(path) is not None


def _as_stored(path: str) -> str:
    return f"paddle/{path.rpartition('/paddle/')[2]}" if author_of(path) is Author.PADDLE else path


def keep_own_frames_out_of_ops(framework: Any) -> None:
    """Paddle stores in each static op the stack that made it."""
    patches.assign(framework, "traceback", SimpleNamespace(**vars(traceback) | {"extract_stack": _scripts_stack}))
