"""The data that each rank's steps take in, and the same data for one card.

Data is caught where it becomes a tensor (a source), so that all which the script derives from it follows. It is caught
again where it meets the model or its output (an entry), for a script that takes a rank's share out of a larger tensor.
Both are known by their line, and by how often that line was reached in the step.
"""

from typing import Any

import numpy as np

from progdiff.recording.experiments import REPLICAS, UNTOUCHED, Experiment
from progdiff.worker.one_card.tape import Page, Stored, Tape

LOADER, SOURCE, ENTRY = "loader", "source", "entry"
#: A larger tensor is a data set or a table. One card makes its own.
MOST_BYTES = 2**27
#: It stands for a model's argument that is None.
NO_ARGUMENT = np.zeros((0, 0, 0, 0, 0, 0, 0))


def _are_equal(stored: list[Stored]) -> bool:
    return len({(own.digest, own.place.shape) for own in stored}) == 1


class Replayed:
    def __init__(self, tape: Tape, pages: dict[int, Page], experiment: Experiment, copy: int | None) -> None:
        """It joins the batches of all groups of ranks, or as one of several copies takes that of one."""
        self._tape, self._rung, self._copy = tape, experiment.rung, copy
        #: By key, group and rank.
        self._recorded: dict[str, list[list[Stored]]] = {}
        for at, group in enumerate(experiment.groups):
            for key, stored in (item for rank in group if rank in pages for item in pages[rank].data.items()):
                self._recorded.setdefault(key, [[] for _ in experiment.groups])[at].append(stored)
        firsts = ([held[0] for held in by_group if held] for by_group in self._recorded.values())
        #: The lengths of the tensors that differ between the groups.
        self._batch_sizes = {own[0].place.shape[0] for own in firsts if own[0].place.shape and not _are_equal(own)}

    def are_samples(self, key: str) -> bool:
        """Whether a source gave each group its own. The stages of a pipeline may each make others."""
        groups = self._recorded.get(key, [[]])
        if not all(groups) or not all(map(_are_equal, groups)):
            return False
        return len(groups) == 1 or not _are_equal([held[0] for held in groups])

    def in_place_of(self, kind: str, key: str, shape: tuple[int, ...]) -> Any:
        """None where one card is to go on with its own."""
        groups = self._recorded.get(key, [[]])
        groups = groups if self._copy is None else groups[self._copy : self._copy + 1]
        if self._rung == UNTOUCHED or not groups or not all(groups):
            return None
        firsts = [held[0] for held in groups]
        theirs = firsts[0].place.shape
        if NO_ARGUMENT.shape in (shape, *(own.place.shape for own in firsts)):
            return self._tape.array(firsts[0]) if self._rung == REPLICAS else None
        is_split_among_peers = not all(map(_are_equal, groups)) and theirs != shape
        if any(len(own.place.shape) != len(shape) for own in firsts) or (is_split_among_peers and kind != LOADER):
            return None
        if kind == ENTRY and (not shape or theirs[1:] != shape[1:]):
            return None
        if _are_equal(firsts) and not (shape and theirs[0] in self._batch_sizes):
            is_own_larger = theirs != shape and len(firsts) > 1 and kind != LOADER
            return None if is_own_larger else self._tape.array(firsts[0])
        can_be_joined = shape and all(own.place.shape[1:] == theirs[1:] for own in firsts)
        return np.concatenate([self._tape.array(own) for own in firsts]) if can_be_joined else None
