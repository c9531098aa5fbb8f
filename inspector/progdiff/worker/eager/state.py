"""Probes of what a script keeps beside its parameters: master weights, the optimizer's settings, and checkpoints."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from progdiff.recording.records import Key, OptimizerSeen, Saved
from progdiff.worker.eager.parameters import Parameters, given_to
from progdiff.worker.ops import tensors
from progdiff.worker.source_lines import line_of_frame
from progdiff.worker.watch import Watch

#: A master weight rounds to its parameter, so they differ by less than this share, or than float16's smallest step.
_ROUNDING, _SMALLEST = 2**-7, 2**-23


def _entries(saved: Any) -> list[tuple[Any, Any]]:
    if not isinstance(saved, Mapping):
        return []
    nested = [entry for key, value in saved.items() if key != "master_weights" for entry in _entries(value)]
    return [*saved.items(), *nested]


class StateProbes:
    def __init__(self, watch: Watch, parameters: Parameters) -> None:
        self._rank, self._parameters = watch.rank, parameters
        self._seen: tensors.ByTensor[bool] = tensors.ByTensor()

    def _key(self, parameter: Any) -> Key:
        part = self._parameters.part(parameter)
        return Key(self._parameters.known(parameter).name, part if part and not parameter.is_dist() else "")

    def report_save(self, content: Any, step: int) -> None:
        entries = _entries(content)
        own = {self._key(parameter): parameter for parameter in self._parameters}
        held = {id(value) for _, value in entries}
        names = {key for key, _ in entries}
        saved = [key for key, parameter in own.items() if id(parameter) in held]
        # A copy under a parameter's name may have been gathered from all ranks.
        copies = [key.name for key in own if key.name in names and key not in saved]
        line = line_of_frame(sys._getframe())
        self._rank.record(Saved(step, line, saved, copies, list(own)))

    def before_update(self, optimizer: Any) -> None:
        if self._seen.get(optimizer):
            return
        self._seen[optimizer] = True
        given = [parameter for parameter in given_to(optimizer) if not parameter.stop_gradient]
        masters = getattr(optimizer, "_master_weights", None) or {}
        stale = [
            self._parameters.known(parameter).name
            for parameter in self._parameters
            if parameter.name in masters and _disagree(masters[parameter.name], parameter)
        ]
        decay, is_decayed = getattr(optimizer, "_weight_decay", 0), getattr(optimizer, "_apply_decay_param_fun", None)
        reaches = {}
        if is_decayed and isinstance(decay, float) and decay:
            reaches["weight decay"] = any(is_decayed(self._parameters.whole_of(found).name) for found in given)
        if getattr(optimizer, "_grad_clip", None) is not None:
            reaches["gradient clipping"] = any(getattr(parameter, "need_clip", True) for parameter in given)
        self._rank.record(OptimizerSeen(stale, reaches if given else {}))


def _disagree(master: Any, parameter: Any) -> bool:
    if not (tensors.has_values(master) and tensors.has_values(parameter)):
        return False
    if tensors.local(master)._numel() != tensors.local(parameter)._numel():
        return False  # it is a shard's
    pairs = zip(tensors.pieces(master), tensors.pieces(parameter))
    return not all(np.allclose(wide, narrow, _ROUNDING, _SMALLEST, equal_nan=True) for wide, narrow in pairs)
