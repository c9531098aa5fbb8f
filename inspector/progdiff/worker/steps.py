"""Where an eager script is in its steps, told from plain events. It needs no Paddle.

A cycle is what a script does from the first use of a model until it next trains one after an update. So what follows
`optimizer.step()`, such as a broadcast of the new weights, belongs to the cycle of that update. The cycles of one
optimizer, which sets the pace, are the script's steps.
"""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any


class Stage(Enum):
    BEFORE_FIRST = auto()
    FORWARD = auto()
    AFTER_BACKWARD = auto()
    UPDATED = auto()


class Position:
    def __init__(self) -> None:
        self.stage = Stage.BEFORE_FIRST
        #: The number of the cycle that is under way.
        self.cycle = 0
        #: In this cycle.
        self.passes = self.updates = 0

    @property
    def is_between_cycles(self) -> bool:
        return self.stage in (Stage.BEFORE_FIRST, Stage.UPDATED)

    @property
    def cycle_of_data(self) -> int:
        """A batch is made before its cycle begins."""
        return self.cycle + self.is_between_cycles

    def trains(self, uses_earlier_result: bool = False) -> bool:
        """Whether that begins a cycle. One goes on past an update if it uses a result from before, as a GAN's does."""
        begins = self.is_between_cycles and not uses_earlier_result
        if begins:
            self.cycle, self.passes, self.updates = self.cycle + 1, 0, 0
        self.stage = Stage.FORWARD
        return begins

    def has_run_backward(self) -> None:
        self.stage, self.passes = Stage.AFTER_BACKWARD, self.passes + 1

    def has_updated(self) -> None:
        self.stage, self.updates = Stage.UPDATED, self.updates + 1


@dataclass(eq=False)
class Learner:
    """An optimizer, and the cycles that it ends."""

    optimizer: Any
    #: Where it first updated.
    line: str | None
    #: How many steps there had been when it was made.
    made_after: int | None = None
    parameters: list[Any] = field(default_factory=list)
    #: Whether any other rank has a part in it. A reference model is trained by each rank for itself.
    is_distributed: bool = False
    cycles: int = 0
    #: The first also creates optimizer state and exchanges shapes, so the second is the typical one.
    recorded: int = 0
    #: The text of its traces, by kind of step.
    traces: dict[str, str] = field(default_factory=dict)


class Pace:
    def __init__(self, patience: int) -> None:
        """After `patience` cycles without it, the script has left the pacing learner for good."""
        self._patience, self._idle_cycles = patience, 0
        #: The one whose trace is the job's main program, and the one whose cycles are now counted as steps.
        self.main: Learner | None = None
        self.pacing: Learner | None = None

    def is_reference(self, learner: Learner) -> bool:
        return not learner.is_distributed and self.main is not None and self.main.is_distributed

    def would_be_main(self, learner: Learner) -> bool:
        return self.main is None or (learner.is_distributed and not self.main.is_distributed)

    def updates(self, learner: Learner, steps: int, is_first_in_cycle: bool) -> None:
        if self.would_be_main(learner):
            self.main = self.pacing = learner
        elif is_first_in_cycle and (learner is self.main or learner.is_distributed):
            is_rebuilt = learner.made_after == steps > 0
            if is_rebuilt or self._idle_cycles >= self._patience > 0:
                self.pacing, self._idle_cycles = learner, 0

    def ends_cycle(self, learner: Learner) -> bool:
        """Whether that was a step."""
        learner.cycles += 1
        self._idle_cycles = 0 if learner is self.pacing else self._idle_cycles + 1
        return learner is self.pacing
