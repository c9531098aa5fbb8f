"""Trains a small text classifier with static Fleet, as `python -m paddle.distributed.launch train.py` would on GPUs."""

import argparse

import numpy as np
import paddle
from paddle import nn, static
from paddle.distributed import fleet

WORDS, LENGTH, WIDTH, TOPICS = 64, 12, 32, 4


class Sentences(paddle.io.Dataset):
    """Each topic has words of its own."""

    def __len__(self):
        return 4096

    def __getitem__(self, index):
        rng = np.random.default_rng(index)
        topic = rng.integers(TOPICS)
        return topic + TOPICS * rng.integers(WORDS // TOPICS, size=LENGTH), np.array([topic])


class Classifier(nn.Layer):
    def __init__(self, layers):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.layers = nn.Sequential(
            *(nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, 0.1, "gelu") for _ in range(layers))
        )
        self.head = nn.Linear(WIDTH, TOPICS)

    def forward(self, words):
        return self.head(self.layers(self.embedding(words)).mean(axis=1))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--sharding", action="store_true", help="divide the optimizer's state over the ranks")
    args = parser.parse_args()

    paddle.enable_static()
    paddle.seed(1)
    fleet.init(is_collective=True)
    place = static.cuda_places()[0]

    words, topics = static.data("words", [None, LENGTH], "int64"), static.data("topics", [None, 1], "int64")
    loss = nn.functional.cross_entropy(Classifier(args.layers)(words), topics)

    strategy = fleet.DistributedStrategy()
    strategy.gradient_merge = True
    strategy.gradient_merge_configs = {"k_steps": 2}
    if args.sharding:
        strategy.sharding = True
        strategy.sharding_configs = {"sharding_degree": fleet.worker_num()}
    fleet.distributed_optimizer(paddle.optimizer.Adam(2e-3, epsilon=1e-6), strategy).minimize(loss)

    sampler = paddle.io.DistributedBatchSampler(Sentences(), args.batch_size, drop_last=True)
    loader = paddle.io.DataLoader(Sentences(), [words, topics], place, return_list=False, batch_sampler=sampler)
    executor = static.Executor(place)
    executor.run(static.default_startup_program())
    for step, batch in enumerate(loader, 1):
        (value,) = executor.run(feed=batch, fetch_list=[loss])
        print(f"step {step} loss {value.item():.4f}")


if __name__ == "__main__":
    main()
