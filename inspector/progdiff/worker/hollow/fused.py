"""Fused kernels that keep what their GPU forms keep: their operands and results, and nothing from between them."""

from collections.abc import Callable
from typing import Any

import paddle

from progdiff.worker.gpu.kernels import KERNELS, attention, layers
from progdiff.worker.ops import tensors
from progdiff.worker.ops.dispatch import Arguments, Dispatch, Entry, Options


class _Fused(paddle.autograd.PyLayer):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, results: Callable[[], list[Any]], *operands: Any) -> Any:
        context.save_for_backward(*operands, *(result.detach() for result in results()))
        context.wanted = [not operand.stop_gradient for operand in operands]
        return tuple(result.detach() for result in results())

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        operands = zip(context.saved_tensor(), context.wanted)
        return tuple(
            paddle.ones(operand.shape, operand.dtype) if is_wanted else None for operand, is_wanted in operands
        )


def _attend(q: Any, k: Any, v: Any, *others: Any) -> tuple[Any, ...]:
    """No matrix of scores is made, not even for a moment."""
    result = paddle.ones([*q.shape[:-1], v.shape[-1]], q.dtype)
    result.stop_gradient = not paddle.is_grad_enabled() or (q.stop_gradient and k.stop_gradient and v.stop_gradient)
    batch, length, heads, _ = q.shape
    sums = paddle.ones([batch, heads, length], "float32")
    return result, paddle.empty([batch, heads, length, 0], q.dtype), sums


class FusedKernels:
    def __init__(self, dispatch: Dispatch) -> None:
        modules = (attention.__name__, layers.__name__)
        self._ops = {op for op, kernel in KERNELS.items() if getattr(kernel, "__module__", None) in modules}
        self._compute: Callable[..., Any] = dispatch.compute
        dispatch.compute = self._keeping_only_the_ends
        attention.attend = _attend  # type: ignore[assignment]

    def _keeping_only_the_ends(self, entry: Entry, arguments: Arguments, options: Options) -> Any:
        result = self._compute(entry, arguments, options)
        if entry.op not in self._ops:
            return result
        differentiable = [tensor for tensor in tensors.tensors_in(result) if not tensor.stop_gradient]
        if not differentiable:
            return result
        # The graph of the stand-in's plain ops is dropped, and the layer's one node takes its place.
        fused = _Fused.apply(lambda: differentiable, *tensors.tensors_in([arguments, options]))
        replaced = dict(zip(map(id, differentiable), tensors.tensors_in(fused)))
        return tensors.mapped(lambda tensor: replaced.get(id(tensor), tensor), result)
