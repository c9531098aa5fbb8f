"""The jobs of `progdiff doctor --self-test`. Its argument names one."""

import sys
import time
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist


def train(job: str) -> None:
    dist.init_parallel_env()
    rank, ranks = dist.get_rank(), dist.get_world_size()
    paddle.seed(1)
    net = paddle.nn.Sequential(paddle.nn.Linear(8, 16), paddle.nn.Tanh(), paddle.nn.Linear(16, 2))
    if job == "wrong on rank 1" and rank == 1:
        net[1].register_forward_post_hook(lambda layer, given, output: output * 2)
    model = net if job in ("reduced by hand", "never reduced") else paddle.DataParallel(net)
    optimizer = paddle.optimizer.Momentum(0.1, parameters=net.parameters())
    for step in range(6):
        if rank == 0:  # to try the private view too
            Path("progdiff-self-test.txt").write_text(str(step))
        if step == 2 and rank == 1 and job == "crash":
            raise ValueError("a planted crash")
        if step == 2 and rank == 1 and job == "hang":
            time.sleep(3600)
        samples = paddle.to_tensor(np.random.default_rng([step, rank]).standard_normal((4, 8), "float32"))
        (model(samples) - samples[:, :2]).square().mean().backward()
        for parameter in net.parameters() if job == "reduced by hand" else ():
            with paddle.no_grad():
                dist.all_reduce(parameter.grad)
                parameter.grad.scale_(1 / ranks)
        optimizer.step()
        optimizer.clear_grad()


if __name__ == "__main__":
    train(sys.argv[1])
