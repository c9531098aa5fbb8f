"""A language model whose output layer is its embedding, which a pipeline shares between its first and last stage."""

from typing import Any

import paddle

from progdiff.worker.models.context import Batch, ModelContext
from progdiff.worker.models.gpt import WORDS_IN_USE, counting_sequences
from progdiff.worker.models.mlp import WIDTH, Block
from progdiff.worker.models.network import Network, cross_entropy, named

LENGTH, BLOCKS = 8, 2


class Table(paddle.nn.Layer):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.weight = self.create_parameter([WORDS_IN_USE, WIDTH], named("embedding", 0.3))

    def forward(self, tokens: Any) -> Any:
        return paddle.nn.functional.embedding(tokens, self.weight)

    def decode(self, hidden: Any) -> Any:
        return paddle.matmul(hidden, self.weight, transpose_y=True)


def token_loss(logits: Any, next_words: Any) -> Any:
    return paddle.mean(cross_entropy(logits, next_words))


class TiedEmbedding(Network):
    inputs = {"tokens": ([LENGTH], "int64"), "next_words": ([LENGTH, 1], "int64")}
    embedded_inputs = ("tokens",)

    def __init__(self, context: ModelContext) -> None:
        super().__init__(context)
        self.table = Table()
        self.blocks = paddle.nn.LayerList(
            [Block(context, f"block{index}") for index in range(max(BLOCKS, context.stages))]
        )

    def learning_rate(self) -> Any:
        return paddle.optimizer.lr.PiecewiseDecay([2, 4], [0.01, 0.005, 0.002])

    def batch(self, rng: Any, samples: int) -> Batch:
        return dict(zip(self.inputs, counting_sequences(rng, samples, LENGTH)))

    def embed(self, data: Batch) -> Any:
        return self.table(data["tokens"])

    def head(self, hidden: Any, data: Batch) -> tuple[Any, dict[str, Any]]:
        return token_loss(self.table.decode(hidden), data["next_words"]), {}
