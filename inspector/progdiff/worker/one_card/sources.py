"""Finds the calls by which data becomes a tensor, and switches dropout off."""

import importlib
import inspect
import sys
from collections.abc import Callable
from functools import partial
from itertools import count
from types import FrameType
from typing import Any

import paddle

from progdiff.worker.one_card.batches import LOADER, SOURCE
from progdiff.worker.ops.tensors import Tensor, mapped
from progdiff.worker.patches import wrap
from progdiff.worker.source_lines import is_shown, line_of_frame
from progdiff.worker.steps import Position

_RANDOM = (
    *("rand", "randn", "randint", "randint_like", "randn_like", "rand_like", "randperm", "uniform", "normal"),
    *("standard_normal", "bernoulli", "multinomial", "poisson"),
)
#: The functions of `paddle.nn.functional` and of its incubator that drop values, and what they call the rate.
_DROPOUTS = {
    "nn.functional.common": ("dropout", "alpha_dropout"),
    "nn.functional.flash_attention": ("flash_attention", "flashmask_attention", "scaled_dot_product_attention"),
    "nn.functional": ("scaled_dot_product_attention",),
    "incubate.nn.functional": ("fused_dropout_add",),
    "distributed.fleet.layers.mpu.random": ("dropout",),
}
_RATES = ("p", "dropout", "dropout_p")
#: It is given the kind of data, its place, whether it was drawn and its tensor, and returns the tensor to go on with.
Intercept = Callable[[str, str, bool, Any], Any]


def _is_building_a_layer(frame: FrameType | None, in_any_method: bool) -> bool:
    while frame:
        if (in_any_method or frame.f_code.co_name == "__init__") and isinstance(
            frame.f_locals.get("self"), paddle.nn.Layer
        ):
            return True
        frame = frame.f_back
    return False


def _past_own_frames(frame: Any) -> Any:
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("progdiff.", "functools")):
        frame = frame.f_back
    return frame


def loader_iterators() -> tuple[Any, Any]:
    """The classes that hand out a DataLoader's batches, without workers and with them."""
    iterators = importlib.import_module("paddle.io.dataloader.dataloader_iter")
    return iterators._DataLoaderIterSingleProcess, iterators._DataLoaderIterMultiProcess


class Sources:
    def __init__(self, take: Intercept, is_wanted: Callable[[], bool], position: Position) -> None:
        self._take, self._is_wanted, self._position = take, is_wanted, position
        #: Whether a source is being called, so that what happens inside is its own affair.
        self.is_open = False

    def install(self) -> None:
        wrap(paddle, "to_tensor", partial(self._make, False))
        for name in filter(partial(hasattr, paddle), _RANDOM):
            wrap(paddle, name, partial(self._make, True))
        for iterator in loader_iterators():
            wrap(iterator, "__next__", self._load)

    def _call(self, kind: str, place: str, is_drawn: bool, make: Callable[[], Any]) -> Any:
        self.is_open = True
        try:
            numbers = count(1)
            return mapped(lambda made: self._take(kind, f"tensor {next(numbers)} of {place}", is_drawn, made), make())
        finally:
            self.is_open = False

    def _make(self, is_random: bool, make: Any, *arguments: Any, **options: Any) -> Any:
        if self.is_open or not self._is_wanted() or (not is_random and arguments and isinstance(arguments[0], Tensor)):
            return make(*arguments, **options)
        caller = _past_own_frames(sys._getframe(1))
        is_scripts = is_shown(caller.f_code.co_filename) or caller.f_globals.get("__name__") == "__main__"
        # What a layer draws before any has been called is its weights.
        if not is_scripts or _is_building_a_layer(caller, is_random and not self._position.cycle):
            return make(*arguments, **options)
        # The caller may be a suite's own wrapper, which all calls go through.
        frames = (caller, _past_own_frames(caller.f_back)) if caller.f_code.co_name != "<module>" else (caller,)
        place = f"{make.__name__} at " + ", ".join(filter(None, map(line_of_frame, frames)))
        return self._call(SOURCE, place, is_random, partial(make, *arguments, **options))

    def _load(self, load: Any, iterator: Any) -> Any:
        if self.is_open or not self._is_wanted():
            return load(iterator)
        return self._call(LOADER, f"the loader at {line_of_frame(sys._getframe())}", False, partial(load, iterator))


def _without_dropout(function: Any, *arguments: Any, **options: Any) -> Any:
    given = inspect.signature(function).bind(*arguments, **options)
    given.arguments.update({name: 0.0 for name in _RATES if name in given.signature.parameters})
    return function(*given.args, **given.kwargs)


def switch_dropout_off() -> None:
    """Parts of a tensor draw other masks than the whole would."""
    for module, names in _DROPOUTS.items():
        owner = importlib.import_module(f"paddle.{module}")
        for name in filter(partial(hasattr, owner), names):
            wrap(owner, name, _without_dropout)
