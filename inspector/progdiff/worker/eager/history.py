"""Keeps each step's exchanges, so that a step that hangs can be set beside the last good one."""

import sys
from typing import Any, NamedTuple

import paddle

from progdiff.worker import patches
from progdiff.worker.eager.listener import Listener
from progdiff.worker.eager.probes import Probes
from progdiff.worker.ops.group_calls import Exchange
from progdiff.worker.ops.tensors import tensors_in
from progdiff.worker.rank import Rank
from progdiff.worker.source_lines import line_of_frame
from progdiff.worker.steps import Position


class Done(NamedTuple):
    op: str
    line: str | None
    is_in_backward: bool


class History(Listener):
    def __init__(self, rank: Rank, probes: Probes, position: Position) -> None:
        self._rank, self._probes, self._position = rank, probes, position
        self._exchanges: list[list[Done]] = [[], []]
        #: For each line that applies a PyLayer, whether its input needs a gradient.
        self._applied: list[dict[str | None, bool]] = [{}, {}]
        apply = paddle.autograd.PyLayer.apply.__func__
        patches.assign(
            paddle.autograd.PyLayer,
            "apply",
            classmethod(lambda *given, **options: self._apply(apply, *given, **options)),
        )

    def _apply(self, apply: Any, kind: Any, /, *arguments: Any, **options: Any) -> Any:
        if paddle.is_grad_enabled() and not self._probes.is_in_backward:
            needs_gradient = not all(tensor.stop_gradient for tensor in tensors_in([arguments, options]))
            self._applied[1][line_of_frame(sys._getframe())] = needs_gradient
        return apply(kind, *arguments, **options)

    def begins_cycle(self) -> None:
        self._exchanges, self._applied = [self._exchanges[1], []], [self._applied[1], {}]

    def exchanges(self, exchange: Exchange) -> None:
        self._exchanges[1].append(Done(exchange.op, line_of_frame(sys._getframe()), self._probes.is_in_backward))

    def stands_still(self) -> None:
        good, now = self._exchanges
        at = next((at for at, (before, after) in enumerate(zip(good, now)) if before != after), None)
        if at is None or self._position.cycle < 3:  # the first step exchanges more
            return
        is_left_out = now[at] in good[at:]
        done = good[at] if is_left_out else now[at]
        told = (
            f"{'left out' if is_left_out else 'added'} the {'backward ' * done.is_in_backward}{done.op} at {done.line}"
        )
        lost = (line for line, had in self._applied[0].items() if had and self._applied[1].get(line) is False)
        if is_left_out and done.is_in_backward and (line := next(lost, None)):
            told += f", since the input of the call at {line} has lost its gradient"
        self._rank.tell(unlike_last_step=[(self._rank.number, told)])
