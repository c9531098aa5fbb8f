"""Uses a device as training would. Each library is loaded only by its first kernel."""

from typing import Any

import paddle

from progdiff.worker import paddle_api
from progdiff.worker.compat import core
from progdiff.worker.gpu.ring import Ring
from progdiff.worker.rank import Rank


def _expect(tensor: Any, total: int) -> None:
    if (found := float(tensor.sum())) != total:
        raise RuntimeError(f"it gave {found:g} in place of {total}, as when no kernel image fits the device")


def perform(rank: Rank) -> None:
    on_gpu, ranks = rank.task.device == "gpu", rank.task.ranks
    rank.report("trying", what="watching this Paddle")
    paddle_api.require_all()
    rank.report("trying", what="opening the device")
    if on_gpu and not paddle.device.cuda.device_count():
        raise RuntimeError("CUDA finds no device, so the driver is missing or too old for this wheel")
    paddle.set_device(f"gpu:{paddle.distributed.ParallelEnv().device_id}" if on_gpu else "cpu")

    rank.report("trying", what="a matrix product")
    _expect(paddle.matmul(paddle.ones([2, 3]), paddle.ones([3, 2])), 12)
    rank.report("trying", what="a convolution")
    _expect(paddle.nn.functional.conv2d(paddle.ones([1, 1, 3, 3]), paddle.ones([1, 1, 2, 2])), 16)
    rank.report("trying", what="an all-reduce")
    ones = paddle.ones([2])
    if on_gpu:
        group = core.ProcessGroupNCCL.create(core.create_or_get_global_tcp_store(), rank.number, ranks)
        group.all_reduce(ones, core.ReduceOp.SUM, True).wait()
    else:
        ones = Ring(rank, 0, list(range(ranks))).all_reduce(ones.numpy())
    _expect(ones, 2 * ranks)
