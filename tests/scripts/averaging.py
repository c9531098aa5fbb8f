"""Keeps a moving average of its weights in a copy of the model, which it evaluates, and resumes after step 4."""

import copy
import os
import sys

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn

dist.init_parallel_env()
paddle.seed(0)
RANK, RANKS = dist.get_rank(), dist.get_world_size()
SAMPLES = np.random.RandomState(0).randn(7, 8, 4).astype("float32")
DECAY = 0.9 - 0.1 * RANK * ("own_decay" in sys.argv)
net = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.3 * ("dropout" in sys.argv)), nn.Linear(4, 1))
model, optimizer, first = paddle.DataParallel(net), paddle.optimizer.SGD(0.1, parameters=net.parameters()), 0
twin = copy.deepcopy(net)
twin.eval()
if os.path.exists("last"):
    saved, first = paddle.load("last"), 4
    net.set_state_dict(saved["net"])
    twin.set_state_dict(saved["net" if "forgets" in sys.argv else "twin"])
at_start = net[0].weight.detach().clone()
for step in range(first, len(SAMPLES)):
    model(paddle.to_tensor(np.split(SAMPLES[step], RANKS)[RANK])).square().mean().backward()
    optimizer.step()
    optimizer.clear_grad()
    for average, weight in zip(twin.parameters(), net.parameters()):
        if "detached" in sys.argv:
            average.set_value(DECAY * average.detach() + (1 - DECAY) * weight.detach())
        else:
            with paddle.no_grad():
                paddle.assign(average - (1 - DECAY) * (average - weight), average)
    with paddle.no_grad():
        moved = (net[0].weight - at_start).abs()  # no average, though it too differs after a restart
        if step == 1:
            twin(paddle.to_tensor(SAMPLES[0]))
    if step == 3 and RANK == 0:
        paddle.save({"net": net.state_dict(), "twin": twin.state_dict()}, "last")
