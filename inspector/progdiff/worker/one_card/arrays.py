"""The summaries of a static program's steps, which are judged by their losses and updates."""

import zlib
from typing import Any

import numpy as np

from progdiff.ir import values
from progdiff.worker.one_card.summaries import Row, StepSummaries, pieces_of_array, summarise
from progdiff.worker.rank import Rank


class ArraySteps:
    def __init__(self, rank: Rank, parameters: dict[str, Any], merged_steps: int) -> None:
        """Part i of a split parameter is named `name#i`."""
        self._rank, self._before, self._summaries, self._updates = rank, parameters, StepSummaries(), 0
        self._merged_steps = merged_steps
        #: Of all that has been fed since the last update.
        self._checksum = 0
        self._add(values.WEIGHTS, parameters)

    def _add(self, phase: str, arrays: dict[str, Any]) -> None:
        for key, array in arrays.items():
            name, _, part = key.partition("#")
            self._summaries.add(Row(phase, name, summarise(pieces_of_array(array)), part))

    def see_batch(self, feed: dict[str, Any]) -> None:
        self._add(values.BATCH, {name: np.asarray(array) for name, array in feed.items()})
        for name in sorted(feed):
            self._checksum = zlib.crc32(np.ascontiguousarray(feed[name]), self._checksum)

    def see_loss(self, loss: float) -> None:
        self._add(values.FORWARD, {values.LOSS: np.array([loss])})

    def see_gradients(self, gradients: dict[str, Any]) -> None:
        self._add(values.BACKWARD, gradients)

    def see_update(self, parameters: dict[str, Any], is_skipped: bool, **details: Any) -> None:
        kept = parameters.keys() & self._before.keys()
        self._add(values.UPDATE, {key: array - self._before[key] for key, array in parameters.items() if key in kept})
        self._before, self._updates = parameters, self._updates + 1
        details, self._checksum = details | {"checksum": self._checksum}, 0
        self._summaries.report(self._rank, self._updates * self._merged_steps, skipped=is_skipped, **details)
