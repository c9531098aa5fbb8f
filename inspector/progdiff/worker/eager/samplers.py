"""Which samples a DataLoader's batch was made of. Augmentation changes a batch's values, and not these."""

import importlib
import mmap
import zlib
from collections import deque
from collections.abc import Iterator
from typing import Any

from progdiff.recording.records import Sampled
from progdiff.worker import patches
from progdiff.worker.one_card.generators import global_states
from progdiff.worker.one_card.sources import loader_iterators

_FETCHES_WATCHED = 8
_KEPT_AS = "progdiff_sampler"


def _noting(batches: Iterator[Any], waiting: deque[Sampled]) -> Iterator[Any]:
    before, is_drawn = global_states(), None
    for indices in batches:
        if is_drawn is None:  # a sampler shuffles before it gives its first batch
            is_drawn = global_states() != before
        is_stream = isinstance(indices, list) and None in indices[:1]
        waiting.append(Sampled(None if is_stream else zlib.crc32(repr(indices).encode()), is_drawn))
        yield indices


def _follow(iterator: Any, batches: Iterator[Any]) -> None:
    """A loader reads ahead, and hands its batches out in the sampler's order."""
    waiting = deque[Sampled]()
    vars(iterator)[_KEPT_AS] = _noting(batches, waiting), waiting


class Samplers:
    def __init__(self) -> None:
        self._latest: Sampled | None = None
        #: Whether a stream has drawn random numbers. It may do so in a forked worker, which shares this byte.
        self._has_stream_drawn, self._fetches = mmap.mmap(-1, 1), 0

    def install(self) -> None:
        for kind in loader_iterators():
            patches.assign(kind, "_sampler_iter", property(lambda iterator: vars(iterator)[_KEPT_AS][0], _follow))
            patches.wrap(kind, "__next__", self._load)
        patches.wrap(
            importlib.import_module("paddle.io.dataloader.fetcher")._IterableDatasetFetcher, "fetch", self._fetch
        )

    def _fetch(self, fetch: Any, *arguments: Any, **options: Any) -> Any:
        self._fetches += 1
        before = global_states() if self._fetches <= _FETCHES_WATCHED else None
        batch = fetch(*arguments, **options)
        if before and before != global_states():
            self._has_stream_drawn[0] = 1
        return batch

    def _load(self, load: Any, iterator: Any) -> Any:
        batch, waiting = load(iterator), vars(iterator)[_KEPT_AS][1]
        self._latest = waiting.popleft() if waiting else None
        if self._latest and self._latest.checksum is None:
            self._latest = Sampled(None, bool(self._has_stream_drawn[0]))
        return batch

    def take(self) -> Sampled | None:
        """Of the latest batch, if one has been loaded since the last call."""
        latest, self._latest = self._latest, None
        return latest
