"""A PIR job's side of the comparison. Its program shows no layers, so it is judged by its loss and its updates."""

from typing import Any

import paddle

from progdiff.recording.compared import INPUT
from progdiff.worker.eager.layer_paths import LayerPaths, joined
from progdiff.worker.one_card.batches import ENTRY
from progdiff.worker.one_card.held import Held, held_array
from progdiff.worker.one_card.steps import Steps
from progdiff.worker.ops.meshes import offsets_on_mesh, part_on_mesh
from progdiff.worker.ops.tensors import tensors_in
from progdiff.worker.scopes import copy_of, tensor_in, widened


def enter_program(steps: Steps, batch: Any) -> None:
    for number, tensor in enumerate(tensors_in(batch) if steps.report else (), 1):
        with steps.dispatch.hidden():
            steps.data.take(steps.position.cycle, ENTRY, f"program input {number}", INPUT, tensor, is_replayed=False)


class ProgramSteps:
    def __init__(self, steps: Steps, model: Any, optimizer: Any, amp: Any) -> None:
        self._steps, self._rank, self._amp = steps, steps.rank, amp
        self._optimizer = getattr(optimizer, "_optimizer", optimizer)  # AMP wraps it
        self._parameters: dict[str, Any] = {}
        with paddle.base.dygraph.base.guard():
            for path, layer in LayerPaths().add(model, model.full_name()):
                for name, parameter in layer._parameters.items():
                    if parameter is not None and all(parameter is not known for known in self._parameters.values()):
                        self._parameters[joined(path, name)] = parameter

    def _state(self) -> list[Held]:
        state, number = [], self._rank.number
        for name, parameter in self._parameters.items() if self._steps.report else ():
            part = part_on_mesh(parameter, number) if parameter.is_dist() else ""
            if part is not None and (tensor := tensor_in(paddle.static.global_scope(), parameter.name)) is not None:
                state.append(held := held_array(name, widened(copy_of(tensor)), part))
                held.is_trained = not parameter.stop_gradient
                held.place.offsets = tuple(offsets_on_mesh(parameter, number)) if parameter.is_dist() else None
        return state

    def before_step(self, batch: Any) -> None:
        steps = self._steps
        steps.position.trains()
        steps.begin_step(has_own_state=True)
        enter_program(steps, batch)
        if report := steps.report:
            steps.start_from(report.step, self._state())
            report.is_semi_automatic = report.is_distributed = True
            if self._amp.enable:
                report.precision, report.has_amp = self._amp.dtype, True
        steps.see_rate(self._optimizer)

    def after_step(self, is_skipped: bool, loss: float | None) -> None:
        if self._steps.report:
            self._steps.report.is_skipped = is_skipped
        self._steps.position.has_updated()
        self._steps.end_step(loss, state=self._state())
