"""Sees how a script cuts the output of a linear layer, as into queries, keys and values.

That shows in which order the ranks' columns of a split weight make up the whole. The ops that only move values are
run once more, on a shadow that holds the number of each value's column.
"""

from itertools import groupby
from typing import Any

import numpy as np
import paddle

from progdiff.ir.catalogue import CUT_IN_HALVES, CUT_OUT_OF_SIGHT, ONLY_MOVE_VALUES, spec_of
from progdiff.ir.kinds import Kind
from progdiff.recording.experiments import Cut
from progdiff.worker.ops import tensors
from progdiff.worker.ops.dispatch import Arguments, Entry, Options
from progdiff.worker.ops.tensors import tensors_in


class Cuts:
    def __init__(self) -> None:
        self._groups: dict[str, Any] = {}
        #: By id: a tensor that has all of a layer's columns, that layer, and its shadow if its values have moved.
        self._followed: dict[int, tuple[Any, str, Any]] = {}

    def see_output(self, path: str, layer: Any, output: Any) -> None:
        weight = layer._parameters.get("weight")
        if weight is not None and (getattr(weight, "split_axis", None) == 0 or weight.ndim != 2):
            self._followed = {}
        elif weight is not None and path not in self._groups and output.shape[-1] == weight.shape[1]:
            self._groups[path] = np.zeros(weight.shape[1], "int64")
            self._followed[id(output)] = output, path, None

    def _cut_off(self, path: str, columns: Any) -> None:
        groups = self._groups[path]
        groups[columns] += groups.max() + 1

    def _see_move(self, entry: Entry, arguments: Arguments, options: Options, result: Any) -> None:
        tensor, path, shadow = self._followed.pop(id(arguments[0]))
        self._followed[id(tensor)] = tensor, path, shadow
        width = len(self._groups[path])
        if shadow is None:
            shadow = np.tile(np.arange(width, dtype="int32"), int(np.prod(tensor.shape)) // width)
        shadow = shadow.reshape(tensor.shape)  # it may have been reshaped in place
        with paddle.no_grad():
            moved = entry.run(paddle.Tensor(np.ascontiguousarray(shadow), paddle.CPUPlace()), *arguments[1:], **options)
        for real, values in zip(tensors_in([result]), map(tensors.read, tensors_in([moved]))):
            if len(columns := np.flatnonzero(np.bincount(values.ravel(), minlength=width))) == width:
                self._followed[id(real)] = real, path, values
            else:
                self._cut_off(path, columns)

    def see_op(self, entry: Entry, arguments: Arguments, options: Options, result: Any) -> None:
        given = tensors_in([arguments, options]) if self._followed else []
        for tensor, path, shadow in [self._followed[id(own)] for own in given if id(own) in self._followed]:
            if self._groups[path] is None:
                continue
            if entry.op in ONLY_MOVE_VALUES and len(given) == 1 and arguments and arguments[0] is tensor:
                self._see_move(entry, arguments, options, result)
            elif entry.op in CUT_IN_HALVES and len(given) == 1 and shadow is None:
                columns = np.arange(len(self._groups[path])).reshape(-1, tensor.shape[-1])
                self._cut_off(path, columns[:, : tensor.shape[-1] // 2].ravel())
            elif entry.op in CUT_OUT_OF_SIGHT:
                self._groups[path] = None
            elif (
                isinstance(result, paddle.Tensor)
                and result.shape == tensor.shape
                and spec_of(entry.op).kind is not Kind.MATMUL
            ):
                del self._followed[id(tensor)]
                self._followed[id(result)] = result, path, shadow

    def end_pass(self) -> None:
        self._followed = {}

    def found(self) -> dict[str, Cut | None]:
        """Only those that are cut, or may be."""
        cuts: dict[str, Cut | None] = {}
        for path, groups in self._groups.items():
            if groups is None:
                cuts[path] = None
            elif groups.any():
                number = {group: at for at, group in enumerate(dict.fromkeys(groups.tolist()))}
                cuts[path] = tuple((number[group], len(list(run))) for group, run in groupby(groups.tolist()))
        return cuts
