"""What the training loop needs from a mode, and the pieces that all modes share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import paddle

from progdiff.runner.layout import Layout
from progdiff.runner.worker.models.context import Batch
from progdiff.runner.worker.rank import Rank

#: The profile of one op of the main program: its block, its index, and seconds in an average step.
OpTime = dict[str, float]
_DEFAULT_RATES = {"adam": 3e-3, "adamw": 3e-3, "momentum": 0.02, "sgd": 0.05}
#: BERT's value. Adam's default of 1e-8 turns the rounding noise in a zero gradient into a full-size update.
_EPSILON = 1e-6


@dataclass
class StepResult:
    #: None on a pipeline stage that does not compute it.
    loss: float | None
    metrics: dict[str, float] = field(default_factory=dict)


class Trainer:
    """One rank's model under one variant. The constructor builds it and writes the dumps that need no training."""

    #: Steps for each update.
    merged_steps = 1
    #: Whether replicas are meant to differ between synchronisations.
    averages_parameters = False
    make_batch: Callable[[Any, int], Batch]
    schedule: Any = None

    def __init__(self, rank: Rank) -> None:
        self.rank, self.task = rank, rank.task
        self.layout = Layout.of(self.task.ranks, self.task.settings)
        #: Samples that this rank takes in one step.
        self.batch_size = self.task.batch_size

    def start(self) -> None:
        """Connect to the other ranks and set the initial weights."""

    def step(self, batch: Batch) -> StepResult:
        raise NotImplementedError

    def parameters(self) -> dict[str, Any]:
        """This rank's parameters as arrays. Part i of a split one is named `name#i`."""
        raise NotImplementedError

    def observe(self) -> dict[str, Any]:
        """What else is worth recording after a step."""
        return {}

    def profile(self, batches: list[Batch]) -> list[OpTime]:
        return []

    def batch(self, step: int, index: int, samples: int) -> Batch:
        """Batch `index` of a step. It is the same in every variant."""
        return self.make_batch(np.random.default_rng([self.task.seed, step, index]), samples)

    @property
    def place(self) -> Any:
        if self.task.device == "gpu":
            return paddle.CUDAPlace(paddle.distributed.ParallelEnv().device_id)
        return paddle.CPUPlace()

    def wait_for_device(self) -> None:
        if self.task.device == "gpu":
            paddle.device.cuda.synchronize(self.place)

    def peak_memory(self) -> int:
        if self.task.device == "gpu":
            return int(paddle.device.cuda.max_memory_allocated(self.place))
        return int(paddle.base.core.host_memory_stat_peak_value("Allocated", 0))

    def make_optimizer(self, learning_rate: Any, grad_clip: Any, **options: Any) -> Any:
        name = self.task.optimizer
        self.schedule = learning_rate if isinstance(learning_rate, paddle.optimizer.lr.LRScheduler) else None
        options |= {"learning_rate": learning_rate or _DEFAULT_RATES[name], "grad_clip": grad_clip or None}
        if name in ("momentum", "sgd"):
            return (paddle.optimizer.Momentum if name == "momentum" else paddle.optimizer.SGD)(**options)
        return (paddle.optimizer.AdamW if name == "adamw" else paddle.optimizer.Adam)(epsilon=_EPSILON, **options)


def part_of(whole: Any, shape: list[int], part: int) -> Any:
    """Part `part` of a parameter that is split into pieces of this shape."""
    return whole[
        tuple(
            slice(None) if size == full else slice(part * size, (part + 1) * size)
            for size, full in zip(shape, whole.shape)
        )
    ]


def micro_batches(batch: Batch, count: int) -> list[Batch]:
    return [dict(zip(batch, parts)) for parts in zip(*(np.split(values, count) for values in batch.values()))]


def as_float(value: Any) -> float:
    return float(np.asarray(value, dtype="float64").mean())
