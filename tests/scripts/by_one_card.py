"""Small jobs for the comparison with one card. The first argument names one, and `wrong` spoils it."""

import sys
from dataclasses import dataclass

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn

KIND, IS_WRONG = sys.argv[1], "wrong" in sys.argv
dist.init_parallel_env()
RANK, RANKS = dist.get_rank(), dist.get_world_size()
SPOILS = IS_WRONG and RANKS > 1
paddle.seed(3)
SAMPLES = np.random.RandomState(1).randn(6, 12, 6).astype("float32")


def share(step, rank=RANK):
    return np.split(SAMPLES[step], RANKS)[rank]


def network():
    return nn.Sequential(nn.Linear(6, 10), nn.Tanh(), nn.Linear(10, 6))


def labels():
    net = paddle.DataParallel(network())
    optimizer = paddle.optimizer.SGD(0.1, parameters=net.parameters())
    for step in range(6):
        target = paddle.to_tensor(np.sin(share(step, 1 - RANK if SPOILS else RANK)))
        (net(paddle.to_tensor(share(step))) - target).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()


def schedule():
    net, rate = paddle.DataParallel(network()), paddle.optimizer.lr.StepDecay(0.05 * RANKS, 4, 0.5)
    optimizer = paddle.optimizer.Adam(rate, parameters=net.parameters())
    for step in range(6):
        net(paddle.to_tensor(share(step))).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()
        for _ in range(1 + SPOILS):
            rate.step()


def owners():
    """Each rank updates some parameters, and hands them on after the step."""
    net = paddle.DataParallel(network())
    optimizer = paddle.optimizer.Adam(0.01, parameters=net.parameters()[RANK::RANKS])
    for step in range(6):
        net(paddle.to_tensor(share(step))).square().mean().backward()
        optimizer.step()
        for at, parameter in enumerate(net.parameters()):
            dist.broadcast(parameter, 0 if SPOILS else at % RANKS)
        net.clear_gradients()


@dataclass
class Batch:
    rows: np.ndarray
    more: object


class TakesRecords(nn.Layer):
    def __init__(self):
        super().__init__()
        self.body, self.side = network(), nn.Linear(6, 1)

    def forward(self, batch):
        hidden = self.body(paddle.assign(batch.rows))
        return hidden.square().mean() + (0 if batch.more is None else (self.side(hidden) * batch.more).mean())


def records():
    """Its batch is a dataclass with an array and an optional tensor, and its loss has a drawn weight."""
    net, draws = paddle.DataParallel(TakesRecords(), find_unused_parameters=True), np.random.default_rng(RANK)
    optimizer = paddle.optimizer.SGD(0.1, parameters=net.parameters())
    for step in range(6):
        rows = SAMPLES[step, 4 * RANK : 4 * RANK + 4]
        more = paddle.to_tensor(rows[:, :1]) if (step + RANK) % 2 else None
        (net(Batch(rows, more)) * float(draws.random())).backward()
        optimizer.step()
        optimizer.clear_grad()


def stages():
    first, last = RANK == 0, RANK == RANKS - 1
    net = nn.Sequential(*(nn.Linear(6, 6) for _ in range(2 // RANKS)))
    optimizer = paddle.optimizer.SGD(0.1, parameters=net.parameters())
    for step in range(6):
        given = paddle.to_tensor(SAMPLES[step]) if first else paddle.empty([12, 6])
        if not first:
            dist.recv(given, 0)
            given.stop_gradient = False
        output = net(given)
        if last:
            output.square().mean().backward()
        else:
            dist.send(output.detach(), 1)
            dist.recv(gradient := paddle.empty([12, 6]), 1)
            output.backward(gradient)
        if not first:
            dist.send(given.grad.flip(0) if SPOILS else given.grad, 0)
        optimizer.step()
        optimizer.clear_grad()


class Exchange(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context, rows):
        dist.alltoall_single(result := paddle.empty_like(rows), rows.contiguous())
        return result

    @staticmethod
    def backward(context, gradient):
        return Exchange.forward(context, gradient)


class Experts(nn.Layer):
    """Even samples go to the first expert. Each rank counts its own from 0."""

    def __init__(self):
        super().__init__()
        self.stem, self.experts = nn.Linear(6, 6), nn.LayerList(nn.Linear(6, 6) for _ in range(2 // RANKS))
        for at, expert in enumerate(self.experts, RANK):
            expert.weight.set_value(np.random.RandomState(at).randn(6, 6).astype("float32"))
            expert.weight.no_sync = expert.bias.no_sync = True

    def forward(self, rows):
        hidden = self.stem(rows)
        arrived = Exchange.apply(paddle.concat([hidden[::2], hidden[1::2]]))
        parts = zip(self.experts, arrived.chunk(len(self.experts)))
        return Exchange.apply(paddle.concat([expert(part) for expert, part in parts]))


def experts():
    net = Experts()
    optimizer = paddle.optimizer.SGD(0.1, parameters=net.parameters())
    for step in range(6):
        net(paddle.to_tensor(share(step))).square().mean().backward()
        for parameter in net.stem.parameters():
            dist.all_reduce(parameter.grad)
        for parameter in (net.stem if SPOILS else net).parameters():
            paddle.assign(parameter.grad / RANKS, parameter.grad)
        optimizer.step()
        optimizer.clear_grad()


globals()[KIND]()
