"""The optimizers of an eager script: what each trains, and whether other ranks have a part in it."""

import inspect
from typing import Any

from progdiff.ir.job import REFERENCE
from progdiff.recording.records import Key
from progdiff.worker.eager.cycles import Cycle
from progdiff.worker.eager.parameters import Parameters, given_to
from progdiff.worker.ops import tensors
from progdiff.worker.source_lines import line_of_frame
from progdiff.worker.steps import Learner, Pace


class Learners:
    def __init__(self, parameters: Parameters, pace: Pace, has_peers: bool) -> None:
        self._parameters, self._pace, self._has_peers = parameters, pace, has_peers
        #: In the order of their first updates.
        self.all: list[Learner] = []
        self._made_after: tensors.ByTensor[int] = tensors.ByTensor()
        self._synchronised: tensors.ByTensor[bool] = tensors.ByTensor()

    def see_new_optimizer(self, optimizer: Any, steps_done: int) -> None:
        self._made_after[optimizer] = steps_done

    def see_synchronised(self, parameters: list[Any]) -> None:
        for parameter in parameters:
            self._synchronised[parameter] = True

    def passed_over(self, learner: Learner, late: dict[Key, Any]) -> list[str]:
        """Of the parameters that have joined a learner's synchronised ones late, those that the reducer leaves out."""
        names = [key.name for key, own in late.items() if learner.cycles and not self._synchronised.get(own)]
        return names if names and any(map(self._synchronised.get, learner.parameters)) else []

    def of(self, optimizer: Any, cycle: Cycle) -> Learner:
        """The learner of an optimizer that ends this cycle, brought up to date."""
        learner = next((found for found in self.all if found.optimizer is optimizer), None)
        if learner is None:
            learner = Learner(optimizer, line_of_frame(inspect.currentframe()), self._made_after.get(optimizer))
            self.all.append(learner)
        if not cycle.layers:
            self._parameters.add_loose(given_to(optimizer))
        if learner.cycles < 2:  # a parameter outside any layer shows itself in the second cycle
            trained = [layer for layer in cycle.layers if layer.training] or cycle.layers  # not a teacher
            own = [found for layer in trained for found in layer.parameters()] + given_to(optimizer)
            learner.parameters = [found for found in own if found in self._parameters]
        is_wrapped = any(self._synchronised.get(found) or found.is_dist() for found in learner.parameters)
        learner.is_distributed |= cycle.communicates or is_wrapped or not self._has_peers
        return learner

    def name_of(self, learner: Learner) -> str:
        """What its traces are called. The main one's have no name."""
        if learner is self._pace.main:
            return ""
        return REFERENCE if self._pace.is_reference(learner) else f"optimizer{self.all.index(learner) + 1}"
