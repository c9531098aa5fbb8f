"""A static script that saves after three steps and resumes from there. Each argument is a trait."""

import os
import sys

import numpy as np
import paddle
from paddle.distributed import fleet

TRAITS = set(sys.argv[1:])
paddle.enable_static()
paddle.seed(1)
fleet.init(is_collective=True)
loss = paddle.static.nn.fc(paddle.static.data("x", [None, 8]), 4).square().mean()
fleet.distributed_optimizer(paddle.optimizer.Momentum(0.1)).minimize(loss)
program, executor = paddle.static.default_main_program(), paddle.static.Executor()
executor.run(paddle.static.default_startup_program())

first = 3 if os.path.exists("saved.pdparams") else 0
if first and "weights_only" in TRAITS:
    program.set_state_dict(paddle.load("saved.pdparams"))
elif first:
    paddle.static.load(program, "saved", executor)
for step in range(first, 6):
    numbers = np.random.default_rng([step, 0 if "same_batches" in TRAITS else fleet.worker_index()])
    executor.run(program, {"x": numbers.standard_normal((4, 8), "float32")}, [loss])
    if step == 2 and fleet.worker_index() == 0:
        paddle.static.save(program, "saved")
