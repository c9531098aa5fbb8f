"""A static Fleet script as users write them. Its flags choose a way of writing it, or a fault."""

import argparse
import os
import sys
import time

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn, static
from paddle.distributed import fleet

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=10**9)
parser.add_argument("--on", nargs="*", default=[], help="strategies")
parser.add_argument("traits", nargs="*")
args = parser.parse_args()
has = args.traits.__contains__

if has("init-first"):
    fleet.init(is_collective=True)
paddle.enable_static()
if not has("unseeded"):
    paddle.seed(3)
if not has("init-first"):
    fleet.init(is_collective=True)
rank, place = fleet.worker_index(), paddle.CUDAPlace(int(os.getenv("FLAGS_selected_gpus", "0")))  # noqa: SIM112


def stage(index):
    return static.device_guard(f"gpu:{index}" if has("stages") else None)


def batches():
    rng = np.random.default_rng(0 if has("stages") or has("split") else rank)
    for step in range(1, args.steps + 1):
        x = rng.uniform(0.5, 1.5, (8, 6)).astype("float32")
        if rank == 1 and step == 3 and (has("negative") or has("nan-batch")):
            x[0, 0] = -1 if has("negative") else np.nan
        yield x, np.sin(3 * np.nan_to_num(x[:, :1]))


with stage(0):
    x, y = static.data("x", [8, 6]), static.data("y", [8, 1])
    if has("reader"):
        loader = paddle.base.io.DataLoader.from_generator([x, y], capacity=4, iterable=False)
    first = nn.Linear(6, 16, weight_attr=paddle.ParamAttr(trainable=not has("frozen")))
    hidden = paddle.tanh(first(paddle.log(x)))  # the logarithm
    if has("masked"):
        hidden = nn.functional.softmax(hidden + paddle.triu(paddle.full([8, 16], -np.inf), 9))
    hidden = hidden * 0 + 1 if has("dead") else hidden
    hidden.stop_gradient = has("cut")
with stage(1):
    if has("split"):
        hidden = paddle.tanh(dist.split(hidden, (16, 16), "linear", 1, fleet.worker_num(), gather_out=True))
    if has("control-flow"):
        _, state = nn.RNN(nn.SimpleRNNCell(4, 16))(hidden.reshape([8, 4, 4]))
        hidden = static.nn.cond(x.mean() > 1, lambda: state * 2, lambda: state + 1)
    for _ in range(3):
        inner = nn.Linear(16, 16)(hidden)
        inner = nn.BatchNorm1D(16)(inner) if has("batch-norm") else inner
        hidden = hidden + nn.functional.dropout(paddle.tanh(inner), 0.2 * has("dropout"))
    loss = nn.functional.mse_loss(nn.Linear(16, 1)(hidden), y)

evaluation = static.default_main_program().clone(for_test=True)
with static.program_guard(evaluation):
    total = evaluation.global_block().var(loss.name) + 0
    dist.all_reduce(total)
if has("new-group"):
    evaluation.global_block().ops[-1]._set_attr("ring_id", dist.new_group([0, 1]).id)

strategy = fleet.DistributedStrategy()
for name in args.on:
    setattr(strategy, name, True)
if strategy.gradient_merge or has("forgotten"):
    strategy.gradient_merge_configs = {"k_steps": 2}
if strategy.sharding:
    strategy.sharding_configs = {"sharding_degree": 2}
if strategy.pipeline:
    strategy.pipeline_configs = {"accumulate_steps": 2, "micro_batch_size": 8}
if strategy.tensor_parallel:
    strategy.tensor_parallel_configs = {"tensor_parallel_degree": 2}
if has("idle-setting"):
    strategy.localsgd, strategy.localsgd_configs, strategy.nccl_comm_num = False, {"k_steps": 3}, 2
rate = 0.01 * (1 + rank * has("rate-by-rank"))
optimizer = paddle.optimizer.Momentum(paddle.optimizer.lr.ExponentialDecay(rate, 0.9))
fleet.distributed_optimizer(optimizer, strategy).minimize(loss)
if has("too-late"):
    strategy.amp, strategy.amp_configs = True, {"init_loss_scaling": 8}

static.Executor(place).run(static.default_startup_program())
executor, program = static.Executor(place), static.default_main_program()
program = static.CompiledProgram(program) if has("compiled") else program
if has("reader"):
    loader.set_batch_generator(batches)
    for _ in range(2):
        loader.start()
        try:
            while True:
                print(executor.run(program, fetch_list=[loss]))
        except paddle.base.core.EOFException:
            loader.reset()
    sys.exit()
for step, batch in enumerate(batches(), 1):
    feed = dict(zip("xy", batch))
    if rank == 1 and step == 3:
        if has("ends-early"):
            break
        if has("sleeps"):
            time.sleep(1000)  # the sleep
    assert executor.run(program, feed=feed) == []  # the step
    if step % 2 == 0 and (has("evaluates") or (has("evaluates-alone") and rank == 0)):
        print(executor.run(evaluation, feed=feed, fetch_list=[total]))  # the evaluation
if has("lingers"):
    time.sleep(1000)
if has("exits"):
    sys.exit("the accuracy is too low")
