"""The transformer that BERT, ERNIE and GPT share."""

from dataclasses import dataclass
from typing import Any

import paddle

from progdiff.worker.models.context import Batch, ModelContext
from progdiff.worker.models.network import Dense, Network, named


@dataclass(frozen=True)
class Size:
    layers: int
    width: int
    heads: int
    vocabulary: int
    length: int
    peak_rate: float


SIZES = {
    "tiny": Size(2, 64, 4, 512, 16, 5e-3),
    "base": Size(12, 768, 12, 30522, 128, 1e-4),
    "large": Size(24, 1024, 16, 30522, 128, 1e-4),
}


def layer_norm(name: str, width: int) -> Any:
    return paddle.nn.LayerNorm(width, weight_attr=named(f"{name}.scale"), bias_attr=named(f"{name}.shift"))


def embedding(name: str, rows: int, width: int) -> Any:
    return paddle.nn.Embedding(rows, width, weight_attr=named(name, 0.02))


class Layer(paddle.nn.Layer):  # type: ignore[misc]
    def __init__(self, context: ModelContext, name: str, size: Size, dropout: float, causal: bool) -> None:
        super().__init__()
        if size.heads % context.split:
            raise ValueError(f"{size.heads} attention heads cannot be split over {context.split} ranks")
        self.size, self.heads, self.rate, self.causal = size, size.heads // context.split, dropout, causal
        width = size.width
        self.query, self.key, self.value = (
            Dense(context, f"{name}.{part}", width, width, 1) for part in ("query", "key", "value")
        )
        self.merge = Dense(context, f"{name}.merge", width, width, 0)
        self.up, self.down = (
            Dense(context, f"{name}.up", width, 4 * width, 1),
            Dense(context, f"{name}.down", 4 * width, width, 0),
        )
        self.attention_norm, self.output_norm = (
            layer_norm(f"{name}.attention_norm", width),
            layer_norm(f"{name}.output_norm", width),
        )

    def _drop(self, x: Any) -> Any:
        return paddle.nn.functional.dropout(x, self.rate) if self.rate else x

    def _attend(self, x: Any) -> Any:
        length, depth = self.size.length, self.size.width // self.size.heads
        query, key, value = (
            paddle.transpose(paddle.reshape(project(x), [0, length, self.heads, depth]), [0, 2, 1, 3])
            for project in (self.query, self.key, self.value)
        )
        scores = paddle.matmul(paddle.scale(query, depth**-0.5), key, transpose_y=True)
        if self.causal:
            scores = scores + paddle.triu(paddle.full([length, length], -1e4, scores.dtype), 1)
        mixed = paddle.matmul(self._drop(paddle.nn.functional.softmax(scores)), value)
        return self.merge(paddle.reshape(paddle.transpose(mixed, [0, 2, 1, 3]), [0, length, self.heads * depth]))

    def forward(self, x: Any) -> Any:
        x = self.attention_norm(x + self._drop(self._attend(x)))
        return self.output_norm(x + self._drop(self.down(paddle.nn.functional.gelu(self.up(x)))))


class Transformer(Network):
    causal, default_dropout = False, 0.1
    #: The inputs that are embedded and added up, besides tokens and positions, with their number of values.
    embedded: dict[str, int] = {}

    def __init__(self, context: ModelContext, size: Size) -> None:
        super().__init__(context)
        self.size = size
        self.rate = self.default_dropout if context.dropout is None else context.dropout
        rows = {"tokens": size.vocabulary, "positions": size.length, **self.embedded}
        self.embedded_inputs = tuple(rows)
        self.inputs = {name: ([size.length], "int64") for name in rows}
        self.embeddings = paddle.nn.LayerDict(
            {name: embedding(f"{name}_embedding", count, size.width) for name, count in rows.items()}
        )
        self.embedding_norm = layer_norm("embedding_norm", size.width)
        self.blocks = paddle.nn.LayerList(
            [Layer(context, f"layer{index}", size, self.rate, self.causal) for index in range(size.layers)]
        )

    def embed(self, data: Batch) -> Any:
        first, *others = (table(data[name]) for name, table in self.embeddings.items())
        x = self.embedding_norm(sum(others, first))
        return paddle.nn.functional.dropout(x, self.rate) if self.rate else x

    def warmed_up(self, decay: Any) -> Any:
        steps = max(self.context.steps // 10, 1)
        return paddle.optimizer.lr.LinearWarmup(decay, steps, self.size.peak_rate / (steps + 1), self.size.peak_rate)
