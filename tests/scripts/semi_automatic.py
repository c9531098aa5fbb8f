"""A model that `to_static` divides over a mesh of replicas and splits."""

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn

MESH = dist.ProcessMesh([[0, 1], [2, 3]], dim_names=["dp", "mp"])
WHOLE, SAMPLES = dist.Replicate(), dist.Shard(0)


def split(layer, **axes):
    for name, parameter in list(layer.named_parameters()):
        placement = dist.Shard(axes[name]) if name in axes else WHOLE
        setattr(layer, name, dist.shard_tensor(parameter, MESH, [WHOLE, placement]))
    return layer


class Model(nn.Layer):
    def __init__(self):
        super().__init__()
        self.words, self.norm = split(nn.Embedding(32, 16), weight=0), split(nn.LayerNorm(16))
        self.up, self.down = split(nn.Linear(16, 32), weight=1, bias=0), split(nn.Linear(32, 16), weight=0)
        self.head = split(nn.Linear(16, 32))

    def forward(self, words):
        hidden = dist.reshard(self.words(words), MESH, [SAMPLES, dist.Shard(1)])
        inner = self.down(self.up(dist.reshard(self.norm(hidden), MESH, [SAMPLES, WHOLE])).tanh())
        return self.head(hidden + dist.reshard(inner, MESH, [SAMPLES, dist.Shard(1)]))


class Texts(paddle.io.Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        words = np.random.default_rng(index).integers(32, size=5)
        return words[:-1], words[1:, None]


paddle.seed(1)
dist.auto_parallel.set_mesh(MESH)
model = Model()
optimizer = paddle.optimizer.AdamW(1e-2, parameters=model.parameters(), grad_clip=nn.ClipGradByGlobalNorm(1.0))
optimizer = dist.shard_optimizer(optimizer, dist.ShardingStage1("dp", MESH))
loader = paddle.io.DataLoader(Texts(), batch_sampler=paddle.io.BatchSampler(Texts(), batch_size=16))
loader = dist.shard_dataloader(loader, [MESH], shard_dims="dp")
step = dist.to_static(model, loader, nn.CrossEntropyLoss(), optimizer)
step.train()
for words, labels in loader():
    step(words, labels)
