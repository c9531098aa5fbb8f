"""One card's side of an eager comparison. With several copies, each takes one batch, and they average gradients."""

from functools import lru_cache
from typing import Any

import numpy as np
import paddle
from paddle.distributed import fleet

from progdiff.ir.values import FORWARD, LOSS, added
from progdiff.recording.compared import INPUT, Compared, Row
from progdiff.recording.experiments import REPLICAS
from progdiff.worker.channel import Message
from progdiff.worker.eager.parameters import given_to
from progdiff.worker.one_card.alone import NoPeers, be_the_only_rank
from progdiff.worker.one_card.batches import ENTRY, Replayed
from progdiff.worker.one_card.giving import Giving
from progdiff.worker.one_card.held import Held
from progdiff.worker.one_card.semi_automatic import keep_tensors_whole
from progdiff.worker.one_card.steps import Steps
from progdiff.worker.one_card.summaries import NotComparable
from progdiff.worker.one_card.tape import EVALUATION_PAGE
from progdiff.worker.ops import tensors


def _set_rate(optimizer: Any, rate: float) -> None:
    if isinstance(optimizer._learning_rate, paddle.optimizer.lr.LRScheduler):
        optimizer._learning_rate.last_lr = rate
    else:
        optimizer.set_lr(rate)


class ReferenceSteps(Steps):
    def install(self) -> None:
        self._experiment, self._giving = self.rank.task.experiment, Giving(self.rank)
        self._replayed = lru_cache(2)(self._replay)
        self._given: dict[str, None] = {}
        self._own_rate: float | None = None
        self._inputs_replaced_in = 0
        super().install()
        be_the_only_rank(self.dispatch)
        keep_tensors_whole(self)
        if any(page.has_hybrid_groups for page in self._giving.pages(1).values()):
            fleet.init(is_collective=True)  # a trainer makes none for one rank, and its model may still ask for them

    def _replay(self, step: int) -> Replayed:
        copy = self.rank.number if self._giving.group else None
        return Replayed(self._giving.tape, self._giving.pages(step), self._experiment, copy)

    def are_samples(self, step: int, key: str) -> bool:
        return self._replayed(step).are_samples(key)

    def makes_its_own(self, step: int, role: str) -> bool:
        """A copy whose inputs had to be replaced cannot make their targets either, as under mixup."""
        return self._experiment.rung != REPLICAS or (role != INPUT and self._inputs_replaced_in != step)

    def _give_up(self, reason: NotComparable) -> None:
        """The script may catch an exception."""
        self.rank.tell(not_comparable=str(reason))
        self.rank.fail(reason)

    def _is_compared(self, step: int) -> bool:
        return (
            len(self._giving.pages(step)) == sum(map(len, self._experiment.groups)) and step <= self._experiment.steps
        )

    def takes(self, step: int) -> bool:
        if step > self.rank.task.steps:
            self.rank.leave("finished")
        is_taken = self._is_compared(step)
        self.watch_data(is_taken or self._is_compared(step + 1))
        return is_taken

    def start_from(self, step: int, state: list[Held]) -> None:
        try:
            self._giving.start_from(step, state)
        except NotComparable as reason:
            self._give_up(reason)

    def start_evaluation_from(self, state: list[Held]) -> None:
        self.start_from(EVALUATION_PAGE, state)

    def see_gradient(self, step: int, gradient: Held) -> list[Row]:
        try:
            return self._giving.see_gradient(step, gradient)
        except NotComparable as reason:
            self._give_up(reason)
            raise

    def exchange_data(self, step: int, kind: str, key: str, values: Any) -> Any:
        other = self._replayed(step).in_place_of(kind, key, values.shape)
        if other is not None and not np.array_equal(other, values):
            self._inputs_replaced_in = step if kind == ENTRY else self._inputs_replaced_in
            is_by_replica = self._experiment.rung == REPLICAS
            self._given[
                "each replica's batch" if is_by_replica else "the model's inputs" if kind == ENTRY else "the samples"
            ] = None
        return other

    def exchange_numbers(self, place: str, call: int, numbers: list[float]) -> list[float]:
        calls = (
            self._giving.page(self.position.cycle).numbers.get(place, [])
            if place in self._experiment.given_numbers
            else []
        )
        if call < len(calls) and len(calls[call]) == len(numbers) and calls[call] != numbers:
            self._given[f"the number in the {place}"] = None
            return calls[call]
        return numbers

    def ends_backward(self) -> None:
        super().ends_backward()
        copies = range(self.rank.task.ranks)
        for parameter in self.parameters if self.report and len(copies) > 1 else ():
            gradient = tensors.gradient_of(parameter)
            own = [tensors.read(gradient)] if tensors.has_values(gradient) and gradient.is_dense() else []
            messages = self.rank.channel.swap(
                "gradients", dict.fromkeys(copies, Message(None, own)), "averages gradients"
            )
            if arrays := [array for message in messages for array in message.arrays]:
                mean = np.sum(arrays, 0, dtype="float64") / len(copies)
                tensors.overwrite(gradient, mean) if own else parameter._copy_gradient_from(
                    tensors.like(parameter, mean)
                )

    def begins_update(self, optimizer: Any) -> None:
        super().begins_update(optimizer)
        if not self.report:
            return
        names = (self.parameters.known(own).name for own in given_to(optimizer) if own in self.parameters)
        self._giving.undo_nudge(names)
        rates = self._giving.page(self.report.step).rates  # a script may scale them by the number of ranks
        rate = rates[min(self.position.updates, len(rates) - 1)] if rates else None
        if rate is not None and rate != optimizer.get_lr():
            self._own_rate = optimizer.get_lr()
            _set_rate(optimizer, rate)

    def ends_update(self, optimizer: Any, is_skipped: bool) -> None:
        super().ends_update(optimizer, is_skipped)
        if self._own_rate is not None:
            _set_rate(optimizer, self._own_rate)
        self._own_rate = None

    def _under_the_jobs_names(self, rows: list[Row]) -> list[Row]:
        """The experts that each rank calls by one name add up, as they do over the ranks."""
        paths, renamed = self._giving.names.layers(), dict[object, Row]()
        for row in rows:
            if row.tensor.phase == FORWARD and row.tensor.name != LOSS:
                row.tensor = row.tensor._replace(name=paths.get(row.tensor.name, row.tensor.name))
                if known := renamed.get(row.tensor):
                    whole = Row.of(row.tensor, added([known.summary, row.summary]))
                    row.sums, row.sketch = whole.sums, whole.sketch
            renamed[row.tensor if row.tensor.phase == FORWARD else id(row)] = row
        return list(renamed.values())

    def finish(self, report: Compared, state: list[Held]) -> None:
        giving = self._giving
        report.rows = self._under_the_jobs_names(report.rows) + giving.end_step(report.step, state)
        report.given = ["the initial weights"] * giving.has_taken_weights + list(self._given)
        report.joined, report.reduces_by_itself = giving.joined, NoPeers.has_reduced
        self.rank.record(report)
