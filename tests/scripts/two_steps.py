"""Trains a model for two steps, alone if it is told so."""

import sys

import paddle
from paddle import nn

is_alone = "alone" in sys.argv
paddle.seed(1)
if sys.argv[1] == "transformer":
    model = nn.Sequential(nn.Embedding(16, 8), nn.TransformerEncoderLayer(8, 2, 16), nn.Flatten(), nn.Linear(32, 4))
    inputs = paddle.randint(16, shape=[4, 4])
else:
    layers = [nn.Conv2D(3, 4, 3), nn.BatchNorm2D(4), nn.ReLU(), nn.MaxPool2D(2), nn.Conv2D(4, 4, 3, groups=4)]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2D(1), nn.Flatten())
    inputs = paddle.randn([4, 3, 10, 10])
labels = paddle.randint(4, shape=[4])
if not is_alone:
    paddle.distributed.init_parallel_env()
    model = paddle.DataParallel(model)
optimizer = paddle.optimizer.AdamW(parameters=model.parameters(), grad_clip=nn.ClipGradByGlobalNorm(1.0))


def step():
    nn.functional.cross_entropy(model(inputs), labels).backward()
    optimizer.step()
    optimizer.clear_grad()


step()
print("second step", file=sys.stderr, flush=True)
step()
