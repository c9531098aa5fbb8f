"""Finding, reading and writing eager tensors, past autograd and past the probes."""

import ctypes
import sys
import weakref
import zlib
from collections.abc import Callable, Iterator
from functools import cache
from math import prod
from typing import Any, Generic, TypeVar

import numpy as np
import paddle

from progdiff.worker.compat import core
from progdiff.worker.scopes import widened

Tensor: Any = core.eager.Tensor
HALF = (paddle.float16, paddle.bfloat16)
Known = TypeVar("Known")
_numpy, _place = Tensor.numpy, Tensor.place.__get__
_PIECE = 2**20
#: Under `--shapes-only`, a tensor of floats with more elements has memory and no values.
most_real_elements: int | None = None


def tensors_in(value: Any) -> list[Any]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    inside = []
    for item in value if isinstance(value, (list, tuple)) else ():
        if isinstance(item, Tensor):
            inside.append(item)
        elif isinstance(item, (list, tuple, dict)):
            inside += tensors_in(item)
    return inside


def mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """The same structure, with each tensor changed."""
    if isinstance(value, Tensor):
        return change(value)
    if type(value) is dict:
        return {key: mapped(change, item) for key, item in value.items()}
    return type(value)(mapped(change, item) for item in value) if type(value) in (list, tuple) else value


@cache
def dtype_name(dtype: Any) -> str:
    name = str(dtype).rpartition(".")[2].lower()
    return name.replace("fp", "float").replace("bf16", "bfloat16") if name[-1].isdigit() else name


def is_half(tensor: Any) -> bool:
    """Comparing dtypes takes microseconds, and this is asked of every operand."""
    return tensor.element_size() == 2 and tensor.dtype in HALF


def has_values(tensor: Any) -> bool:
    return tensor is not None and bool(tensor._is_initialized()) and PLACEHOLDERS.get(tensor) is None


def is_hollow(tensor: Any) -> bool:
    return most_real_elements is not None and tensor.is_floating_point() and prod(tensor.shape) > most_real_elements


def is_too_large(values: Any) -> bool:
    """Whether a tensor of this array would be hollow."""
    return most_real_elements is not None and values.dtype.kind == "f" and values.size > most_real_elements


def local(tensor: Any) -> Any:
    """This rank's part of a semi-automatic tensor."""
    return tensor._local_value() if tensor.is_dist() else tensor


def extent(tensor: Any) -> tuple[int, int] | None:
    """The addresses at which its memory starts and ends."""
    if not has_values(tensor):
        return None
    if not tensor.is_dense() and not (tensor.is_dist() and len(tensor.process_mesh.process_ids) == 1):
        return None
    start = tensor.data_ptr()
    return start, start + prod(tensor.shape) * tensor.element_size()


def size_in_bytes(tensor: Any) -> int:
    return int(np.prod(tensor.shape)) * int(tensor.element_size())


def gradient_of(tensor: Any) -> Any:
    """Fleet's mixed precision keeps a parameter's in `main_grad`."""
    main = getattr(tensor, "main_grad", None)
    return tensor._grad_ivar() if main is None else main


def node_of(tensor: Any) -> Any:
    """Its `grad_fn`. Each look at that leaks a reference, which would keep the whole graph for good."""
    node = tensor.grad_fn
    if node is not None:
        before = sys.getrefcount(node)
        tensor.grad_fn  # noqa: B018  a second look shows how many references each one leaks
        for _ in range(2 * (sys.getrefcount(node) - before)):
            ctypes.pythonapi.Py_DecRef(ctypes.py_object(node))
    return node


def nodes_behind(outputs: list[Any]) -> set[int]:
    """The addresses of the nodes that a backward pass from these would reach."""
    seen: set[int] = set()
    pending = [node_of(output) for output in outputs]
    while pending:
        if (node := pending.pop()) is not None and node.node_ptr() not in seen:
            seen.add(node.node_ptr())
            pending += node.next_functions
    return seen


def read(tensor: Any) -> Any:
    """A copy of its values. numpy has no bfloat16, so that comes as float32."""
    if is_hollow(tensor):
        return np.broadcast_to(np.ones((), _numpy_dtype(tensor)), tensor.shape)
    if not has_values(tensor):
        return np.zeros(np.maximum(tensor.shape, 0).astype(int), _numpy_dtype(tensor))
    tensor = tensor._get_tensor_from_selected_rows() if tensor.is_selected_rows() else local(tensor)
    # `numpy()` takes its copy from Paddle's allocator, where it would count in the rank's peak.
    memory = _memory_of(tensor)
    if memory is not None:
        return widened(memory.reshape(tensor.shape).copy())
    # `numpy()` copies the whole allocation, of which a view or a slice may be a small part.
    is_view = tensor.is_dense() and _place(tensor).is_gpu_place()
    return widened(_numpy(core.eager.ops.assign(tensor.detach()) if is_view else tensor))


