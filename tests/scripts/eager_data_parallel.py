"""An eager script that uses DataParallel and never stops."""

import paddle

paddle.set_device("gpu")
paddle.distributed.init_parallel_env()
model = paddle.DataParallel(paddle.nn.Sequential(paddle.nn.Linear(8, 16), paddle.nn.ReLU(), paddle.nn.Linear(16, 2)))
optimizer = paddle.optimizer.Adam(parameters=model.parameters())
while True:
    model(paddle.randn([4, 8])).mean().backward()
    optimizer.step()
    optimizer.clear_grad()
