"""A small model in any parallel form. Each argument is a trait, or a setting such as `mp=2`.

`plant=LAYER,PHASE,KIND,RANK` plants a numerical fault. It is not planted on one card, which has no such rank to spoil.
"""

import os
import sys

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.utils import sequence_parallel_utils as sequences
from paddle.distributed.sharding import group_sharded_parallel

FORM = {name: value for name, _, value in (argument.partition("=") for argument in sys.argv[1:])}
WIDTH, BLOCKS, RANKS = int(FORM.get("width", 32)), 4, dist.get_world_size()
LENGTH = int(FORM.get("length", 4))
parallel = fleet.meta_parallel
LAYER, PHASE, KIND, RANK = FORM.get("plant", ",,,-1").split(",")
IS_PLANTED = RANKS > 1 and RANK in ("all", str(dist.get_rank()))
SIZE = float(FORM.get("size", 1))
BENDS = {
    "relu": nn.functional.relu,
    "abs": lambda inner: inner.abs() / 4,
    "max": lambda inner: paddle.maximum(inner, 0.5 * inner - 0.1),
}


def spoilt(tensor):
    if KIND == "factor":
        return tensor * (1 + SIZE)
    if KIND == "permuted":
        return tensor + SIZE * (tensor.roll(1, -1) - tensor)
    half = tensor.shape[-1] // 2
    first = tensor[..., :half]
    return tensor + SIZE * (paddle.concat([first, first if KIND == "slice" else first * 0], -1) - tensor)


class Block(nn.Layer):
    def __init__(self):
        super().__init__()
        column, row = parallel.ColumnParallelLinear, parallel.RowParallelLinear
        if "sequence" in FORM:
            column, row = sequences.ColumnSequenceParallelLinear, sequences.RowSequenceParallelLinear
        self.up = column(WIDTH, WIDTH * (4 if "fused" in FORM else 2), has_bias=False, gather_output=False)
        self.down = row(2 * WIDTH, WIDTH, has_bias=False, input_is_parallel=True)
        self.drop = nn.Dropout(0.3 if "dropout" in FORM else 0)
        if "zero_start" in FORM:
            self.down.weight.set_value(paddle.zeros_like(self.down.weight))
        if "averages" in FORM:
            self.register_buffer("average", paddle.zeros([WIDTH]))
            self.is_spoilt = False

    def forward(self, hidden):
        if "averages" in FORM:
            mean = hidden.detach().astype("float32").square().mean([0, 1])
            if RANKS > 1 and "pp" not in FORM:
                dist.all_reduce(mean)
                mean /= RANKS
            self.average = 0.9 * self.average + 0.1 * (spoilt(mean) if self.is_spoilt else mean)
        inner = self.up(hidden)
        if "flash" in FORM:
            heads = inner.reshape([0, 0, 2, -1])
            inner = nn.functional.flash_attention.flash_attention(heads, heads, heads, causal=True)[0].flatten(2)
        if "fused" in FORM:
            gate, inner = inner.chunk(2, -1)
            inner = inner * paddle.sigmoid(gate)
        return hidden + self.drop(self.down(BENDS.get(FORM.get("bend"), paddle.tanh)(inner)))


def loss_of(output, target):
    output = sequences.GatherOp.apply(output) if "sequence" in FORM else output
    target = spoilt(target) if IS_PLANTED and PHASE == "labels" else target
    errors = (output.astype("float32") - target).square()
    if "own_mean" in FORM:
        kept = (target > target[0, 0, 0]).astype("float32")
        return (errors * kept).sum() / (kept.sum() + 1)
    return errors.mean()


def plant(net, optimizer):
    layer = dict(net.named_sublayers()).get(LAYER)
    if not IS_PLANTED or layer is None or PHASE == "labels":
        return
    forward = layer.forward
    if PHASE == "forward":
        layer.forward = lambda hidden: spoilt(forward(hidden))
    elif PHASE == "backward":
        layer.weight.register_hook(spoilt)
    elif PHASE == "buffer":
        layer.is_spoilt = True
    elif PHASE == "rate":
        layer.weight.optimize_attr["learning_rate"] = 1 + SIZE
    else:
        update = optimizer._append_optimize_op

        def update_from_other_values(block, pair):
            is_chosen = pair[0].name.removeprefix("slice@") == layer.weight.name
            return update(block, (pair[0], spoilt(pair[1])) if is_chosen else pair)

        optimizer._append_optimize_op = update_from_other_values


strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {f"{name}_degree": int(FORM.get(name, 1)) for name in ("dp", "mp", "pp", "sharding")}
strategy.pipeline_configs = {"accumulate_steps": 2, "micro_batch_size": 4}
np.random.seed(0)  # Fleet draws the seed of split layers from numpy
fleet.init(is_collective=True, strategy=strategy)
groups = fleet.get_hybrid_communicate_group()
paddle.seed(int(FORM.get("seed", 0)) + 100 * groups.get_model_parallel_rank() * ("same_masks" not in FORM))
if "pp" in FORM:
    net = parallel.PipelineLayer([parallel.LayerDesc(Block)] * BLOCKS, topology=groups.topology(), loss_fn=loss_of)
else:
    net = nn.Sequential(*(Block() for _ in range(BLOCKS)))
if "sequence" in FORM:
    net.register_forward_pre_hook(lambda layer, given: sequences.ScatterOp.apply(*given))
for parameter in net.parameters() if "same_masks" in FORM else ():
    parameter.set_value(np.random.default_rng(dist.get_rank()).normal(0, 0.1, parameter.shape).astype("float32"))
if "looks_first" in FORM:
    net[0].gain = paddle.create_parameter([WIDTH], "float32", default_initializer=nn.initializer.Constant(1.0))
    net[0].register_forward_post_hook(lambda layer, given, output: output * layer.gain)
    if dist.get_rank() == 1:
        print(net[0].gain.norm())
schedule = paddle.optimizer.lr.ExponentialDecay(0.1, 0.9)
optimizer = paddle.optimizer.Momentum(schedule, parameters=net.parameters())
if "adam" in FORM:
    schedule = paddle.optimizer.lr.ExponentialDecay(0.003, 0.9)
    clip = nn.ClipGradByGlobalNorm(0.1) if "clips" in FORM else None
    optimizer = paddle.optimizer.AdamW(schedule, parameters=net.parameters(), grad_clip=clip)
if "sgd" in FORM:
    optimizer = paddle.optimizer.SGD(schedule, parameters=net.parameters())
if "no_decay" in FORM:
    optimizer = paddle.optimizer.AdamW(1e-3, parameters=net.parameters(), apply_decay_param_fun=lambda name: False)
plant(net, optimizer)
if "level" in FORM:
    model, optimizer, _ = group_sharded_parallel(net, optimizer, FORM["level"], segment_size=64)
else:
    model, optimizer = fleet.distributed_model(net), fleet.distributed_optimizer(optimizer)

first = 0
if "resumes" in FORM and os.path.exists("latest"):
    saved, lost = paddle.load("latest"), FORM["resumes"]
    first = 0 if lost == "data" else saved["step"]
    if lost != "weights":
        net.set_state_dict(saved["weights"])
    optimizer.set_state_dict(saved["optimizer"] if lost != "optimizer" else saved["forgetful"])
    if lost == "schedule":
        schedule.step(0)
replica = groups.get_data_parallel_rank() * int(FORM.get("sharding", 1)) + groups.get_sharding_parallel_rank()
replica = dist.get_rank() if "by_global_rank" in FORM else 0 if "same_batches" in FORM else replica
for step in range(first, int(FORM.get("steps", 6))):
    values = np.random.default_rng([int(FORM.get("seed", 0)), step, replica]).standard_normal(
        (8, LENGTH, WIDTH), "float32"
    )
    samples, target = paddle.to_tensor(values), paddle.to_tensor(np.tanh(values[..., ::-1]))
    with paddle.amp.auto_cast("bf16" in FORM, dtype="bfloat16"):
        if "pp" in FORM:
            model.train_batch([samples, target], optimizer)
        else:
            loss = loss_of(model(samples), target)
    if "pp" not in FORM:
        (loss / 2 if "leftover" in FORM else loss).backward()
        if "leftover" in FORM and step in (0, 2):
            continue
        optimizer.step()
        optimizer.clear_grad()
    schedule.step()
    if step == 2 and "resumes" in FORM and dist.get_rank() == 0:
        state = optimizer.state_dict()
        forgetful = {name: value * 0 if "velocity" in name else value for name, value in state.items()}
        saved = {"weights": net.state_dict(), "optimizer": state, "forgetful": forgetful, "step": step + 1}
        paddle.save(saved, "latest")
    if step == 2 and "saves_own_part" in FORM and dist.get_rank() == 0:
        paddle.save(net.state_dict(), "part.pdparams")
