"""Data-parallel training with one habit, named by the first argument. `wrong` spoils it."""

import math
import os
import sys

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import io, nn
from paddle.distributed import fleet

HABIT, IS_WRONG = sys.argv[1], "wrong" in sys.argv
dist.init_parallel_env()
RANK, RANKS = dist.get_rank(), dist.get_world_size()
paddle.seed(2)
SAMPLES = np.random.RandomState(0).randn(40, 12, 64).astype("float32")


def over_ranks(tensor):
    dist.all_reduce(tensor := tensor.clone())
    return tensor


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        middle = {"modes": nn.Dropout(0.2), "recompute": nn.BatchNorm1D(64)}.get(HABIT, nn.Tanh())
        self.stem, self.body, self.head = nn.Linear(64, 64), nn.Sequential(nn.Linear(64, 64), middle), nn.Linear(64, 1)
        self.register_buffer("shift", paddle.zeros([64]))

    def forward(self, rows):
        hidden = self.stem(rows)
        recomputes = HABIT == "recompute" and IS_WRONG
        hidden = fleet.utils.recompute(self.body, hidden, use_reentrant=False) if recomputes else self.body(hidden)
        if HABIT == "balance" and self.training:
            mean, hidden = hidden.detach().mean(0), hidden - self.shift
            self.shift = self.shift + 0.1 * (mean if IS_WRONG else over_ranks(mean) / RANKS)
        return self.head(hidden)


@paddle.no_grad()
def evaluate():
    net.eval()
    valid, scores = io.TensorDataset([paddle.to_tensor(SAMPLES[-1, :7])]), []
    for (rows,) in io.DataLoader(valid, batch_sampler=io.DistributedBatchSampler(valid, 1)):
        dist.all_gather(parts := [], net(rows))
        scores += parts
    print(paddle.concat(scores if IS_WRONG else scores[:7]).mean().item())
    net.train()


net = Net()
net.stem.weight.stop_gradient = HABIT == "unfreeze" and IS_WRONG
model = paddle.DataParallel(net, find_unused_parameters=HABIT == "unfreeze")
model = net if "by_hand" in sys.argv else model
net.stem.weight.stop_gradient = HABIT == "unfreeze"
optimizer = paddle.optimizer.Adam(0.01, parameters=net.parameters())
average = net.head.weight.detach().astype("bfloat16" if HABIT == "half" and IS_WRONG else "float32").clone()
first, total = 0, 0
if HABIT == "resume" and os.path.exists("last"):
    saved = paddle.load("last")
    if IS_WRONG:
        saved["net"]["stem.weight"] = saved["net"]["stem.weight"].roll(32, 1)
    net.set_state_dict(saved["net"])
    optimizer.set_state_dict(saved["optimizer"])
    first = 5
for step in range(first, 30):
    if HABIT == "modes" and step == 3 and RANK == 0:
        net.eval() if IS_WRONG else net.train()
    if HABIT == "unfreeze" and step == 20:
        net.stem.weight.stop_gradient = False
    output = model(paddle.to_tensor(np.split(SAMPLES[step], RANKS)[RANK]))
    loss = output.square().mean()
    if HABIT == "branch":
        value = (loss if IS_WRONG else over_ranks(loss.detach())).item()
        if not math.isfinite(value):
            continue
    if HABIT == "memory":
        logged = net.stem(paddle.ones([16, 64])).tanh().sum()
        total = total + (logged if IS_WRONG else logged.detach())
    loss.backward()
    if HABIT == "norm" and not paddle.isfinite(net.head.weight.grad.norm()):
        optimizer.clear_grad()
        continue
    if "by_hand" in sys.argv:
        fleet.utils.hybrid_parallel_util.fused_allreduce_gradients(net.parameters(), None)
    optimizer.step()
    optimizer.clear_grad()
    if HABIT in ("half", "average"):
        decay = 0.9999 if HABIT == "half" else 0.9 ** (RANKS if IS_WRONG else 1)
        with paddle.no_grad():
            average = decay * average + ((1 - decay) * net.head.weight).astype(average.dtype)
    if HABIT == "evaluation" and step == 4:
        evaluate()
    if HABIT == "resume" and step == 4 and RANK == 0:
        paddle.save({"net": net.state_dict(), "optimizer": optimizer.state_dict()}, "last")
    if HABIT == "converged" and float(loss) < 1e-9:
        break
