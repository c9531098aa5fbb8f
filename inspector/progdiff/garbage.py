"""Programs and logs are millions of small objects that live to the end, so collecting often would only cost time."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


def collect_seldom() -> None:
    gc.set_threshold(1_000_000, 100, 100)


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """For a call from someone else's program, whose settings stay its own."""
    thresholds = gc.get_threshold()
    collect_seldom()
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
