"""Writes the gradients that DataParallel leaves on this rank, in each of three steps."""

import json
import sys
from pathlib import Path

import numpy as np
import paddle

name, trait = sys.argv[1:]
paddle.distributed.init_parallel_env()
rank = paddle.distributed.get_rank()


class Model(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.middle, self.last = (paddle.nn.Linear(4, 4) for _ in range(3))

    def forward(self, values):
        is_skipped = trait == "unused" or (trait == "unused_on_one_rank" and rank == 1)
        values = self.first(values).tanh()
        return self.last(values if is_skipped else self.middle(values)).square().mean()


paddle.seed(rank)
model = paddle.DataParallel(Model(), find_unused_parameters="unused" in trait)
optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
batches, gradients = np.random.default_rng(rank), []
for _ in range(3):
    if trait == "accumulate":
        with model.no_sync():
            model(paddle.to_tensor(batches.normal(size=(8, 4)), "float32")).backward()
    model(paddle.to_tensor(batches.normal(size=(8, 4)), "float32")).backward()
    for parameter in model.parameters():
        gradients += [] if parameter.grad is None else parameter.grad.numpy().ravel().tolist()
    optimizer.step()
    optimizer.clear_grad()
Path(f"{name}.{rank}").write_text(json.dumps(gradients))
