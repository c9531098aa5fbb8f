"""Swaps the device and the backend from outside, so that a machine without GPUs takes progdiff's GPU branch.

Paddle's own launcher, C++ process group and C++ reducer then run, and none of progdiff's stand-ins. A GPU's place is
the CPU's, and NCCL is Gloo. Python imports this file at its start when its folder is on PYTHONPATH.
"""

import json
import os
import sys


def swap_the_device():
    import paddle
    from paddle.base import core

    os.environ["PADDLE_DISTRI_BACKEND"] = "gloo"
    set_device, cuda = paddle.set_device, paddle.device.cuda
    paddle.CUDAPlace = lambda index: core.CPUPlace()
    paddle.static.cuda_places = lambda ids=None: [core.CPUPlace()]
    paddle.set_device = lambda device: set_device("cpu")
    cuda.synchronize = lambda device=None: None
    cuda.max_memory_allocated = cuda.memory_allocated = lambda device=None: 1
    cuda.get_device_capability = lambda device=None: (7, 0)
    cuda.device_count = lambda: len(os.environ["CUDA_VISIBLE_DEVICES"].split(","))
    core.ProcessGroupNCCL = core.ProcessGroupGloo
    paddle.distributed.ParallelEnv._device_id = 0
    if hasattr(paddle.distributed, "auto_parallel"):  # its groups are NCCL's alone
        paddle.distributed.auto_parallel.static.process_group.ProcessGroup.instantiate = lambda group: None
        paddle._legacy_C_ops.barrier = lambda *arguments: None


class BeforeTheWorker:
    def find_spec(self, name, path=None, target=None):
        if name == "progdiff.worker.script":
            swap_the_device()


if sys.orig_argv[-2:-1] == ["task"] and "launch" not in sys.orig_argv:
    with open(sys.orig_argv[-1]) as file:
        task = json.load(file)
    if task["action"] == "train" and os.environ.get("TRAIN_ON_CPU"):  # a static program's NCCL ops cannot be swapped
        sys.argv[-1] = f"task.{os.getpid()}"
        with open(sys.argv[-1], "w") as file:
            json.dump(task | {"device": "cpu"}, file)
    elif task["device"] == "gpu":
        sys.meta_path.insert(0, BeforeTheWorker())
elif sys.orig_argv[-1] == "probe":  # the CPU wheel is to count as a GPU one
    dumps = json.dumps
    json.dumps = lambda found: dumps(found | {"cuda": True})
