"""Uses a device as training would. Each library is loaded only by its first kernel."""

from typing import Any

import paddle

from progdiff.runner.worker import exchange
from progdiff.runner.worker.compat import core
from progdiff.runner.worker.rank import Rank


def _expect(tensor: Any, total: int) -> None:
    if (found := float(tensor.sum())) != total:
        raise RuntimeError(f"it gave {found:g} in place of {total}, as when no kernel image fits the device")


def perform(rank: Rank) -> None:
    on_gpu, ranks = rank.task.device == "gpu", rank.task.ranks
    rank.report("trying", what="opening the device")
    if on_gpu and not paddle.device.cuda.device_count():
        raise RuntimeError("CUDA finds no device, so the driver is missing or too old for this wheel")
    paddle.set_device(f"gpu:{paddle.distributed.ParallelEnv().device_id}" if on_gpu else "cpu")

    rank.report("trying", what="a matrix product")
    _expect(paddle.matmul(paddle.ones([2, 3]), paddle.ones([3, 2])), 12)
    rank.report("trying", what="a convolution")
    _expect(paddle.nn.functional.conv2d(paddle.ones([1, 1, 3, 3]), paddle.ones([1, 1, 2, 2])), 16)
    rank.report("trying", what="an all-reduce")
    kind, ones = core.ProcessGroupNCCL if on_gpu else core.ProcessGroupGloo, paddle.ones([2])
    kind.create(exchange.store(rank), rank.number, ranks).all_reduce(ones, core.ReduceOp.SUM, True).wait()
    _expect(ones, 2 * ranks)
