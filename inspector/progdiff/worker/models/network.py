"""The base of the built-in models. They are Layers, so that one definition serves static, PIR and eager mode."""

from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import paddle

from progdiff.worker.models.context import Batch, Model, ModelContext


def named(name: str, scale: float | None = None) -> Any:
    """Fixed names let a split or staged model load the plain model's initial weights."""
    return paddle.ParamAttr(name=name, initializer=paddle.nn.initializer.Normal(0, scale) if scale else None)


class Dense(paddle.nn.Layer):  # type: ignore[misc]
    """A linear layer. `split_axis` says how tensor parallelism divides its weight: 1 by columns, 0 by rows."""

    def __init__(
        self, context: ModelContext, name: str, inputs: int, outputs: int, split_axis: int | None = None
    ) -> None:
        super().__init__()
        self.split_axis, self.size = split_axis, (inputs, outputs)
        self.parts = context.split if split_axis is not None else 1
        self.attrs = {"weight_attr": named(f"{name}.w", inputs**-0.5), "bias_attr": named(f"{name}.b")}
        if self.parts == 1:
            self.linear = paddle.nn.Linear(inputs, outputs, **self.attrs)

    def forward(self, x: Any) -> Any:
        if self.parts == 1:
            return self.linear(x)
        return paddle.distributed.split(
            x, self.size, "linear", self.split_axis, self.parts, self.split_axis == 0, **self.attrs
        )


class Network(paddle.nn.Layer):  # type: ignore[misc]
    """embed, then `blocks` one after another, then head. Blocks are the checkpoints and the stage cuts."""

    #: Each input's shape for one sample, and its dtype.
    inputs: dict[str, tuple[list[int], str]]
    #: The inputs that `embed` reads; `head` reads the rest.
    embedded_inputs: Collection[str]
    blocks: Any
    #: The global norm to clip gradients to, if any.
    clip_norm: float | None = None

    def __init__(self, context: ModelContext) -> None:
        super().__init__()
        self.context = context

    def batch(self, rng: Any, samples: int) -> Batch:
        raise NotImplementedError

    def learning_rate(self) -> Any:
        return None

    def grad_clip(self) -> Any:
        return self.clip_norm and paddle.nn.ClipGradByGlobalNorm(self.clip_norm)

    def embed(self, data: Batch) -> Any:
        raise NotImplementedError

    def head(self, hidden: Any, data: Batch) -> tuple[Any, dict[str, Any]]:
        """The loss and the metrics."""
        raise NotImplementedError

    def forward(self, data: Batch) -> tuple[Any, dict[str, Any], list[Any]]:
        """The loss, the metrics and the checkpoints."""
        count = len(self.blocks)
        with self._stage(0):
            checkpoints = [self.embed(data)]
        for index, block in enumerate(self.blocks):
            with self._stage(index):
                checkpoints.append(block(checkpoints[-1]))
        with self._stage(count - 1):
            return (*self.head(checkpoints[-1], data), checkpoints[1:])

    def _stage(self, block: int) -> AbstractContextManager[None]:
        return nullcontext() if paddle.in_dynamic_mode() else self.context.stage(block, len(self.blocks))

    def build_static(self) -> Model:
        if self.context.stages > len(self.blocks):
            raise ValueError(f"this model has {len(self.blocks)} blocks, too few for {self.context.stages} stages")
        size = self.context.batch_size
        data = {name: paddle.static.data(name, [size, *shape], dtype) for name, (shape, dtype) in self.inputs.items()}
        loss, metrics, checkpoints = self.forward(data)
        return Model(loss, self.batch, checkpoints, metrics, self.learning_rate(), self.grad_clip())


def cross_entropy(logits: Any, labels: Any) -> Any:
    """Per sample. `labels` ends in a dimension of 1."""
    return paddle.nn.functional.softmax_with_cross_entropy(logits, labels)


def accuracy(logits: Any, labels: Any) -> Any:
    return paddle.mean(paddle.cast(paddle.equal(paddle.argmax(logits, axis=-1, keepdim=True), labels), "float32"))
