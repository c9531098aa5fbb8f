"""GPT: a causal language model, on sequences that count up in small strides."""

from typing import Any

import numpy as np
import paddle

from progdiff.worker.models.context import Batch, ModelContext
from progdiff.worker.models.network import Dense, cross_entropy
from progdiff.worker.models.transformer import Size, Transformer

WORDS_IN_USE = 32


def counting_sequences(rng: Any, samples: int, length: int) -> tuple[Any, Any]:
    """Tokens, and the token after each."""
    starts, strides = rng.integers(WORDS_IN_USE, size=(samples, 1)), rng.integers(1, 3, size=(samples, 1))
    words = (starts + strides * np.arange(length + 1)) % WORDS_IN_USE
    return words[:, :-1].copy(), words[:, 1:, None].copy()


class Gpt(Transformer):
    causal, default_dropout, clip_norm = True, 0.0, 1.0

    def __init__(self, context: ModelContext, size: Size) -> None:
        super().__init__(context, size)
        self.inputs |= {"next_words": ([size.length, 1], "int64")}
        self.decoder = Dense(context, "decoder", size.width, size.vocabulary)

    def learning_rate(self) -> Any:
        return self.warmed_up(paddle.optimizer.lr.CosineAnnealingDecay(self.size.peak_rate, max(self.context.steps, 1)))

    def batch(self, rng: Any, samples: int) -> Batch:
        tokens, next_words = counting_sequences(rng, samples, self.size.length)
        return {
            "tokens": tokens,
            "positions": np.tile(np.arange(self.size.length), (samples, 1)),
            "next_words": next_words,
        }

    def head(self, hidden: Any, data: Batch) -> tuple[Any, dict[str, Any]]:
        loss = paddle.mean(cross_entropy(self.decoder(hidden), data["next_words"]))
        return loss, {"perplexity": paddle.exp(loss)}
