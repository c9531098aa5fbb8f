"""Fused norms, linear layers and activations, in plain ops that Paddle differentiates."""

from typing import Any

import paddle
from paddle.nn import functional

from progdiff.worker.failures import CannotRun
from progdiff.worker.ops.tensors import is_hollow, read, write

_ACTIVATIONS = {"none": lambda x: x, "relu": functional.relu, "gelu": lambda x: functional.gelu(x, approximate=True)}


def _plus(x: Any, *terms: Any) -> Any:
    for term in terms:
        x = x if term is None else x + term
    return x


def _refuse_quantising(op: str, quant_scale: float) -> None:
    if quant_scale > 0:
        raise CannotRun(f"{op} has no stand-in that quantises")


def _normalised(x: Any, first_axis: int, epsilon: float, scale: Any, bias: Any, is_centred: bool) -> tuple[Any, ...]:
    """With the mean, and the mean square about it."""
    axes, shape = list(range(first_axis % x.ndim, x.ndim)), x.shape[first_axis:]
    mean = x.mean(axes, keepdim=True)
    x = x - mean if is_centred else x
    variance = x.square().mean(axes, keepdim=True)
    x = x * (variance + epsilon).rsqrt()
    x = x if scale is None else x * scale.reshape(shape)
    x = x if bias is None else x + bias.reshape(shape)
    return x, mean.detach().flatten(), variance.detach().flatten()


def _rms_norm(x: Any, scale: Any, epsilon: float, first_axis: int = -1) -> tuple[Any, Any]:
    result, _, variance = _normalised(x, first_axis, epsilon, scale, None, is_centred=False)
    return result, (variance + epsilon).rsqrt().reshape(x.shape[:first_axis])


def fast_rms_norm(x: Any, scale: Any, epsilon: float) -> tuple[Any, Any]:
    return _rms_norm(x, scale, epsilon)


def fused_rms_norm_ext(x: Any, scale: Any, epsilon: float) -> tuple[Any, Any]:
    """Its result has the scale's dtype."""
    result, inverse = _rms_norm(x.astype("float32"), scale.astype("float32"), epsilon)
    return result.astype(scale.dtype), inverse


def rms_norm(x: Any, scale: Any, normalized_shape: list[int], epsilon: float) -> tuple[Any, Any]:
    return _rms_norm(x, scale, epsilon, -len(normalized_shape))


def residual_rms_norm(
    x: Any,
    bias: Any,
    residual: Any,
    weight: Any,
    norm_bias: Any,
    epsilon: float,
    begin_norm_axis: int,
    quant_scale: float,
    **others: Any,
) -> tuple[Any, ...]:
    """Paddle 2's `rms_norm`, and Paddle 3's `fused_rms_norm_quant`."""
    _refuse_quantising("fused_rms_norm", quant_scale)
    total = _plus(x, bias, residual)
    return _normalised(total, begin_norm_axis, epsilon, weight, norm_bias, is_centred=False)[0], total


def fast_ln(x: Any, scale: Any, bias: Any, epsilon: float) -> tuple[Any, ...]:
    result, mean, variance = _normalised(x, -1, epsilon, scale, bias, is_centred=True)
    return result, mean, (variance + epsilon).rsqrt()


def fused_bias_residual_layernorm(
    x: Any,
    bias: Any,
    residual: Any,
    weight: Any,
    norm_bias: Any,
    epsilon: float,
    residual_alpha: float,
    begin_norm_axis: int,
    quant_scale: float,
    **others: Any,
) -> tuple[Any, ...]:
    _refuse_quantising("fused_layer_norm", quant_scale)
    total = _plus(x, bias, None if residual is None else residual * residual_alpha)
    result, mean, variance = _normalised(total, begin_norm_axis, epsilon, weight, norm_bias, is_centred=True)
    return total if weight is None and norm_bias is None else result, total, mean, variance


def fused_dropout_add(x: Any, y: Any, seed_tensor: Any, p: float, is_test: bool, mode: str, **others: Any) -> Any:
    return functional.dropout(x, p, training=not is_test, mode=mode.replace("downgrade", "downscale")) + y, None


def dropout_residual_layer_norm(
    x: Any,
    residual: Any,
    bias: Any,
    scale: Any,
    norm_bias: Any,
    dropout_rate: float,
    is_test: bool,
    dropout_implementation: str,
    ln_epsilon: float,
    **others: Any,
) -> Any:
    total, _ = fused_dropout_add(_plus(x, bias), residual, None, dropout_rate, is_test, dropout_implementation)
    return _normalised(total, -1, ln_epsilon, scale, norm_bias, is_centred=True)[0]


def fused_bias_act(x: Any, bias: Any, *quantising: Any, act_method: str, quant_scale: float, **others: Any) -> Any:
    _refuse_quantising("fused_bias_act", quant_scale)
    x = _plus(x, bias)
    if act_method not in ("geglu", "swiglu"):
        return _ACTIVATIONS[act_method](x)
    gate, value = x.chunk(2, -1)
    return (functional.silu if act_method == "swiglu" else _ACTIVATIONS["gelu"])(gate) * value


def fused_gemm_epilogue(
    x: Any, y: Any, bias: Any, trans_x: bool = False, trans_y: bool = False, activation: str = "none"
) -> Any:
    return _ACTIVATIONS[activation](paddle.matmul(x, y, trans_x, trans_y) + bias)


def fused_linear_param_grad_add(
    x: Any, dout: Any, dweight: Any, dbias: Any, multi_precision: bool = True, has_bias: bool = True
) -> tuple[Any, Any]:
    """It adds to the gradients that it is given, in their own memory."""
    rows, gradients = (found.astype("float32").reshape([-1, found.shape[-1]]) for found in (x, dout))

    def added(total: Any, new: Any) -> Any:
        if total is None:
            return new if multi_precision else new.astype(dout.dtype)
        if not is_hollow(total):
            write(total, read(total) + read(new))
        return total

    return added(dweight, paddle.matmul(rows, gradients, True)), added(dbias, gradients.sum(0)) if has_bias else None


def with_index(extreme: str, x: Any, dim: int, keepdim: bool, flatten: bool) -> tuple[Any, Any]:
    x, dim = (x.flatten(), 0) if flatten else (x, dim)
    index = getattr(x, f"arg{extreme}")(dim, keepdim=True)
    values = x.take_along_axis(index, dim)
    return (values, index) if keepdim else (values.squeeze(dim), index.squeeze(dim))
