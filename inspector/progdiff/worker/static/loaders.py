"""Sees the batches that a program pulls from a DataLoader, which never pass through `Executor.run`."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from progdiff.worker import patches
from progdiff.worker.compat import base
from progdiff.worker.static.rewriting import Feed


class LoaderTap:
    def __init__(self) -> None:
        #: For each reader, the batches that are on their way to the program.
        self._queued: dict[str, deque[Feed]] = {}
        patches.wrap(base.reader.GeneratorLoader, "_start", self._start)

    def _start(self, start: Any, loader: Any) -> None:
        if not loader._iterable:
            source = getattr(loader._tensor_reader, "tapped", loader._tensor_reader)
            names, queued = [var.name for var in loader._feed_list], deque[Feed]()
            self._queued[loader._reader.name] = queued

            def batches() -> Iterator[Any]:
                for batch in source():
                    queued.append(
                        {
                            name: values.copy() if hasattr(values, "copy") else values
                            for name, values in zip(names, batch)
                        }
                    )
                    yield batch

            vars(batches)["tapped"] = source
            loader._tensor_reader = batches
        start(loader)

    def take(self, reader: str, count: int) -> list[Feed]:
        """The batches that a run has just used."""
        queued = self._queued.get(reader, deque())
        return [queued.popleft() for _ in range(min(count, len(queued)))]
