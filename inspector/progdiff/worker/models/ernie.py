"""ERNIE-style multi-task pre-training: BERT with span masking, a task embedding, and a weighted topic task."""

from typing import Any

import numpy as np
import paddle

from progdiff.worker.models.bert import FIRST_WORD, TOPICS, WORDS_PER_TOPIC, Bert
from progdiff.worker.models.context import Batch, ModelContext
from progdiff.worker.models.network import Dense, accuracy, cross_entropy
from progdiff.worker.models.transformer import Size

TASKS = 2


class Ernie(Bert):
    embedded = {"segments": 2, "tasks": TASKS}

    def __init__(self, context: ModelContext, size: Size) -> None:
        super().__init__(context, size)
        self.inputs |= {"topic": ([1], "int64"), "topic_weight": ([1], "float32")}
        self.topic = Dense(context, "topic_head", size.width, TOPICS)

    def masked_positions(self, rng: Any, samples: int) -> Any:
        return rng.integers(1, self.size.length - self.masked + 1, size=(samples, 1)) + np.arange(self.masked)

    def batch(self, rng: Any, samples: int) -> Batch:
        data = super().batch(rng, samples)
        task = rng.integers(TASKS, size=(samples, 1))
        return data | {
            "tasks": np.tile(task, (1, self.size.length)),
            "topic": (data["words"][:, 1] - FIRST_WORD) // WORDS_PER_TOPIC,
            "topic_weight": task.astype("float32"),
        }

    def sentence_losses(self, pooled: Any, data: Batch) -> tuple[Any, dict[str, Any]]:
        loss, metrics = super().sentence_losses(pooled, data)
        logits = self.topic(pooled)
        metrics["topic_accuracy"] = accuracy(logits, data["topic"])
        return loss + paddle.mean(cross_entropy(logits, data["topic"]) * data["topic_weight"]), metrics
