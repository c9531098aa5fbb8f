"""A pipeline that a script makes of its own sends and receives. Paddle gives each stage's parameters the same names."""

import importlib
import sys
import traceback
from contextlib import suppress
from typing import Any

from progdiff.ir.authors import is_users
from progdiff.worker.eager.cycles import Cycle
from progdiff.worker.patches import wrap
from progdiff.worker.rank import Rank


def _place() -> tuple[tuple[str, int], ...]:
    stack = traceback.walk_stack(sys._getframe())
    return tuple((frame.f_code.co_filename, line) for frame, line in stack if is_users(frame.f_code.co_filename))


class OwnStages:
    """Learns from the first step."""

    def __init__(self, rank: Rank) -> None:
        self._rank, self._is_learning = rank, True
        #: The places in the script that transfer before any model is called.
        self._openings: set[object] = set()
        self._upstream: int | None = None
        #: The stages that the script has given to one of Paddle's semi-automatic schedules.
        self._declared: list[int] = []
        #: The rank of its pipeline's first stage.
        self.first_rank = rank.number
        self._has_sent = self._has_received = self._is_stage = False

    def install(self) -> None:
        with suppress(ImportError):  # only Paddle 3 has these schedules
            module = importlib.import_module("paddle.distributed.auto_parallel.pipelining.stage")
            wrap(module.PipelineStage, "__init__", self._make_stage)

    def _make_stage(self, make: Any, stage: Any, *arguments: Any, **options: Any) -> None:
        make(stage, *arguments, **options)
        self._declared.append(stage.stage_index)

    def opens_a_step(self, cycle: Cycle | None) -> bool:
        """Asked of a transfer that the script makes outside its models."""
        if self._is_learning and not (cycle and cycle.layers):
            self._openings.add(_place())
        return bool(self._openings) and _place() in self._openings

    def see_receive(self, peer: int, cycle: Cycle | None) -> None:
        self._has_received = True
        if self._is_learning and not (cycle and cycle.layers):
            self._upstream = peer

    def see_send(self, has_run_backward: bool) -> None:
        self._is_stage |= self._upstream is not None and has_run_backward
        if not self._has_sent:
            self._has_sent = True
            for peer in set(range(self._rank.task.ranks)) - {self._rank.number}:
                self._rank.channel.post(peer, "upstream", self._upstream)

    def see_backward_from_gradient(self) -> None:
        self._is_stage |= self._has_sent and self._has_received

    def conclude(self) -> int | None:
        """This rank's stage, if it is one."""
        self._is_learning, passed, upstream = False, {self._rank.number}, self._upstream
        if self._declared:
            return min(self._declared)
        while self._is_stage and upstream is not None and upstream not in passed:
            passed.add(upstream)
            self.first_rank = upstream
            upstream = self._rank.channel.receive(upstream, "upstream", f"waits for rank {upstream} to send").note
        return len(passed) - 1 if self._is_stage else None
