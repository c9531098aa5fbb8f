"""Summarises all state in the step after a checkpoint, and in a restart's first, in a form that no layout changes."""

from functools import partial
from math import prod
from typing import Any

import numpy as np

from progdiff.ir.values import STATE, Summary
from progdiff.recording.compared import INPUT, Data, Kept, Row, Tensor
from progdiff.recording.experiments import MAIN, RESTART
from progdiff.recording.records import AVERAGE
from progdiff.worker.eager.listener import Listener
from progdiff.worker.eager.parameters import Parameters
from progdiff.worker.failures import own_work
from progdiff.worker.one_card.held import Held
from progdiff.worker.one_card.holdings import Holdings
from progdiff.worker.one_card.origins import Origins
from progdiff.worker.one_card.summaries import add_data, summarise_block
from progdiff.worker.ops import tensors
from progdiff.worker.ops.dispatch import Arguments, Dispatch, Entry, Options
from progdiff.worker.watch import Watch


def _summary(held: Held, split_axis: int | None) -> Summary:
    place, values = held.place, np.concatenate([np.zeros(0, "float32"), *held.read()])
    shape = place.shape or (1,)
    corner = list(place.offsets or [0] * len(shape))
    if split_axis is not None and place.part.isdecimal():
        corner[split_axis] = int(place.part) * shape[split_axis]
    width, count = max(prod(shape[1:]), 1), values.size
    row, inside = divmod(place.start or 0, width)
    if inside or count % width:
        values = np.concatenate(
            [np.zeros(inside, values.dtype), values, np.zeros(-(inside + count) % width, values.dtype)]
        )
    summary = summarise_block(values.reshape(-1, width), corner[0] + row, corner[-1] * (len(shape) == 2))
    is_placed = not any(corner[1:]) or len(shape) == 2
    return summary._replace(elements=count, sketch=summary.sketch if is_placed else ())


def _row_of(held: Held, split_axis: int | None) -> Row:
    return Row.of(Tensor(STATE, held.name, held.slot), _summary(held, split_axis))


class Restored(Listener):
    def __init__(self, watch: Watch, dispatch: Dispatch, parameters: Parameters) -> None:
        self._watch, self._rank, self._dispatch, self._parameters = watch, watch.rank, dispatch, parameters
        self._holdings = Holdings(parameters, watch.rank.number)
        #: The steps after which some rank has saved.
        self._saved_after = {0} if watch.task.experiment.kind == RESTART else set()
        self._kept: Kept | None = None
        self._added: set[tuple[str, str]] = set()
        self._inputs: list[Any] = []
        #: Of the ops that follow the update of a step that is kept.
        self._origins: Origins | None = None

    @property
    def _peers(self) -> list[int]:
        return [peer for peer in range(self._rank.task.ranks) if peer != self._rank.number and self._rank.has_peers]

    def see_save(self, step: int) -> None:
        """The others hear of it before their gradients are synchronised, and so before their next update."""
        if step and step not in self._saved_after and self._rank.task.experiment.kind == MAIN:
            self._saved_after.add(step)
            for peer in self._peers:
                self._rank.channel.post(peer, "saved", step)

    def _is_due(self) -> bool:
        for peer in self._peers:
            while self._rank.channel.has(peer, "saved"):
                self._saved_after.add(self._rank.channel.take(peer, "saved").note)
        return self._watch.steps in self._saved_after

    def _add(self, state: list[Held]) -> None:
        if self._kept is None:
            self._kept, self._added = Kept(self._watch.steps, Data("batch", INPUT)), set()
        axes = {self._parameters.known(own).name: getattr(own, "split_axis", None) for own in self._parameters}
        for held in (held for held in state if held.key not in self._added and held.is_saved):
            self._added.add(held.key)
            row = _row_of(held, axes.get(held.name))
            row.part, row.start = held.place.part, held.place.start
            self._kept.rows.append(row)

    def see_batch(self, batch: Any) -> None:
        self._inputs += [own for own in tensors.tensors_in(batch) if own.stop_gradient and tensors.has_values(own)][:1]

    def begins_cycle(self) -> None:
        """Only a rank that has saved knows it now, before the forward pass writes the buffers."""
        self.ends()
        self._inputs = []
        if self._watch.steps in self._saved_after:
            self._add(self._holdings.weights(list(self._parameters)) + self._holdings.buffers())

    def _create_and_see(self, create: Any, *arguments: Any, **options: Any) -> None:
        """Paddle puts the state that it has loaded in place only now."""
        create(*arguments, **options)
        if self._is_due():
            with self._dispatch.hidden():
                self._add([held for held in self._holdings.state() if held.is_trained])
                assert self._kept is not None
                for tensor in self._inputs:
                    add_data(self._kept.batch, tensors.read(tensor))
        self._inputs = []

    def begins_update(self, optimizer: Any) -> None:
        self._holdings.optimizers = [optimizer]
        if "_create_accumulators" not in vars(optimizer):
            optimizer._create_accumulators = partial(self._create_and_see, optimizer._create_accumulators)
        if self._origins is None and self._is_due():
            # A copy of the model that has been evaluated is among the parameters, and has no gradients.
            trained = {id(own) for own in self._parameters if tensors.has_values(tensors.gradient_of(own))}
            self._origins = Origins(self._parameters, lambda tensor: id(tensor) in trained)

    def ends_update(self) -> None:
        if self._origins:
            self._dispatch.observers[self] = self._observe

    @own_work
    def _observe(self, entry: Entry, arguments: Arguments, options: Options, result: Any) -> None:
        if self._origins:
            self._origins.see_op(entry.op, tensors.tensors_in([arguments, options]), result, "", has_updated=True)

    def _add_averages(self, kept: Kept, origins: Origins) -> None:
        """They show themselves only as they are updated, so they are kept as the step ends, each with its weight."""
        for weight, tensor, _ in origins.averages.values():
            average = self._holdings.of(weight, tensor, False, AVERAGE)
            followed = self._holdings.of(weight, weight, False)
            if average and followed:
                kept.averages.append((_row_of(average, None), _row_of(followed, None)))

    def ends(self) -> None:
        self._dispatch.observers.pop(self, None)
        if self._kept and self._origins:
            with self._dispatch.hidden():
                self._add_averages(self._kept, self._origins)
        self._origins = None
        if self._kept:
            self._saved_after.discard(self._kept.step)
            self._rank.record(self._kept)
        self._kept = None
