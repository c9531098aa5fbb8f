"""A gated block under tensor parallelism. Its fused weight is cut down the middle, which mixes up gates and values."""

import numpy as np
import paddle
from paddle.distributed import fleet

ranks, rank = paddle.distributed.get_world_size(), paddle.distributed.get_rank()
strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {"dp_degree": 1, "mp_degree": ranks}
fleet.init(is_collective=True, strategy=strategy)


class Gated(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.gate_up = fleet.meta_parallel.ColumnParallelLinear(16, 64, has_bias=False, gather_output=False)
        self.down = fleet.meta_parallel.RowParallelLinear(32, 16, has_bias=False, input_is_parallel=True)

    def forward(self, hidden):
        gates, values = self.gate_up(hidden).chunk(2, -1)
        return self.down(paddle.nn.functional.sigmoid(gates) * values)


rng, net = np.random.default_rng(0), Gated()
net.gate_up.weight.set_value(np.split(rng.standard_normal((16, 64), "float32") / 4, ranks, 1)[rank])
net.down.weight.set_value(np.split(rng.standard_normal((32, 16), "float32") / 4, ranks)[rank])
model = fleet.distributed_model(net)
optimizer = fleet.distributed_optimizer(paddle.optimizer.SGD(0.1, parameters=net.parameters()))
for _ in range(20):
    samples = paddle.to_tensor(rng.standard_normal((8, 4, 16), "float32"))
    (model(samples) - samples).square().mean().backward()
    optimizer.step()
    optimizer.clear_grad()
