"""Attention over a sequence that is cut over two ranks: by Fleet's `sep` and all-to-all or gathering, or as a ring."""

import sys

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed import fleet

FORM, LENGTH, WIDTH = sys.argv[1], 6, 8
RANK, RANKS = dist.get_rank(), dist.get_world_size()
strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {"dp_degree": RANKS} if FORM == "ring" else {"dp_degree": 1, "sep_degree": RANKS}
fleet.init(is_collective=True, strategy=strategy)
GROUP = None if FORM == "ring" or RANKS == 1 else fleet.get_hybrid_communicate_group().get_sep_parallel_group()


def swap(own):
    """The other rank's."""
    other, own = paddle.empty_like(own), own.contiguous()
    if FORM == "ring":
        for task in dist.batch_isend_irecv(
            [dist.P2POp(dist.isend, own, 1 - RANK), dist.P2POp(dist.irecv, other, 1 - RANK)]
        ):
            task.wait()
        return other
    both = []
    dist.all_gather(both, own, GROUP) if FORM == "gathering" else dist.alltoall(both, [own, own], GROUP)
    return both[1 - RANK]


class Swap(paddle.autograd.PyLayer):
    forward = staticmethod(lambda context, own: swap(own))
    backward = staticmethod(lambda context, gradient: swap(gradient))


class Attention(nn.Layer):
    def __init__(self):
        super().__init__()
        self.query, self.key = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        keys = self.key(x)
        keys = paddle.concat([keys, Swap.apply(keys)], 1) if RANKS > 1 else keys
        return nn.functional.softmax(self.query(x) @ keys.transpose([0, 2, 1])) @ keys


paddle.seed(3)
layers = Attention()
optimizer = fleet.distributed_optimizer(paddle.optimizer.SGD(0.1, parameters=layers.parameters()))
model = fleet.distributed_model(layers)
for batch in np.random.default_rng(0).standard_normal((4, 2, LENGTH, WIDTH), "float32"):
    loss = model(paddle.to_tensor(batch).split(RANKS, 1)[RANK]).square().mean()
    (loss if FORM == "ring" else loss / RANKS).backward()  # Fleet sums over `sep`
    optimizer.step()
    optimizer.clear_grad()
