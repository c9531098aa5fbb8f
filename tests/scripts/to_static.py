"""A semi-automatic parallel script for Paddle 3."""

import numpy as np
import paddle
import paddle.distributed as dist

mesh = dist.ProcessMesh([0, 1], dim_names=["dp"])


class Samples(paddle.io.Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        return np.full(8, index, "float32"), np.ones(2, "float32")


model = paddle.nn.Sequential(paddle.nn.Linear(8, 16), paddle.nn.ReLU(), paddle.nn.Linear(16, 2))
model = dist.shard_layer(model, mesh)
optimizer = paddle.optimizer.AdamW(parameters=model.parameters())
batches = paddle.io.BatchSampler(Samples(), batch_size=8)
loader = dist.shard_dataloader(paddle.io.DataLoader(Samples(), batch_sampler=batches), [mesh], shard_dims="dp")
trainer = dist.to_static(model, loader, paddle.nn.MSELoss(), optimizer)
trainer.train()
while True:
    for x, y in loader():
        print(trainer(x, y))
