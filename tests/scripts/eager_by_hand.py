"""Ways of training that a script spells out by itself. The arguments name one, and then any fault."""

import sys

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed.fleet.utils.tensor_fusion_helper import fused_parameters


def network(inputs, outputs):
    model = nn.Sequential(nn.Linear(inputs, 16), nn.Tanh(), nn.Linear(16, outputs))
    return model, paddle.optimizer.SGD(0.05, parameters=model.parameters())


def batch(*shape):
    return paddle.to_tensor(batches.normal(size=shape).astype("float32"))


def learn(optimizer, loss):
    optimizer.clear_grad()
    loss.backward()
    optimizer.step()


def gan(variation=None):
    (generator, generating), (critic, judging) = network(4, 8), network(8, 1)
    generator = generator if variation == "unwrapped" else paddle.DataParallel(generator)
    critic = paddle.DataParallel(critic)
    while True:
        fake = generator(batch(16, 4))
        scores = critic(paddle.concat([batch(16, 8), fake.detach()]))
        learn(judging, scores[16:].exp().mean() - scores[:16].mean())
        learn(generating, -critic(generator(batch(16, 4)) if variation == "anew" else fake * 1).mean())


def pipeline():
    rank, last = dist.get_rank(), dist.get_world_size() - 1
    model, optimizer = network(8, 8)
    while True:
        given = batch(16, 8)
        if rank:
            dist.recv(given, rank - 1)
            given.stop_gradient = False
        result = model(given)
        if rank == last:
            result.square().mean().backward()
        else:
            dist.send(result.detach(), rank + 1)
            dist.recv(gradient := paddle.empty_like(result), rank + 1)
            result.backward(gradient)
        if rank:
            dist.send(given.grad, rank - 1)
        optimizer.step()
        optimizer.clear_grad()


def averaging(variation=None):
    model, optimizer = network(8, 4)
    for step in range(1, 100):
        learn(optimizer, model(batch(16, 8)).square().mean())
        with paddle.no_grad():
            for parameter in model.parameters() if step % 3 == 0 else ():
                if variation == "broadcast":
                    dist.broadcast(parameter, 0)
                else:
                    dist.all_reduce(parameter.scale_(0.5))


def pooling():
    """Neither adaptive pooling nor an assignment to items passes its tensor on as other ops do."""
    model = nn.Sequential(nn.Conv2D(3, 4, 3), nn.AdaptiveAvgPool2D(1), nn.Flatten(), nn.Linear(4, 2))
    optimizer, model = paddle.optimizer.SGD(0.05, parameters=model.parameters()), paddle.DataParallel(model)
    while True:
        padded = paddle.zeros([4, 3])
        padded[:, 1:] = model(batch(4, 3, 6, 6))
        learn(optimizer, padded.square().mean())


def summed(tensor):
    dist.all_reduce(copy := tensor.clone())
    return copy


def with_gradient(forward, backward):
    functions = {"forward": lambda _, given: forward(given), "backward": lambda _, gradient: backward(gradient)}
    return type("Function", (paddle.autograd.PyLayer,), {name: staticmethod(f) for name, f in functions.items()}).apply


def split(variation=None):
    enter = with_gradient(paddle.clone, paddle.clone if variation == "partial" else summed)
    leave, same_batches = with_gradient(summed, paddle.clone), np.random.default_rng(0)
    first = nn.Linear(8, 8)
    paddle.seed(10 + dist.get_rank())
    up, down = nn.Linear(8, 6), nn.Linear(6, 8, bias_attr=False)
    optimizer = paddle.optimizer.SGD(0.05, parameters=nn.LayerList([first, up, down]).parameters())
    while True:
        hidden = first(paddle.to_tensor(same_batches.normal(size=(16, 8)).astype("float32")))
        learn(optimizer, leave(down(up(enter(hidden)).tanh())).square().mean())


def assigning(variation=None):
    """It also has a teacher, and an optimizer that starts late."""
    teacher, (body, late), (head, early) = network(8, 4)[0], network(8, 8), network(8, 4)
    model = nn.Sequential(body, head)
    teacher.eval()
    for step in range(100):
        given = batch(16, 8)
        wanted = teacher(given).detach()
        (model(given) - wanted).square().mean().backward()
        with paddle.no_grad():
            for parameter in model.parameters():
                parameter.grad[:] = (parameter.grad if variation == "own" else summed(parameter.grad)) / 2
                parameter.grad[0] = 0
        for optimizer in (early, late) if step > 2 else (early,):
            optimizer.step()
        model.clear_gradients()


def semi_automatic():
    mesh, same_batches = dist.ProcessMesh([0, 1], dim_names=["dp"]), np.random.default_rng(0)
    (model, optimizer), (alone, plain) = network(8, 4), network(8, 4)
    alone.set_state_dict(model.state_dict())
    optimizer = dist.shard_optimizer(optimizer, dist.ShardingStage1("dp", mesh))
    for _ in range(3):
        given = paddle.to_tensor(same_batches.normal(size=(16, 8)).astype("float32"))
        learn(optimizer, model(dist.shard_tensor(given, mesh, [dist.Shard(0)])).square().mean())
        learn(plain, alone(given).square().mean())
    for found, wanted in zip(model.parameters(), alone.parameters()):
        np.testing.assert_allclose(found.numpy(), wanted.numpy(), atol=1e-6)


def fusing():
    """The one parameter fills its buffer."""
    model = nn.Linear(8, 16, bias_attr=False)
    _, fused, _ = fused_parameters(model.parameters(), act=0, apply_decay_param_fun=bool)
    optimizer = paddle.optimizer.SGD(0.05, parameters=fused)
    while True:
        optimizer.clear_grad()
        model(batch(16, 8)).square().mean().backward()
        dist.all_reduce(fused[0].grad, dist.ReduceOp.AVG)
        optimizer.step()


def hooking():
    def refuse():
        raise ValueError("the hook's own error")

    model, optimizer = network(8, 4)
    model[2].bias._register_backward_hook(refuse)
    learn(optimizer, model(batch(16, 8)).mean())


def train(way, *variation):
    global batches
    dist.init_parallel_env()
    paddle.seed(1)
    batches = np.random.default_rng(dist.get_rank())
    globals()[way](*variation)


dist.spawn(train, sys.argv[1:], nprocs=3 if "pipeline" in sys.argv else 2)
