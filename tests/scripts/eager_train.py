"""An eager script as a user might write it. Each argument is a trait, and most are faults."""

import sys

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.utils import recompute, tensor_fusion_helper
from paddle.distributed.sharding import group_sharded_parallel

TRAITS = set(sys.argv[1:])
paddle.set_device("gpu")
strategy = fleet.DistributedStrategy()
if "split" in TRAITS:
    strategy.hybrid_configs = {"dp_degree": 1, "mp_degree": 2, "pp_degree": 1}
    strategy.hybrid_configs["mp_configs"].sync_param = True
    strategy.sync_param_name = ["linear"]
np.random.seed(0)  # Fleet draws the seed of split layers from numpy
fleet.init(is_collective=True, strategy=strategy)
rank = dist.get_rank()


class Experts(nn.Layer):
    def __init__(self):
        from paddle.incubate.distributed.models.moe import MoELayer

        super().__init__()
        own = nn.LayerList([nn.Linear(16, 16) for _ in range(4 // dist.get_world_size())])
        for parameter in own.parameters():
            parameter.no_sync = True
            parameter.register_hook(lambda gradient: gradient / dist.get_world_size())
        self.layer = MoELayer(16, own, gate={"type": "naive", "top_k": 2}, moe_group=dist.new_group([0, 1]))

    def forward(self, hidden):
        return self.layer(hidden.unsqueeze(0).clone()).squeeze(0)


class Split(nn.Layer):
    def __init__(self):
        super().__init__()
        self.up = fleet.meta_parallel.ColumnParallelLinear(16, 16, has_bias=True, gather_output=False)
        self.down = fleet.meta_parallel.RowParallelLinear(16, 16, has_bias=True, input_is_parallel=True)

    def forward(self, hidden):
        # The plain function leaves out the all-reduce that the layer has in its backward pass.
        inner = nn.functional.linear(hidden, self.up.weight, self.up.bias) if "partial" in TRAITS else self.up(hidden)
        return self.down(inner.tanh())


class Recurrent(nn.Layer):
    """Paddle makes these parameters in unusual ways, and `layer` is a name that a wrapper of calls might use too."""

    def __init__(self):
        super().__init__()
        self.lstm, self.gain = nn.LSTM(16, 16), nn.Parameter(paddle.ones([16]))

    def forward(self, hidden, layer):
        return self.lstm(hidden.reshape([4, 4, 16]))[layer].reshape([16, 16]) * self.gain


class Model(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(8, 16), nn.Linear(16, 4)
        self.middle = Experts() if "experts" in TRAITS else Split() if "split" in TRAITS else nn.Linear(16, 16)
        self.recurrent = Recurrent() if "recurrent" in TRAITS else None

    def forward(self, values):
        hidden = self.first(values).tanh()
        hidden = self.recurrent(hidden, layer=0) if self.recurrent else hidden
        hidden = recompute(self.middle, hidden, use_reentrant=False) if "recompute" in TRAITS else self.middle(hidden)
        if "dropout" in TRAITS:
            dropout = nn.Dropout(0.3)
            hidden = recompute(lambda x: dropout(x).tanh(), hidden, preserve_rng_state="anew" not in TRAITS)
        return self.last(hidden)


paddle.seed(1)
model = Model()
parameters, dtype = model.parameters(), "bfloat16" if "bf16" in TRAITS else "float16"
if "stale" in TRAITS:
    model = Model()
if "fuse" in TRAITS:
    _, parameters, _ = tensor_fusion_helper.fused_parameters(parameters, act=0, apply_decay_param_fun=bool)
optimizer = paddle.optimizer.AdamW(0.01 * (1 + rank * ("own_rate" in TRAITS)), parameters=parameters)
if "O2" in TRAITS:
    model, optimizer = paddle.amp.decorate(model, optimizer, level="O2", dtype=dtype)
scaler = paddle.amp.GradScaler(
    bool({"O1", "O2"} & TRAITS), 2.0**20 if "high" in TRAITS else 8.0, decr_every_n_nan_or_inf=1
)
if "shard" in TRAITS:
    model, optimizer, scaler = group_sharded_parallel(model, optimizer, "os_g", scaler)
elif "split" in TRAITS:
    model, optimizer = fleet.distributed_model(model), fleet.distributed_optimizer(optimizer)
    scaler = scaler if "own_flag" in TRAITS else fleet.distributed_scaler(scaler)
elif not {"unwrapped", "async"} & TRAITS:
    model = paddle.DataParallel(model)

batches = np.random.default_rng(0 if "split" in TRAITS else rank)
for step in range(3 if "early" in TRAITS and rank else 100):
    features = batches.normal(size=(16, 8)).astype("float32")
    with paddle.amp.auto_cast(bool({"O1", "O2"} & TRAITS), level="O2" if "O2" in TRAITS else "O1", dtype=dtype):
        logits = model(paddle.to_tensor(features))  # the forward pass
        if "skips" in TRAITS and step == 2 and (rank == 1 or "together" in TRAITS):
            continue
        for _ in range(rank * ("crops" in TRAITS)):
            logits += model(paddle.to_tensor(features / 2))
        if "nan" in TRAITS and step == 2:
            logits = logits.log()  # the first NaN
        loss = nn.functional.cross_entropy(logits, paddle.to_tensor(features[:, :4].argmax(1)))
    if {"adversarial", "cleared"} & TRAITS:
        share = 0.5 if "cleared" in TRAITS else 1
        (loss * share).backward()
        with paddle.no_grad():
            for found in parameters if "adversarial" in TRAITS else ():
                found.add_(found.grad / 100)
        optimizer.clear_grad()
        loss = model(paddle.to_tensor(features)).square().mean() * share
    scaler.scale(loss).backward()  # the reducer waits here
    if "async" in TRAITS:
        tasks = [dist.all_reduce(found.grad, dist.ReduceOp.AVG, sync_op=False) for found in parameters]
        for task in tasks if "unawaited" not in TRAITS else ():
            task.wait()
    if "clip" in TRAITS:
        nn.utils.clip_grad_norm_(parameters, 100)
    if "copy" in TRAITS:
        dist.all_reduce(loss.clone())  # nobody reads this
    if "barrier" in TRAITS and step == 2 and rank == 0:
        dist.barrier()  # rank 0 alone
    scaler.step(optimizer)
    scaler.update()
    optimizer.clear_grad()
    if "swaps" in TRAITS and step % 4 == 3 and rank == 0:
        trained = {name: found.numpy() for name, found in model.state_dict().items()}
        model.set_state_dict({name: found / 2 for name, found in trained.items()})
        with paddle.no_grad():
            model(paddle.to_tensor(features))
        if "for_good" not in TRAITS:
            model.set_state_dict(trained)
