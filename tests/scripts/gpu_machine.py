"""Goes through all that this Paddle offers for GPUs, and writes what is neither supplied nor refused."""

import importlib
import inspect
import json

import paddle
from paddle.base import core

from progdiff.worker import paddle_api
from progdiff.worker.failures import CannotRun
from progdiff.worker.gpu.kernels import KERNELS

IS_PADDLE_3 = paddle.__version__.startswith("3")
problems = [f"{name} is missing" for name in paddle_api.missing_names()]


def try_calls():
    modules = ["paddle.device", "paddle.device.cuda", *["paddle.cuda"] * IS_PADDLE_3]
    for module in map(importlib.import_module, modules):
        for name in module.__all__:
            function = getattr(module, name)
            if not callable(function) or any(word in name.lower() for word in ("xpu", "ipu", "custom")):
                continue
            parameters = inspect.signature(function).parameters.values()
            if any(found.default is found.empty and found.kind is found.POSITIONAL_OR_KEYWORD for found in parameters):
                continue  # the scripts of the other tests give those their arguments
            try:
                function()
            except CannotRun:
                pass
            except Exception as error:
                problems.append(f"{module.__name__}.{name}: {error!r}")


def find_kernels_without_a_stand_in():
    """Only the GPU wheel knows its GPU kernels."""
    for op, kernels in core._get_all_register_op_kernels("phi").items():
        places = " ".join(kernels).lower()
        is_eager_op = hasattr(paddle._C_ops, op) and not op.endswith("_grad")
        if is_eager_op and "place(gpu" in places and "place(cpu" not in places and not {op, f"{op}_"} & KERNELS.keys():
            problems.append(f"{op} has no stand-in")


def try_what_a_gpu_refuses():
    paddle.distributed.init_parallel_env()
    square, reduce = paddle.ones([2, 2]), paddle.distributed.all_reduce
    refused = {
        "mixed dtypes": lambda: paddle.matmul(square, square.astype("float16")),
        "a host tensor": lambda: reduce(square.cpu()),
        "int16": lambda: reduce(square.astype("int16")),
    }
    if IS_PADDLE_3:
        refused["a strided tensor"] = lambda: paddle.distributed.broadcast(paddle.ones([2, 4])[:, ::2], 0)
    for name, attempt in refused.items():
        try:
            attempt()
            problems.append(f"{name} was let through")
        except ValueError:
            pass


if not (paddle.is_compiled_with_cuda() and paddle.ones([1]).place.is_gpu_place()):
    problems.append("the first line sees no GPU")
for attempt in (try_calls, find_kernels_without_a_stand_in, try_what_a_gpu_refuses):
    attempt()
with open(f"problems.{paddle.distributed.get_rank()}", "w") as file:
    json.dump(problems, file)
