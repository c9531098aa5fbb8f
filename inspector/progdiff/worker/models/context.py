"""What a model function is given, and what it hands back."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import paddle

Batch = dict[str, Any]


@dataclass
class ModelContext:
    #: Samples in one run of the forward pass.
    batch_size: int
    #: Pipeline stages, and ranks that each split layer is divided over.
    stages: int = 1
    split: int = 1
    #: The dropout rate that the user asked for, if any.
    dropout: float | None = None
    #: Training steps, for learning rate schedules.
    steps: int = 1

    def stage_of(self, layer: int, layers: int) -> int:
        return min(layer * self.stages // layers, self.stages - 1)

    def stage(self, layer: int, layers: int) -> AbstractContextManager[None]:
        """Ops made inside belong to the stage that layer `layer` of `layers` falls in."""
        if self.stages == 1:
            return nullcontext()
        guard: AbstractContextManager[None] = paddle.static.device_guard(f"gpu:{self.stage_of(layer, layers)}")
        return guard


@dataclass
class Model:
    loss: Any
    #: (numpy Generator, samples) -> feed. Without it, the data variables are fed random numbers.
    batch: Callable[[Any, int], Batch] | None = None
    checkpoints: list[Any] = field(default_factory=list)
    metrics: dict[str, Any] = field(default_factory=dict)
    #: A number or an LRScheduler.
    learning_rate: Any = None
    grad_clip: Any = None
    #: Called with (main, startup) after Fleet has rewritten them: the place for a pass of one's own.
    after_minimize: Callable[[Any, Any], None] | None = None
