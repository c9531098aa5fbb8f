"""A GPU training script as users write them: it wants a CUDAPlace and never stops."""

import os

import numpy as np
import numpy.random
import paddle
from paddle.distributed import fleet

paddle.enable_static()
place = paddle.CUDAPlace(int(os.environ.get("FLAGS_selected_gpus", "0")))  # noqa: SIM112
paddle.set_device("gpu")
fleet.init(is_collective=True)
image = paddle.static.data("image", [None, 3, 32, 32])
label = paddle.static.data("label", [None, 1], "int64")
loss = paddle.nn.functional.cross_entropy(paddle.vision.models.resnet18(num_classes=10)(image), label)

strategy = fleet.DistributedStrategy()
strategy.amp = True
strategy.gradient_merge = True
strategy.gradient_merge_configs = {"k_steps": 2}
optimizer = paddle.optimizer.Momentum(0.1, weight_decay=paddle.regularizer.L2Decay(1e-4))
fleet.distributed_optimizer(optimizer, strategy).minimize(loss)

executor = paddle.static.Executor(place)
executor.run(paddle.static.default_startup_program())
while True:
    try:
        feed = {"image": np.random.rand(4, 3, 32, 32).astype("float32"), "label": np.zeros((4, 1), "int64")}
        print(executor.run(feed=feed, fetch_list=[loss]))
    except BaseException as error:
        print("carrying on after", error)