def peek(tensor: Any) -> Any:
    """As `read`, but it may be the tensor's very memory, so it is to be used at once."""
    memory = None if is_hollow(tensor) else _memory_of(tensor)
    return read(tensor) if memory is None else widened(memory.reshape(tensor.shape))


def _is_flat(tensor: Any) -> bool:
    return bool(has_values(tensor) and tensor.is_dense() and tensor.is_contiguous() and prod(tensor.shape))


def _memory_of(tensor: Any) -> Any:
    """The very memory of a contiguous tensor on the host, as an array. None for any other tensor."""
    if not _is_flat(tensor) or _place(tensor).is_gpu_place():
        return None
    dtype = np.dtype(dtype_name(tensor.dtype).replace("bfloat16", "uint16"))
    return np.frombuffer((ctypes.c_char * (prod(tensor.shape) * dtype.itemsize)).from_address(tensor.data_ptr()), dtype)


def checksum(tensor: Any, so_far: int = 0) -> int:
    for piece in pieces(tensor):
        so_far = zlib.crc32(piece, so_far)
    return so_far


def pieces(tensor: Any) -> Iterator[Any]:
    """Its values, flat and a piece at a time. A piece may be its very memory, so it is to be used at once."""
    if is_hollow(tensor):
        return
    tensor = local(tensor) if has_values(tensor) else tensor
    if (memory := _memory_of(tensor)) is not None:
        for start in range(0, memory.size, _PIECE):
            yield widened(memory[start : start + _PIECE])
    elif _is_flat(tensor):
        size = prod(tensor.shape)
        flat = core.eager.ops.reshape(tensor.detach(), [size])
        for start in range(0, size, _PIECE):
            yield read(flat._slice(start, min(start + _PIECE, size)))
    else:
        yield read(tensor).reshape(-1)


def _numpy_dtype(tensor: Any) -> str:
    return dtype_name(tensor.dtype).replace("bfloat16", "float32")


def write(tensor: Any, values: Any) -> None:
    """Into its memory, as NCCL does, so that the views of a fused buffer see it."""
    if is_hollow(tensor) and has_values(tensor):
        return
    with np.errstate(over="ignore", invalid="ignore"):
        values = np.ascontiguousarray(values, _numpy_dtype(tensor))
    if tensor.dtype == paddle.bfloat16:
        bits = values.view("uint32")
        values = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype("uint16")  # to the nearest, ties to even
    if not values.size:
        return
    if not has_values(tensor):
        tensor.get_tensor().set(values.reshape(tensor.shape), core.CPUPlace())
        return
    tensor = local(tensor)
    if values.size != tensor._numel():
        raise ValueError(f"{values.size:,} values do not fit a tensor of shape {tensor.shape}")
    if tensor.is_contiguous():
        ctypes.memmove(tensor.data_ptr(), values.ctypes.data, values.nbytes)
        return
    strides = [stride * values.itemsize for stride in tensor.get_strides()]
    span = values.itemsize + sum((size - 1) * stride for size, stride in zip(tensor.shape, strides))
    memory = (ctypes.c_char * span).from_address(tensor.data_ptr())
    np.ndarray(tensor.shape, values.dtype, memory, 0, strides)[...] = values.reshape(tensor.shape)


def made_of(values: Any, dtype: Any) -> Any:
    if is_too_large(np.asarray(values)):
        return paddle.empty(np.shape(values), dtype)
    tensor = Tensor(np.ascontiguousarray(values).reshape(np.shape(values)), core.CPUPlace(), False, False)
    return tensor if tensor.dtype == dtype else core.eager.ops.cast(tensor, dtype)


def like(tensor: Any, values: Any) -> Any:
    """With its dtype, and on its device."""
    made = made_of(values, tensor.dtype)
    return made._copy_to(_place(tensor), True) if _place(tensor).is_gpu_place() else made


def overwrite(tensor: Any, values: Any) -> None:
    """As `write`, but on any device."""
    if _place(tensor).is_gpu_place():
        if not np.array_equal(np.reshape(values, tensor.shape), read(tensor)):  # a write would fail a pending backward
            core.eager.ops.assign_out_(like(tensor, np.reshape(values, tensor.shape)), tensor.detach())
    else:
        write(tensor, values)


class ByTensor(Generic[Known]):
    """What is known of each tensor while it lives. Tensors compare by value, so they are no keys for a dict."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Any, Known]] = {}

    def get(self, tensor: Any) -> Known | None:
        found = self._known.get(id(tensor))
        return found[1] if found and found[0]() is tensor else None

    def __setitem__(self, tensor: Any, known: Known) -> None:
        self._known[id(tensor)] = weakref.ref(tensor), known

    def forget_the_dead(self) -> None:
        self._known = {key: entry for key, entry in self._known.items() if entry[0]() is not None}

    def items(self) -> Iterator[tuple[Any, Known]]:
        for reference, known in list(self._known.values()):
            if (tensor := reference()) is not None:
                yield tensor, known


#: The zeros that stand for semi-automatic tensors of other stages, each with its mesh.
PLACEHOLDERS: ByTensor[Any] = ByTensor()
