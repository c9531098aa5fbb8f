"""One card's side of the comparison: it starts from the job's weights, and takes the job's batches and rates."""

import time
import zlib
from typing import Any

import numpy as np
import paddle
from paddle.distributed import fleet

from progdiff.protocol.task import work_folder
from progdiff.worker.eager.parameters import Parameters
from progdiff.worker.eager.probes import Probes
from progdiff.worker.one_card.alone import be_the_only_rank
from progdiff.worker.one_card.batches import Replayed
from progdiff.worker.one_card.semi_automatic import keep_tensors_whole
from progdiff.worker.one_card.steps import Steps
from progdiff.worker.one_card.summaries import NotComparable, perturbed
from progdiff.worker.one_card.weights import SavedWeights
from progdiff.worker.ops import tensors
from progdiff.worker.ops.dispatch import Dispatch
from progdiff.worker.rank import Rank


class ReferenceSteps(Steps):
    """With several copies, each takes one of the job's batches, and they average their gradients."""

    def __init__(self, rank: Rank, dispatch: Dispatch, parameters: Parameters, probes: Probes) -> None:
        self._request = request = rank.task.extra
        self._copies = rank.task.ranks
        groups = [request["groups"][rank.number]] if self._copies > 1 else request["groups"]
        super().__init__(rank, dispatch, parameters, probes, Replayed(request["recording"], groups))
        self._weights = SavedWeights(request["recording"], request["fused"])
        self._passes = 0

    def install(self) -> None:
        super().install()
        be_the_only_rank(self.rank, self.dispatch)
        keep_tensors_whole(self)
        if self._request["has_hybrid_groups"]:
            fleet.init(is_collective=True)  # a trainer makes none for one rank, and its model may still ask for them

    def start_from(self, parameters: list[Any]) -> None:
        try:
            self._load(parameters)
        except NotComparable as reason:
            self.rank.tell(not_comparable=str(reason))
            self.at_script_error()
            self.rank.leave("finished")

    def _load(self, parameters: list[Any]) -> None:
        for parameter in parameters:
            name = self.parameters.known(parameter).name
            if name not in self._weights:
                raise NotComparable(f"there it has a parameter {name}, which no rank has")
            start = self._weights.whole(name, tensors.read(parameter))
            if self._request["rounding"] and start.dtype.kind == "f":
                start = perturbed(start, self._request["rounding"], zlib.crc32(name.encode()))
            tensors.overwrite(parameter, start)
        self.note(guessed=self._weights.guessed)

    def ends_backward(self) -> None:
        if self._copies == 1:
            return
        self._passes += 1
        gradients = {self.parameters.known(found).name: tensors.gradient_of(found) for found in self.parameters}
        held = {name: found for name, found in gradients.items() if tensors.has_values(found) and found.is_dense()}
        paths = [work_folder(self.rank.task.folder) / f"pass{self._passes}.{at}.npz" for at in range(self._copies)]
        unfinished = paths[self.rank.number].with_suffix(".unfinished.npz")
        np.savez(unfinished, **{name: tensors.read(gradient) for name, gradient in held.items()})
        unfinished.replace(paths[self.rank.number])
        while not all(path.exists() for path in paths):  # the runner's time limit ends a wait in vain
            if any(paths[0].parent.glob("failed.*")):
                raise NotComparable("another of its copies has failed")
            time.sleep(0.005)
        copies = [np.load(path) for path in paths]
        for name, gradient in held.items():
            total = sum(copy[name].astype("float64") for copy in copies if name in copy)
            tensors.overwrite(gradient, total / self._copies)

    def begins_update(self, optimizer: Any) -> None:
        super().begins_update(optimizer)
        rate = self._request["rates"][self.batches.step - 1]  # a script may scale it by the number of ranks
        if optimizer is self._first_optimizer and rate is not None and rate != optimizer.get_lr():
            if isinstance(optimizer._learning_rate, paddle.optimizer.lr.LRScheduler):
                optimizer._learning_rate.last_lr = rate
            else:
                optimizer.set_lr(rate)

    def end_step(self, is_skipped: bool, loss: float | None) -> None:
        super().end_step(is_skipped, loss)
        if not self.is_on or self.batches.step > len(self._request["rates"]):
            self.rank.leave("finished")

    def at_script_error(self) -> None:
        (work_folder(self.rank.task.folder) / f"failed.{self.rank.number}").touch()
