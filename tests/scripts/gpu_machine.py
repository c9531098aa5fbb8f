"""Goes through all that this Paddle offers for GPUs, and writes what is neither supplied nor refused, or is wrong."""

import importlib
import inspect
import json

import numpy as np
import paddle
import paddle.incubate.nn.functional as fused
import paddle.nn.functional as F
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


def compare(name, kernel, definition, *shapes, dtype="float32"):
    results = []
    for function, kind in ((kernel, dtype), (definition, "float32")):
        rng = np.random.default_rng(0)
        given = [paddle.to_tensor(rng.standard_normal(shape, "float32"), stop_gradient=False) for shape in shapes]
        output = function(*(tensor.astype(kind) for tensor in given)).astype("float32")
        (output * paddle.to_tensor(rng.standard_normal(output.shape, "float32"))).sum().backward()
        results.append([output.numpy(), *(tensor.grad.numpy() for tensor in given)])
    tolerance = 1e-4 if dtype == "float32" else 2e-2
    if not all(np.allclose(*pair, tolerance, tolerance) for pair in zip(*results)):
        problems.append(f"{name} differs from its definition")


def causal(scores):
    return F.softmax(scores + paddle.triu(paddle.full(scores.shape[-2:], -1e9), 1))


def attention(q, k, v):
    q, k, v = (tensor.transpose([0, 2, 1, 3]) for tensor in (q, k, v))
    return (causal(paddle.matmul(q, k, transpose_y=True) / q.shape[-1] ** 0.5) @ v).transpose([0, 2, 1, 3])


def rotary(x):
    angles = np.arange(x.shape[1])[:, None] / 10000 ** (np.arange(0, x.shape[-1], 2) / x.shape[-1])
    cos, sin = (paddle.to_tensor(turn(angles)[:, None].astype("float32")) for turn in (np.cos, np.sin))
    even, odd = x[..., 0::2], x[..., 1::2]
    return paddle.stack([even * cos - odd * sin, even * sin + odd * cos], -1).reshape(x.shape)


def try_kernels():
    flash = importlib.import_module("paddle.nn.functional.flash_attention").flash_attention
    heads, rows = (2, 4, 2, 8), (2, 3, 8)
    compare("flash", lambda *qkv: flash(*qkv, causal=True)[0], attention, heads, heads, heads, dtype="float16")
    compare("rotary", lambda x: fused.fused_rotary_position_embedding(x)[0], rotary, heads)
    compare("linear", fused.fused_linear, F.linear, rows, (8, 5), (5,))
    compare("upper softmax", paddle.incubate.softmax_mask_fuse_upper_triangle, causal, (1, 2, 4, 4))
    mask = paddle.rand([1, 1, 4, 4])
    compare(
        "softmax", lambda x: paddle.incubate.softmax_mask_fuse(x, mask), lambda x: F.softmax(x + mask), (1, 2, 4, 4)
    )
    compare("dropout", lambda x, y: fused.fused_dropout_add(x, y, 0.5, training=False), paddle.add, rows, rows)
    compare(
        "rms norm",
        lambda x, w: paddle.utils.flatten(fused.fused_rms_norm(x, w, None, 1e-6, 2))[0],
        lambda x, w: x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * w,
        *(rows, (8,)),
    )
    compare(
        "layer norm",
        lambda x, w, b: paddle.utils.flatten(fused.fused_layer_norm(x, w, b, 1e-5, begin_norm_axis=2))[0],
        lambda x, w, b: F.layer_norm(x, [8], w, b),
        *(rows, (8,), (8,)),
    )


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
for attempt in (try_calls, find_kernels_without_a_stand_in, try_kernels, try_what_a_gpu_refuses):
    attempt()
with open(f"problems.{paddle.distributed.get_rank()}", "w") as file:
    json.dump(problems, file)
