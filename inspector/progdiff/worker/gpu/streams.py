"""Streams and events. A CPU does everything at once, so only transfers are ever waited for."""

import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, ClassVar


class Event:
    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._recorded = time.perf_counter()
        self.event_base = self

    def record(self, stream: Any = None) -> None:
        self._recorded = time.perf_counter()

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        """What it stands for has happened."""

    def elapsed_time(self, end_event: "Event") -> float:
        """In milliseconds."""
        return (end_event._recorded - self._recorded) * 1e3


class Stream:
    current: ClassVar["Stream"]
    #: Waits for the transfers that run in the background.
    wait_for_transfers: ClassVar[Callable[[], None]]
    cuda_stream = raw_stream = 0

    def __init__(self, device: Any = None, *arguments: Any, **options: Any) -> None:
        self.device = self.place = device
        self.stream_base = self

    def wait_event(self, event: Event) -> None:
        """It has happened."""

    def wait_stream(self, stream: "Stream") -> None:
        """It is idle."""

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        Stream.wait_for_transfers()


class AsyncLoad:
    """Copies between the GPU and the host, which are done at once."""

    def offload(self, target: Any, source: Any) -> SimpleNamespace:
        source.detach().clone()._share_underline_tensor_to(target)
        waits = ("is_completed", "wait", "cpu_wait", "cuda_wait", "synchronize")
        return SimpleNamespace(**dict.fromkeys(waits, lambda: True))

    reload = offload


def set_stream(stream: Stream) -> Stream:
    previous, Stream.current = Stream.current, stream
    return previous


class StreamGuard:
    def __init__(self, stream: Stream | None = None) -> None:
        self._other = stream

    def __enter__(self) -> None:
        self._other = set_stream(self._other or Stream.current)

    def __exit__(self, *raised: Any) -> None:
        self.__enter__()
