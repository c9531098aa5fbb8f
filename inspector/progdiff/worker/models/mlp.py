"""A small classifier of four two-layer blocks, which learns a fixed random linear rule."""

from typing import Any

import numpy as np
import paddle

from progdiff.worker.models.context import Batch, ModelContext
from progdiff.worker.models.network import Dense, Network, cross_entropy

WIDTH, HIDDEN, CLASSES, BLOCKS = 32, 128, 4, 4


class Block(paddle.nn.Layer):  # type: ignore[misc]
    def __init__(self, context: ModelContext, name: str) -> None:
        super().__init__()
        self.up = Dense(context, f"{name}.up", WIDTH, HIDDEN, split_axis=1)
        self.down = Dense(context, f"{name}.down", HIDDEN, WIDTH, split_axis=0)
        self.dropout = paddle.nn.Dropout(context.dropout) if context.dropout else None

    def forward(self, x: Any) -> Any:
        # SiLU has no kink, at which rounding alone could part two runs that should be equal.
        x = self.down(paddle.nn.functional.silu(self.up(x)))
        return self.dropout(x) if self.dropout else x


class Mlp(Network):
    inputs = {"x": ([WIDTH], "float32"), "label": ([1], "int64")}
    embedded_inputs = ("x",)

    def __init__(self, context: ModelContext) -> None:
        super().__init__(context)
        self.blocks = paddle.nn.LayerList(
            [Block(context, f"block{index}") for index in range(max(BLOCKS, context.stages))]
        )
        self.classifier = Dense(context, "classifier", WIDTH, CLASSES)

    def batch(self, rng: Any, samples: int) -> Batch:
        centres = np.random.default_rng(0).standard_normal((CLASSES, WIDTH))
        label = rng.integers(CLASSES, size=(samples, 1))
        return {"x": (centres[label[:, 0]] + rng.standard_normal((samples, WIDTH))).astype("float32"), "label": label}

    def embed(self, data: Batch) -> Any:
        return data["x"]

    def head(self, hidden: Any, data: Batch) -> tuple[Any, dict[str, Any]]:
        return paddle.mean(cross_entropy(self.classifier(hidden), data["label"])), {}
