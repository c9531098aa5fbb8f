"""Trains on randomly augmented samples, and resumes at the start of its second epoch with no random state."""

import os
import sys

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import io

dist.init_parallel_env()
paddle.seed(0)
ROWS = np.random.RandomState(0).randn(24, 4).astype("float32")


class Noisy(io.Dataset):
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return ROWS[index] + np.random.rand(4).astype("float32") / 10


class Stream(io.IterableDataset):
    def __iter__(self):
        return (Noisy()[index] for index in range(dist.get_rank(), len(ROWS), dist.get_world_size()))


net = paddle.nn.Linear(4, 1)
model, optimizer, first = paddle.DataParallel(net), paddle.optimizer.SGD(0.1, parameters=net.parameters()), 0
if os.path.exists("last"):
    net.set_state_dict(paddle.load("last"))
    first = 1
np.random.seed(dist.get_rank() + 10 * first)
sampler = io.DistributedBatchSampler(Noisy(), 4, shuffle=True)
sampler.set_epoch(0 if "forgets_epoch" in sys.argv else 7 * first if "skips_an_epoch" in sys.argv else first)
if "draws_order" in sys.argv:
    sampler = io.BatchSampler(Noisy(), shuffle=True, batch_size=8)
source = (
    {"dataset": Stream(), "batch_size": 4} if "stream" in sys.argv else {"dataset": Noisy(), "batch_sampler": sampler}
)
loader = io.DataLoader(**source, num_workers=int("workers" in sys.argv))
for epoch in range(first, 2):
    for rows in loader:
        model(rows).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()
    if epoch == 0 and dist.get_rank() == 0:
        paddle.save(net.state_dict(), "last")
