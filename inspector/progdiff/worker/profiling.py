"""Times ops with Paddle's profiler, and joins them to the ops of the dump."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from paddle import profiler

from progdiff.ir.run import OpTime
from progdiff.worker.failures import summarise

#: The executor adds and skips a few ops of its own, so an event may be this far ahead in the program.
_LOOK_AHEAD = 4


@dataclass
class Expected:
    """An op that will run, where it stands in the dump, and the ops of its sub-block."""

    type: str
    place: tuple[int, int]
    inner: list["Expected"] = field(default_factory=list)


def _operators(node: Any) -> Iterator[Any]:
    if node.type == profiler.TracerEventType.Operator:
        yield node
    for child in node.children_node:
        yield from _operators(child)


def _device_nanoseconds(node: Any) -> int:
    kernels = [kernel for call in node.runtime_node for kernel in call.device_node]
    return int(
        sum(kernel.end_ns - kernel.start_ns for kernel in kernels) + sum(map(_device_nanoseconds, node.children_node))
    )


def _join(events: list[Any], expected: list[Expected], totals: Counter[tuple[int, int]], on_gpu: bool) -> None:
    at = cursor = 0
    while at < len(events):
        event, end = events[at], at + 1
        while end < len(events) and events[end].end_ns <= event.end_ns:
            end += 1
        name = event.name.rstrip("_")
        ahead = next(
            (ahead for ahead, op in enumerate(expected[cursor : cursor + _LOOK_AHEAD]) if op.type.rstrip("_") == name),
            None,
        )
        if ahead is not None:
            op, cursor = expected[cursor + ahead], cursor + ahead + 1
            if op.inner:
                # A control op is reported twice, one event inside the other.
                is_doubled = end > at + 1 and events[at + 1].name == event.name
                _join(events[at + 1 + is_doubled : end], op.inner, totals, on_gpu)
            else:
                totals[op.place] += _device_nanoseconds(event) if on_gpu else event.end_ns - event.start_ns
        at = end


def per_step(nanoseconds: Counter[tuple[int, int]], steps: int) -> list[OpTime]:
    return [
        {"block": block, "index": index, "seconds": total / steps / 1e9}
        for (block, index), total in sorted(nanoseconds.items())
    ]


def time_ops(run_steps: Callable[[], None], expected: list[Expected], steps: int, on_gpu: bool) -> list[OpTime] | str:
    """`expected` lists what `run_steps` runs, in order. On a GPU, an op's time is that of its kernels.

    If the profiler cannot start, the result is the reason. The steps run all the same, since peers wait for them.
    """
    targets = [profiler.ProfilerTarget.CPU, *([profiler.ProfilerTarget.GPU] if on_gpu else [])]
    try:
        session = profiler.Profiler(targets=targets, on_trace_ready=lambda _: None)
        session.start()
    except Exception as error:
        run_steps()
        return summarise(error)
    run_steps()
    session.stop()
    events = [event for thread in session.profiler_result.get_data().values() for event in _operators(thread)]
    totals: Counter[tuple[int, int]] = Counter()
    _join(sorted(events, key=lambda event: (event.start_ns, -event.end_ns)), expected, totals, on_gpu)
    return per_step(totals, steps)
