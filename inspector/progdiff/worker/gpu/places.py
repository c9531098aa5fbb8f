"""Which GPU a rank has chosen, and which of its tensors are on the host. All of them really are."""

import os
import re
from typing import Any

import paddle

from progdiff.ir.authors import is_script
from progdiff.worker import patches
from progdiff.worker.compat import base, core
from progdiff.worker.gpu.callers import answering, asker, sees_tensors_on_a_gpu
from progdiff.worker.ops import tensors
from progdiff.worker.ops.tensors import ByTensor, Tensor
from progdiff.worker.patches import replace_everywhere, wrap

_GPU_NAME = re.compile(r"(?:gpu|cuda)(?::(\d+))?", re.IGNORECASE)


class _ToTheScript(type(core.CPUPlace)):  # type: ignore[misc]
    def __instancecheck__(cls, place: Any) -> bool:
        return is_script(asker()) and type(place) is cls


def _asked(answer: bool, truth: bool = False) -> Any:
    return lambda place: answer if sees_tensors_on_a_gpu(asker()) else truth


class _Gpu:
    """What a GPU's place answers. Paddle's C++ sees the CPU's place that it is mixed into."""

    index = 0
    is_gpu_place, is_cpu_place = _asked(True), _asked(False, truth=True)

    def get_device_id(self) -> int:
        return self.index

    gpu_device_id = get_device_id

    def __repr__(self) -> str:
        return f"Place(gpu:{self.index})" if is_script(asker()) else "Place(cpu)"

    __str__ = __repr__


class CUDAPlace(_Gpu, core.CPUPlace, metaclass=_ToTheScript):  # type: ignore[misc]
    def __init__(self, index: int = 0) -> None:
        core.CPUPlace.__init__(self)
        self.index = index


class CUDAPinnedPlace(core.CPUPlace, metaclass=_ToTheScript):  # type: ignore[misc]
    is_cuda_pinned_place, is_cpu_place = _asked(True), _asked(False, truth=True)


class _TensorsGpu(_Gpu, core.Place):  # type: ignore[misc]
    def __init__(self, index: int) -> None:
        core.Place.__init__(self)
        self.set_place(core.CPUPlace())
        self.index = index


def _is_host(place: Any) -> bool:
    if isinstance(place, str):
        return place.lower() in ("cpu", "gpu_pinned")
    return type(place) in (core.CPUPlace, CUDAPinnedPlace)


class Places:
    def __init__(self, own: int, count: int) -> None:
        """The launcher has given this rank the GPU `own`, of the machine's `count`."""
        self.own, self.count = own, count
        #: None while the script has chosen the CPU.
        self.current: int | None = own
        #: Where the memory of each tensor on the host began. One that is given other memory may be anywhere.
        self._on_host: ByTensor[int] = ByTensor()

    def install(self) -> None:
        replace_everywhere(core.CUDAPlace, CUDAPlace)
        replace_everywhere(core.CUDAPinnedPlace, CUDAPinnedPlace)
        wrap(paddle.device, "set_device", self._set_device)
        answering(paddle.device.get_device, lambda input=None: "cpu" if self.current is None else f"gpu:{self.current}")
        for parse in (paddle.device._convert_to_place, base.framework._get_paddle_place):
            replace_everywhere(parse, lambda name, parse=parse: self._named(name) or parse(name))
        replace_everywhere(
            paddle.static.cuda_places, lambda device_ids=None: list(map(CUDAPlace, device_ids or [self.own]))
        )
        replace_everywhere(base.framework.cuda_pinned_places, lambda device_count=1: [CUDAPinnedPlace()] * device_count)
        patches.assign(paddle.distributed.ParallelEnv, "_device_id", self.own)
        true_place = Tensor.place
        patches.assign(
            Tensor, "place", property(lambda tensor: self._place_of(tensor, asker()) or true_place.__get__(tensor))
        )
        patches.assign(
            Tensor,
            "cuda",
            lambda tensor, *arguments, **options: self._moved(tensor) if self.is_on_host(tensor) else tensor,
        )
        for name in ("cpu", "pin_memory"):
            patches.assign(Tensor, name, lambda tensor, *arguments, **options: self._to_host(tensor))
        wrap(Tensor, "_to", self._to)
        wrap(paddle, "to_tensor", self._to_tensor)

    def physical(self) -> str:
        """The current GPU. A script may have hidden the others itself."""
        index = self.own if self.current is None else self.current
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        return visible[index] if index < len(visible) and visible[index] else str(index)

    def _named(self, name: Any) -> Any:
        if name == "gpu_pinned":
            return CUDAPinnedPlace()
        if not isinstance(name, str) or not (named := _GPU_NAME.fullmatch(name)):
            return None
        if int(named[1] or 0) >= self.count:
            raise ValueError(f"there is no {name}: this machine has a GPU for each rank, so {self.count}")
        return CUDAPlace(int(named[1] or self.own))

    def _set_device(self, set_device: Any, device: Any) -> Any:
        place = CUDAPlace(device) if isinstance(device, int) else self._named(device) or device
        self.current = getattr(place, "index", None) if isinstance(place, _Gpu) else None
        host = set_device("cpu")
        return host if self.current is None else place

    def is_on_host(self, tensor: Any) -> bool:
        start = self._on_host.get(tensor)
        return start is not None and (span := tensors.extent(tensor)) is not None and span[0] == start

    def _place_of(self, tensor: Any, module: str) -> Any:
        is_on_gpu = sees_tensors_on_a_gpu(module) and self.current is not None and not self.is_on_host(tensor)
        return _TensorsGpu(self.current or 0) if is_on_gpu else None

    def _marked(self, tensor: Any) -> Any:
        if span := tensors.extent(tensor):
            self._on_host[tensor] = span[0]
        return tensor

    @staticmethod
    def _moved(tensor: Any) -> Any:
        """Offloading frees the original, so this must be a copy."""
        copy = (tensor.detach() if tensor.is_leaf else tensor).clone()
        copy.stop_gradient, copy.persistable = tensor.stop_gradient, tensor.persistable
        return copy

    def _to_host(self, tensor: Any) -> Any:
        return (
            self._marked(self._moved(tensor)) if tensors.has_values(tensor) and not self.is_on_host(tensor) else tensor
        )

    def _to(self, to: Any, tensor: Any, device: Any = None, *arguments: Any, **options: Any) -> Any:
        result = to(tensor, device, *arguments, **options)
        if isinstance(device, str) and _is_host(device):
            return self._to_host(result)
        return result.cuda() if self._named(device) or isinstance(device, _Gpu) else result

    def _to_tensor(self, make: Any, data: Any, dtype: Any = None, place: Any = None, *rest: Any, **options: Any) -> Any:
        made = make(data, dtype, place, *rest, **options)
        return self._marked(made) if _is_host(place) and isinstance(made, Tensor) else made
