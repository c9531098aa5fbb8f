"""Trains one of Paddle's own models: MODEL, a mode (eager, static or pir), and the batch's size."""

import sys

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed import fleet

NAME, MODE, BATCH = sys.argv[1], sys.argv[2], int(sys.argv[3])
SHAPE = [BATCH, 128, 64] if NAME == "encoder" else [BATCH, 3, 64, 64]


def network():
    if NAME == "encoder":
        layers = (nn.TransformerEncoderLayer(64, 4, 256, 0.1) for _ in range(3))
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(128 * 64, 10))
    return getattr(paddle.vision.models, NAME)(num_classes=10)


class Samples(paddle.io.Dataset):
    def __len__(self):
        return 12 * BATCH

    def __getitem__(self, index):
        return np.random.default_rng(index).random(SHAPE[1:], "float32"), np.array([index % 10])


if MODE == "static":
    paddle.enable_static()
    fleet.init(is_collective=True)
    images, labels = paddle.static.data("images", SHAPE), paddle.static.data("labels", [BATCH, 1], "int64")
    loss = nn.functional.cross_entropy(network()(images), labels)
    fleet.distributed_optimizer(paddle.optimizer.Momentum(1e-3), fleet.DistributedStrategy()).minimize(loss)
    executor = paddle.static.Executor(paddle.static.cuda_places()[0])
    executor.run(paddle.static.default_startup_program())
    for _ in range(4):
        feed = {"images": np.random.random(SHAPE).astype("float32"), "labels": np.zeros([BATCH, 1], "int64")}
        executor.run(feed=feed, fetch_list=[loss])
elif MODE == "pir":
    mesh = dist.ProcessMesh([0, 1], dim_names=["dp"])
    model = dist.shard_layer(network(), mesh)
    batches = paddle.io.BatchSampler(Samples(), batch_size=2 * BATCH)
    loader = dist.shard_dataloader(paddle.io.DataLoader(Samples(), batch_sampler=batches), [mesh], shard_dims="dp")
    step = dist.to_static(model, loader, nn.CrossEntropyLoss(), paddle.optimizer.SGD(1e-3, model.parameters()))
    step.train()
    for images, labels in loader():
        step(images, labels)
else:
    dist.init_parallel_env()
    model = paddle.DataParallel(network())
    optimizer = paddle.optimizer.Momentum(1e-3, parameters=model.parameters())
    for _ in range(4):
        nn.functional.cross_entropy(model(paddle.rand(SHAPE)), paddle.randint(0, 10, [BATCH, 1])).backward()
        optimizer.step()
        optimizer.clear_grad()
