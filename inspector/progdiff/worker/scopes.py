"""Reading the variables that an executor keeps."""

from typing import Any

import numpy as np

from progdiff.worker.compat import Tensor, core


def tensor_in(scope: Any, name: str) -> Any:
    """None unless the variable holds a dense tensor's values."""
    var = scope.find_var(name)
    try:
        return var.get_tensor() if var and var.get_tensor()._is_initialized() else None
    except ValueError:
        return None


def copy_of(tensor: Any) -> Any:
    """Paddle takes its own copy from its allocator, where it would count in the rank's peak as long as it is kept."""
    return np.array(tensor).copy()


def tensor_of(values: Any, target: Any = None) -> Any:
    target = Tensor() if target is None else target
    target.set(np.ascontiguousarray(values).reshape(values.shape), core.CPUPlace())
    return target


def number_in(scope: Any, name: str) -> float:
    return float(np.array(tensor_in(scope, name)).ravel()[0])


def widened(values: Any) -> Any:
    """numpy has no bfloat16, so Paddle hands over its bits as uint16. They are the upper half of a float32."""
    values = np.asarray(values)
    return (
        (values.ravel().astype("uint32") << 16).view("float32").reshape(values.shape)
        if values.dtype == "uint16"
        else values
    )
