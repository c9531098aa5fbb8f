"""Two passes to an update. Its arguments choose bfloat16 O2, another activation, or a higher rate."""

import sys

import numpy as np
import paddle
from paddle import nn

is_half = "half" in sys.argv
paddle.distributed.init_parallel_env()
paddle.seed(2)
layers = nn.Sequential(nn.Linear(6, 12), nn.Silu() if "gated" in sys.argv else nn.Tanh(), nn.Linear(12, 2))
rate = 0.02 if "faster" in sys.argv else 0.01
optimizer = paddle.optimizer.AdamW(rate, parameters=layers.parameters(), multi_precision=is_half)
model = paddle.DataParallel(paddle.amp.decorate(layers, level="O2", dtype="bfloat16") if is_half else layers)
samples = np.random.default_rng(paddle.distributed.get_rank()).standard_normal((6, 2, 4, 6), "float32")
for batches in samples:
    for batch in batches:
        with paddle.amp.auto_cast(is_half, level="O2", dtype="bfloat16"):
            outputs = model(paddle.to_tensor(batch))
        (outputs.astype("float32").square().mean() / len(batches)).backward()
    optimizer.step()
    optimizer.clear_grad()
