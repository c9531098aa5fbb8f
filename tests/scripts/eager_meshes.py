"""An eager semi-automatic model: in `stages`, under a `schedule`, with `sharding` stage 3, or along the `sequence`."""

import sys

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed.auto_parallel.pipelining import schedules, stage

FORM, WHOLE = sys.argv[1], [dist.Replicate()]
both = dist.ProcessMesh([0, 1], dim_names=["pp" if FORM == "schedule" else "dp"])
alone = [dist.ProcessMesh([rank], dim_names=["dp"]) for rank in (0, 1)]
meshes = alone if FORM in ("stages", "schedule") else [both, both]


class Block(nn.Layer):
    def __init__(self, mesh):
        super().__init__()
        self.mesh = mesh
        self.up, self.down = (
            dist.shard_tensor(self.create_parameter([6, 6]), mesh, [dist.Shard(axis)] if FORM == "sequence" else WHOLE)
            for axis in (1, 0)
        )

    def forward(self, rows):
        rows = rows if FORM == "schedule" else dist.reshard(rows, self.mesh, WHOLE)
        change = (rows @ self.up).tanh() @ self.down
        if FORM == "sequence":
            return dist.reshard(change, self.mesh, [dist.Shard(0)]).tanh()
        return rows + change


paddle.seed(0)
if FORM == "schedule":
    dist.init_parallel_env()
    dist.auto_parallel.set_mesh(both)
    net = Block(both[dist.get_rank()])
    own = stage.PipelineStage(net, dist.get_rank(), 2, group=dist.new_group([0, 1]))
    schedule = schedules.Schedule1F1B(own, 2, loss_fn=nn.MSELoss())
else:
    net = nn.Sequential(*map(Block, meshes))
optimizer = paddle.optimizer.AdamW(0.01, parameters=net.parameters())
optimizer = dist.shard_optimizer(optimizer, dist.ShardingStage3("dp", both) if FORM == "sharding" else None)
for step in range(5):
    rows = paddle.to_tensor(np.random.default_rng(step).standard_normal((8, 6), "float32"))
    if FORM == "schedule":
        schedule.step(rows, target=rows.tanh())
    else:
        net(dist.shard_tensor(rows, meshes[0], WHOLE)).square().mean().backward()
    optimizer.step()
    optimizer.clear_grad()
