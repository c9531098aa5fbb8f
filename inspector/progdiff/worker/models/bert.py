"""BERT pre-training: masked language model and next-sentence prediction, on sentences drawn from a few topics."""

from typing import Any

import numpy as np
import paddle

from progdiff.worker.models.context import Batch, ModelContext
from progdiff.worker.models.network import Dense, accuracy, cross_entropy
from progdiff.worker.models.transformer import Size, Transformer, layer_norm

CLS, MASK, FIRST_WORD = 0, 1, 2
TOPICS, WORDS_PER_TOPIC = 4, 4


class Bert(Transformer):
    embedded = {"segments": 2}

    def __init__(self, context: ModelContext, size: Size) -> None:
        super().__init__(context, size)
        # Every sample has as many masked words, so that the loss of a batch is the mean of its parts' losses.
        self.masked = max(round(0.15 * size.length), 1)
        self.inputs |= {
            "words": ([size.length, 1], "int64"),
            "is_masked": ([size.length, 1], "float32"),
            "is_next": ([1], "int64"),
        }
        self.transform = Dense(context, "mlm.transform", size.width, size.width)
        self.transform_norm = layer_norm("mlm.norm", size.width)
        self.decoder = Dense(context, "mlm.decoder", size.width, size.vocabulary)
        self.pooler = Dense(context, "pooler", size.width, size.width)
        self.next_sentence = Dense(context, "next_sentence", size.width, 2)

    def learning_rate(self) -> Any:
        return self.warmed_up(
            paddle.optimizer.lr.PolynomialDecay(self.size.peak_rate, max(self.context.steps, 1), end_lr=0.0)
        )

    def masked_positions(self, rng: Any, samples: int) -> Any:
        return 1 + rng.random((samples, self.size.length - 1)).argsort(axis=1)[:, : self.masked]

    def batch(self, rng: Any, samples: int) -> Batch:
        length = self.size.length
        positions = np.tile(np.arange(length), (samples, 1))
        segments = (positions >= length // 2).astype("int64")
        first, is_next = rng.integers(TOPICS, size=(samples, 1)), rng.integers(2, size=(samples, 1))
        second = (first + (1 - is_next) * rng.integers(1, TOPICS, size=(samples, 1))) % TOPICS
        words = (
            FIRST_WORD
            + np.where(segments, second, first) * WORDS_PER_TOPIC
            + rng.integers(WORDS_PER_TOPIC, size=(samples, length))
        )
        words[:, 0] = CLS
        is_masked = np.zeros((samples, length), "float32")
        np.put_along_axis(is_masked, self.masked_positions(rng, samples), 1, axis=1)
        return {
            "tokens": np.where(is_masked, MASK, words),
            "positions": positions,
            "segments": segments,
            "words": words[..., None],
            "is_masked": is_masked[..., None],
            "is_next": is_next,
        }

    def pooled(self, hidden: Any) -> Any:
        first = paddle.reshape(paddle.slice(hidden, [1], [0], [1]), [0, self.size.width])
        return paddle.tanh(self.pooler(first))

    def sentence_losses(self, pooled: Any, data: Batch) -> tuple[Any, dict[str, Any]]:
        logits = self.next_sentence(pooled)
        metrics = {"next_sentence_accuracy": accuracy(logits, data["is_next"])}
        return paddle.mean(cross_entropy(logits, data["is_next"])), metrics

    def head(self, hidden: Any, data: Batch) -> tuple[Any, dict[str, Any]]:
        logits = self.decoder(self.transform_norm(paddle.nn.functional.gelu(self.transform(hidden))))
        per_word = cross_entropy(logits, data["words"]) * data["is_masked"]
        word_loss = paddle.scale(paddle.mean(per_word), self.size.length / self.masked)
        perplexity = paddle.exp(word_loss)
        sentence_loss, metrics = self.sentence_losses(self.pooled(hidden), data)
        return word_loss + sentence_loss, {"perplexity": perplexity, **metrics}
