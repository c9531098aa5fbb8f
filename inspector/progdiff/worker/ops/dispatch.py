"""One wrapper around every way into an eager op. Stand-ins act in it, and probes listen."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import paddle

from progdiff.worker import patches
from progdiff.worker.compat import base, core
from progdiff.worker.ops import calls
from progdiff.worker.ops.calls import Call
from progdiff.worker.ops.tensors import Tensor
from progdiff.worker.patches import replace_everywhere

Arguments = tuple[Any, ...]
Options = dict[str, Any]
Describe = Callable[[str, Arguments, Options], Call]
_OPERATORS = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide",
    "truediv": "divide",
    "pow": "pow",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "matmul": "matmul",
    "eq": "equal",
    "ne": "not_equal",
    "gt": "greater_than",
    "ge": "greater_equal",
    "lt": "less_than",
    "le": "less_equal",
}
#: The tensor methods that call an op from C++.
_METHODS: dict[str, tuple[str, Describe]] = {
    **{f"__{name}__": (op, partial(calls.of_operator, False)) for name, op in _OPERATORS.items()},
    **{f"__r{name}__": (op, partial(calls.of_operator, True)) for name, op in _OPERATORS.items()},
    "_getitem_dygraph": ("getitem", calls.of_getitem),
    "_setitem_dygraph": ("setitem_", calls.of_setitem),
    "clone": ("assign", calls.of_method),
    "_copy_to": ("copy_to", calls.of_method),
    "copy_": ("assign_out_", calls.of_copy_into),
}


@dataclass
class Entry:
    op: str
    run: Callable[..., Any]
    describe: Describe


def _plainly(entry: Entry, arguments: Arguments, options: Options) -> Any:
    return entry.run(*arguments, **options)


class Dispatch:
    def __init__(self) -> None:
        #: Given each call before it runs. It returns what is to be given the result.
        self.listener: Callable[[Call], Callable[[Any], None] | None] | None = None
        #: A stand-in may convert the arguments first, in full view, and may compute in another way, out of view.
        self.convert: Callable[[Entry, Arguments, Options], tuple[Arguments, Options]] | None = None
        #: Before either, the comparison with one card sees the arguments, and may put others in their place.
        self.inspect: Callable[[Entry, Arguments, Options], tuple[Arguments, Options]] | None = None
        #: They see each result too, and come and go. By their owner.
        self.observers: dict[object, Callable[[Entry, Arguments, Options, Any], None]] = {}
        self.compute: Callable[[Entry, Arguments, Options], Any] = _plainly
        self._entries: dict[str, list[Entry]] = {}
        self._depth = 0
        self._thread = threading.get_ident()

    @property
    def is_visible(self) -> bool:
        """What a data loader's thread does, and what happens inside an op, is no part of the step."""
        return not self._depth and threading.get_ident() == self._thread and base.framework.in_dygraph_mode()

    @contextmanager
    def hidden(self) -> Iterator[None]:
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def install(self) -> None:
        os.register_at_fork(after_in_child=lambda: setattr(self, "_depth", 1))  # a loader's worker is no rank
        for module, describe in ((paddle._C_ops, calls.of_op), (paddle._legacy_C_ops, calls.of_legacy_op)):
            for name in module.__all__:
                if not name.startswith("_") and callable(getattr(module, name)):
                    self._wrap(module, name, name, describe)
        for owner in (core.eager, paddle._C_ops):
            if hasattr(owner, "_run_custom_op"):
                self._wrap(owner, "_run_custom_op", "custom", calls.of_custom_op)
        for name, (op, described) in _METHODS.items():
            if name in vars(Tensor):
                self._wrap(Tensor, name, op, described)

    def stand_in(self, op: str, kernel: Callable[..., Any]) -> None:
        """`kernel` gets the op's tensor arguments, and its attributes by name."""
        for module, describe in ((paddle._C_ops, calls.of_op), (paddle._legacy_C_ops, calls.of_legacy_op)):
            if not hasattr(module, op):  # a CPU wheel lacks some that a GPU wheel has
                patches.assign(module, op, kernel)
                self._wrap(module, op, op, describe)
        for entry in self._entries[op]:
            entry.run = partial(self._run_stand_in, kernel, entry.run, entry)

    def adjust(self, op: str, around: Callable[..., Any]) -> None:
        """`around` gets the op's own kernel, and then its arguments."""
        for entry in (entry for entry in self._entries[op] if entry.describe is calls.of_op):
            entry.run = partial(around, entry.run)

    @staticmethod
    def _run_stand_in(kernel: Any, own: Any, entry: Entry, *arguments: Any, **options: Any) -> Any:
        if not base.framework.in_dygraph_mode():
            return own(*arguments, **options)
        call = entry.describe(entry.op, arguments, options)
        given = calls.kernel_arguments(call, arguments, options)
        names = [] if call.is_legacy else calls.argument_names(call.op)
        # Some attributes may be given as tensors.
        attrs = {names[int(slot)]: found[0].item() for slot, found in call.operands.items() if int(slot) >= len(given)}
        result = kernel(*given, **call.attrs, **attrs)
        # An op's legacy form leaves out the results that only its gradient needs.
        has_one_result = call.is_legacy and isinstance(result, tuple) and all(other is None for other in result[1:])
        return result[0] if has_one_result else result

    def _wrap(self, owner: Any, name: str, op: str, describe: Describe) -> None:
        entry = Entry(op, getattr(owner, name), describe)
        self._entries.setdefault(op, []).append(entry)

        def call_op(*arguments: Any, **options: Any) -> Any:
            if not self.is_visible:
                return entry.run(*arguments, **options)
            if self.inspect:
                arguments, options = self.inspect(entry, arguments, options)
            if self.convert:
                arguments, options = self.convert(entry, arguments, options)
            self._depth += 1
            try:
                after = self.listener and self.listener(describe(op, arguments, options))
                result = self.compute(entry, arguments, options)
                if after:
                    # An assignment to a tensor or to its items returns nothing.
                    after(arguments[0] if result is None and owner is Tensor else result)
                for observe in self.observers.values():
                    observe(entry, arguments, options, result)
                return result
            finally:
                self._depth -= 1

        call_op.__name__, call_op.__doc__ = name, entry.run.__doc__
        if owner is paddle._C_ops:  # Paddle 3 offers many of them as they are, under its public names
            replace_everywhere(entry.run, call_op)
        patches.assign(owner, name, call_op)
