"""Evaluates a model whose classes are split over the ranks. With `wrong`, each rank looks at its own classes alone."""

import sys

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed import fleet

RANKS = dist.get_world_size()
strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {"dp_degree": 1, "mp_degree": RANKS}
fleet.init(is_collective=True, strategy=strategy)
paddle.seed(0)
head = fleet.meta_parallel.ColumnParallelLinear(4, 8, has_bias=True)
model = fleet.distributed_model(head)
optimizer = fleet.distributed_optimizer(paddle.optimizer.SGD(0.1, parameters=head.parameters()))
for step, rows in enumerate(np.random.RandomState(0).randn(5, 6, 4).astype("float32")):
    model(paddle.to_tensor(rows)).square().mean().backward()
    optimizer.step()
    optimizer.clear_grad()
    if step == 3:
        model.eval()
        head.gather_output = "wrong" not in sys.argv
        with paddle.no_grad():
            print(model(paddle.to_tensor(rows)).max(-1).mean().item())
        head.gather_output = True
        model.train()
