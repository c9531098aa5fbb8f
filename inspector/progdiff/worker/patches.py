"""The ledger of every change that the worker makes to Paddle, in the order in which they were made.

A later wrapper runs before an earlier one. `script.perform` sets the order: the dispatch of ops, the stand-ins, the
comparison with one card, and then each mode's probes.
"""

import sys
from collections.abc import Callable, Iterator
from functools import cache, wraps
from typing import Any, NamedTuple

_ABSENT = object()


class Patch(NamedTuple):
    #: A module or a class, or the dict of a module's names.
    owner: Any
    name: str
    before: Any
    #: The function that made it, whose docstring or module says why.
    made_by: str


LEDGER: list[Patch] = []


def _caller() -> str:
    frame: Any = sys._getframe(1)
    while frame.f_globals is globals():
        frame = frame.f_back
    return f"{frame.f_globals['__name__']}.{frame.f_code.co_name}"


def _set(owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, dict):
        owner.pop(name) if value is _ABSENT else owner.update({name: value})
    else:
        delattr(owner, name) if value is _ABSENT else setattr(owner, name, value)


def assign(owner: Any, name: str, value: Any) -> None:
    names = owner if isinstance(owner, dict) else vars(owner)
    LEDGER.append(Patch(owner, name, names.get(name, _ABSENT), _caller()))
    _set(owner, name, value)


def supply(owner: Any, name: str, value: Any) -> None:
    """Only if this build of Paddle lacks it."""
    if name not in vars(owner):
        assign(owner, name, value)


def undo(kept: int = 0) -> None:
    """Take back all but the first `kept`, the last one first."""
    while len(LEDGER) > kept:
        _set(*LEDGER.pop()[:3])
    _names_in_paddle.cache_clear()


@cache
def _names_in_paddle(module_count: int) -> dict[int, list[tuple[dict[str, Any], str]]]:
    """Where each function and class is named. It is listed anew when more modules have been imported."""
    found: dict[int, list[tuple[dict[str, Any], str]]] = {}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "paddle" and module is not None:
            for key, value in vars(module).items():
                if callable(value):
                    found.setdefault(id(value), []).append((vars(module), key))
    return found


@cache
def _count_paddles_modules(module_count: int) -> int:
    return sum(name.startswith("paddle.") for name in list(sys.modules))


def names_in_paddle() -> dict[int, list[tuple[dict[str, Any], str]]]:
    return _names_in_paddle(_count_paddles_modules(len(sys.modules)))


def replace_everywhere(original: object, replacement: object) -> None:
    """Paddle's modules import each other's names, so one assignment is not enough."""
    index = names_in_paddle()
    for names, key in index.pop(id(original), ()):
        if names.get(key) is original:
            assign(names, key, replacement)
            index.setdefault(id(replacement), []).append((names, key))


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Replace a function everywhere by `around`, which gets the original before the arguments.

    Scripts pass arguments by name too, so `around` must use Paddle's names, and keep its own positional-only.
    """
    original = getattr(owner, name)

    @wraps(original)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        return around(original, *arguments, **options)

    if not isinstance(owner, type):
        replace_everywhere(original, wrapper)
    assign(owner, name, wrapper)


def with_subclasses(parent: Any) -> Iterator[Any]:
    yield parent
    for child in parent.__subclasses__():
        yield from with_subclasses(child)
