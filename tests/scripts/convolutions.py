"""A static convolutional network of six like blocks, whose batch dimension is open."""

import sys

import numpy as np
import paddle
from paddle import nn
from paddle.distributed import fleet

paddle.enable_static()
fleet.init(is_collective=True)
image, label = paddle.static.data("image", [None, 3, 16, 16]), paddle.static.data("label", [None, 1], "int64")
hidden = nn.Conv2D(3, 16, 3, padding=1)(image)
for _ in range(6):
    inner = nn.Sequential(
        nn.Conv2D(16, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.ReLU(), nn.Conv2D(16, 16, 3, padding=1)
    )
    hidden = nn.functional.relu(hidden + inner(hidden))
logits = nn.Linear(16, 10)(nn.AdaptiveAvgPool2D(1)(hidden).flatten(1))
loss = nn.functional.cross_entropy(logits, label)
fleet.distributed_optimizer(paddle.optimizer.Momentum(0.01), fleet.DistributedStrategy()).minimize(loss)

executor, batches, size = paddle.static.Executor(), np.random.default_rng(fleet.worker_index()), int(sys.argv[1])
executor.run(paddle.static.default_startup_program())
while True:
    feed = {"image": batches.random((size, 3, 16, 16), "float32"), "label": batches.integers(10, size=(size, 1))}
    executor.run(feed=feed, fetch_list=[loss])
