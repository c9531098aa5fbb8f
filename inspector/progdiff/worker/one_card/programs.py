"""A PIR job's side of the comparison. Its program shows no layers, so it is judged by its loss and its updates."""

from typing import Any

import paddle

from progdiff.ir import values
from progdiff.worker.eager.layer_paths import LayerPaths, joined
from progdiff.worker.one_card import weights
from progdiff.worker.one_card.steps import Steps
from progdiff.worker.one_card.summaries import Row, pieces_of_array, summarise
from progdiff.worker.ops.meshes import offsets_on_mesh, part_on_mesh
from progdiff.worker.ops.tensors import tensors_in
from progdiff.worker.scopes import copy_of, tensor_in, widened


class ProgramSteps:
    def __init__(self, steps: Steps, model: Any) -> None:
        self._steps, self._rank = steps, steps.rank
        self._parameters: dict[str, Any] = {}
        with paddle.base.dygraph.base.guard():
            for path, layer in LayerPaths().add(model, model.full_name()):
                for name, parameter in layer._parameters.items():
                    if parameter is not None and all(parameter is not known for known in self._parameters.values()):
                        self._parameters[joined(path, name)] = parameter
        self._before: dict[str, Any] = {}

    def _part(self, parameter: Any) -> str | None:
        return part_on_mesh(parameter, self._rank.number) if parameter.is_dist() else ""

    def _values(self) -> dict[str, Any]:
        scope = paddle.static.global_scope()
        own = {name: found for name, found in self._parameters.items() if self._part(found) is not None}
        held = {name: tensor_in(scope, parameter.name) for name, parameter in own.items()}
        return {name: widened(copy_of(tensor)) for name, tensor in held.items() if tensor is not None}

    def _add(self, phase: str, name: str, array: Any) -> None:
        part = self._part(self._parameters[name]) or ""
        self._steps.summaries.add(Row(phase, name, summarise(pieces_of_array(array)), part))

    def before_step(self, batch: Any) -> None:
        if not self._steps.is_on:
            return
        for number, tensor in enumerate(tensors_in(batch), 1):
            self._steps.enter("", f"program input {number}", tensor, is_replayed=False)
        self._before, saved = self._values(), {}
        for name, array in self._before.items() if self._steps.batches.step == 1 else ():
            parameter = self._parameters[name]
            offsets = offsets_on_mesh(parameter, self._rank.number) if parameter.is_dist() else None
            saved[name] = weights.Saved(weights.save(self._rank, array), list(array.shape), offsets=offsets)
            self._add(values.WEIGHTS, name, array)
        weights.report_saved(self._rank, saved)

    def after_step(self, rate: float | None, is_skipped: bool, loss: float | None) -> None:
        if not self._steps.is_on:
            return
        for name, array in self._values().items():
            if not self._parameters[name].stop_gradient:
                self._add(values.UPDATE, name, array - self._before[name])
        self._before = {}
        self._steps.note(rate=rate, is_semi_automatic=True)
        self._steps.end_step(is_skipped, loss)
