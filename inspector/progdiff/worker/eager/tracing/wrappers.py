"""Eager mode has no passes. The wrapper or hook whose frame runs an op plays that part."""

import sys
from functools import cache
from types import CodeType, FrameType

from progdiff.worker.passes import place_in_paddle
from progdiff.worker.source_lines import is_shown

_WRAPPING = ("/paddle/distributed/", "/paddle/amp/", "/paddle/optimizer/", "/paddle/nn/clip.py", "/paddle/incubate/")
_PLUMBING = ("/communication/", "/incubate/nn/", "/distributed/collective.py")
#: What C++ does by itself on a GPU.
_STAND_INS = {"_cast_operands": "auto_cast"}


@cache
def _wrapper(code: CodeType) -> str | None:
    path = code.co_filename
    if not any(part in path for part in _WRAPPING) or any(part in path for part in _PLUMBING):
        return _STAND_INS.get(code.co_name)
    owner = getattr(code, "co_qualname", code.co_name).partition(".")[0]
    return f"{owner} {place_in_paddle(path, code.co_firstlineno)}"


def current_wrapper() -> str | None:
    """Its name, and its place in Paddle. One that only calls the script's layers counts if it is recompute."""
    frame: FrameType | None = sys._getframe(1)
    is_scripts = False
    while frame:
        is_scripts = is_scripts or is_shown(frame.f_code.co_filename)
        wrapper = _wrapper(frame.f_code)
        if wrapper and (not is_scripts or (frame.f_code.co_name == "backward" and "recompute" in wrapper)):
            return wrapper
        frame = frame.f_back
    return None
