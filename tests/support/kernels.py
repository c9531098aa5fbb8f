"""The ops of tiny.py's programs in numpy. Each gives its result, and the function that is its backward pass."""

import numpy as np


def _summed_to(gradient, like):
    """The gradient of broadcasting."""
    gradient = gradient.sum(tuple(range(gradient.ndim - like.ndim)))
    return gradient.sum(tuple(axis for axis, size in enumerate(like.shape) if size == 1), keepdims=True)


def _unary(function, slope):
    return lambda x, **attrs: (function(x), lambda g: [g * slope(x)])


def elementwise_add(x, y):
    return x + y, lambda g: [_summed_to(g, x), _summed_to(g, y)]


def elementwise_sub(x, y):
    return x - y, lambda g: [_summed_to(g, x), -_summed_to(g, y)]


def elementwise_mul(x, y):
    return x * y, lambda g: [_summed_to(g * y, x), _summed_to(g * x, y)]


def matmul_v2(x, y, trans_y=False):
    right = y.swapaxes(-1, -2) if trans_y else y

    def backward(g):
        of_right = _summed_to(x.swapaxes(-1, -2) @ g, right)
        return [_summed_to(g @ right.swapaxes(-1, -2), x), of_right.swapaxes(-1, -2) if trans_y else of_right]

    return x @ right, backward


def c_embedding(ids, table, start_index=0):
    rows = (ids[..., None] - start_index == np.arange(len(table))).astype(float)
    return rows @ table, lambda g: [None, rows.T @ g]


def softmax(x, axis=-1):
    y = np.exp(x - x.max(axis, keepdims=True))
    y /= y.sum(axis, keepdims=True)
    return y, lambda g: [y * (g - (g * y).sum(axis, keepdims=True))]


def fused_rms_norm_ext(x):
    inverse = (np.square(x).mean(-1, keepdims=True) + 0.1) ** -0.5
    return x * inverse, lambda g: [g * inverse - x * inverse**3 * (g * x).mean(-1, keepdims=True)]


def cumsum(x, axis):
    return x.cumsum(axis), lambda g: [np.flip(np.flip(g, axis).cumsum(axis), axis)]


def reduce_sum(x, dim, keep_dim=True):
    return x.sum(tuple(dim), keepdims=keep_dim), lambda g: [g + 0 * x]


def reduce_mean(x, dim, keep_dim=True):
    y = x.mean(tuple(dim), keepdims=keep_dim)
    return y, lambda g: [g * y.size / x.size + 0 * x]


def mean(x):
    return x.mean().reshape(1), lambda g: [g / x.size + 0 * x]


def reshape2(x, shape):
    return x.reshape([x.shape[at] if size == 0 else size for at, size in enumerate(shape)]), lambda g: [
        g.reshape(x.shape)
    ]


def transpose2(x, axis):
    return x.transpose(axis), lambda g: [g.transpose(np.argsort(axis))]


def slice_of(x, axes, starts, ends):
    return x[(slice(None),) * axes[0] + (slice(starts[0], ends[0]),)], None


def flash_attn(q, k, v):
    weights = softmax(np.einsum("bqhd,bkhd->bhqk", q, k))[0]
    return np.einsum("bhqk,bkhd->bqhd", weights, v), None


def _without_gradient(function):
    return lambda *arguments, **attrs: (np.asarray(function(*arguments, **attrs), float), None)


KERNELS = {
    kernel.__name__: kernel
    for kernel in (
        *(elementwise_add, elementwise_sub, elementwise_mul, matmul_v2, c_embedding, softmax, cumsum, mean),
        *(fused_rms_norm_ext, reduce_sum, reduce_mean, reshape2, transpose2, flash_attn),
    )
} | {
    "lookup_table_v2": c_embedding,
    "mul": matmul_v2,
    "slice": slice_of,
    "tanh": _unary(np.tanh, lambda x: 1 - np.tanh(x) ** 2),
    "square": _unary(np.square, lambda x: 2 * x),
    "rsqrt": _unary(lambda x: x**-0.5, lambda x: -0.5 * x**-1.5),
    "sin": _unary(np.sin, np.cos),
    "flip": _without_gradient(lambda x, axis: np.flip(x, axis)),
    "round": _without_gradient(np.round),
    "scale": _without_gradient(lambda x, scale, bias=0: x * scale + bias),
    "sum": _without_gradient(lambda *terms: sum(terms)),
    "assign": _without_gradient(np.copy),
    "clip": _without_gradient(lambda x, min, max: x.clip(min, max)),
    "increment": _without_gradient(lambda x: x + 1),
    "elementwise_mod": _without_gradient(np.mod),
    "equal": _without_gradient(np.equal),
    "greater_than": _without_gradient(np.greater),
    "unsqueeze2": _without_gradient(lambda x, axes: np.expand_dims(x, axes)),
    "stack": _without_gradient(lambda *parts, axis: np.stack(parts, axis)),
    "sgd": _without_gradient(lambda parameter, gradient, rate: parameter - rate * gradient),
}
