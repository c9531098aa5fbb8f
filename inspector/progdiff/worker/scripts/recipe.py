"""What a shipped script is told to train, and the data and optimizer that all modes share."""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle

from progdiff.ir.run import Settings
from progdiff.protocol.layout import Layout
from progdiff.worker.models.context import Batch

_DEFAULT_RATES = {"adam": 3e-3, "adamw": 3e-3, "momentum": 0.02, "sgd": 0.05}
#: BERT's value. Adam's default of 1e-8 turns the rounding noise in a zero gradient into a full-size update.
_EPSILON = 1e-6


@dataclass
class Recipe:
    model: str
    optimizer: str
    steps: int
    batch_size: int
    dropout: float | None
    seed: int
    strategies: list[str]
    settings: Settings

    @staticmethod
    def from_arguments() -> "Recipe":
        paddle.set_device(f"gpu:{paddle.distributed.ParallelEnv().device_id}")
        return Recipe(**json.loads(sys.argv[1]))

    @property
    def layout(self) -> Layout:
        ranks = paddle.distributed.get_world_size()
        return Layout.of(ranks, self.settings if ranks > 1 else {})

    def setting(self, strategy: str, name: str, default: Any = None) -> Any:
        return self.settings.get(strategy, {}).get(name, default)

    def batch(self, make: Callable[[Any, int], Batch], step: int, samples: int | None = None) -> Batch:
        """This rank's batch of a step. It is the same in every variant."""
        own = self.layout.batch_of(paddle.distributed.get_rank())
        return make(np.random.default_rng([self.seed, step, own]), samples or self.batch_size)

    def seed_dropout(self) -> None:
        """Ranks with different data get different masks."""
        paddle.seed(self.seed + 1 + self.layout.batch_of(paddle.distributed.get_rank()))

    def make_optimizer(self, learning_rate: Any, grad_clip: Any, **options: Any) -> Any:
        name = self.optimizer
        options |= {"learning_rate": learning_rate or _DEFAULT_RATES[name], "grad_clip": grad_clip or None}
        if name in ("momentum", "sgd"):
            return (paddle.optimizer.Momentum if name == "momentum" else paddle.optimizer.SGD)(**options)
        return (paddle.optimizer.AdamW if name == "adamw" else paddle.optimizer.Adam)(epsilon=_EPSILON, **options)


def advance(schedule: Any) -> None:
    if isinstance(schedule, paddle.optimizer.lr.LRScheduler):
        schedule.step()
