"""Whose code a file is. This is the one place that decides it."""

import os
import re
import sys
from enum import Enum, auto
from functools import cache

_OWN_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_BUILT_IN = tuple(os.path.join(_OWN_PACKAGE, "worker", folder, "") for folder in ("models", "scripts"))
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]|^<|[/\\]lib[/\\]python\d")
#: Installed, in Paddle's own source tree, or with its folder cut off.
_PADDLES = re.compile(r"(^|-packages[/\\]|[/\\]python[/\\])paddle[/\\]")


class Author(Enum):
    USER = auto()
    #: A model or a script that progdiff ships. It is the job when the user names none.
    BUILT_IN = auto()
    #: Python's standard library or an installed package, such as a Trainer.
    LIBRARY = auto()
    PADDLE = auto()
    PROGDIFF = auto()


@cache
def author_of(path: str) -> Author:
    """The path may be of a call stack from another machine."""
    if path.startswith(_OWN_PACKAGE):
        return Author.BUILT_IN if path.startswith(_BUILT_IN) else Author.PROGDIFF
    running_paddle = getattr(sys.modules.get("paddle"), "__path__", ())
    if _PADDLES.search(path) or any(path.startswith(folder + os.sep) for folder in running_paddle):
        return Author.PADDLE
    return Author.LIBRARY if _INSTALLED.search(path) else Author.USER


def is_users(path: str) -> bool:
    return author_of(path) is Author.USER


@cache
def is_script(module: str) -> bool:
    """Whether a module is the script or a library of its, and so neither Paddle nor progdiff."""
    return module.partition(".")[0] not in ("paddle", "progdiff")
