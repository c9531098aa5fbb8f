"""What a script may ask of its GPU: one consistent machine, with a GPU of compute capability 8.0 for each rank.

Paddle offers the same call under several modules, so each answer is given by name to all of them that have it.
"""

import sys
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, NoReturn

import paddle

from progdiff.worker import patches
from progdiff.worker.compat import IS_PADDLE_3, core
from progdiff.worker.failures import CannotRun
from progdiff.worker.gpu import flags, streams, transfers
from progdiff.worker.gpu.callers import answering
from progdiff.worker.gpu.places import Places
from progdiff.worker.patches import replace_everywhere
from progdiff.worker.rank import Rank

_NAME, _CAPABILITY, _MEMORY = "progdiff stand-in GPU", (8, 0), 80 * 2**30
_CUDNN, _NCCL = 8907, 21903
_MODULES = ("paddle", "paddle.device", "paddle.device.cuda", "paddle.cuda", "paddle.amp")
#: These need a real driver.
REFUSED = (
    *("CUDAGraph", "cudart", "check_error", "get_stream_from_external", "_get_stream_from_external", "memory_summary"),
    *("tensor_from_cuda_array_interface", "vmm_compact"),
)

Answers = dict[str, Callable[..., Any]]


def _always(value: Any) -> Callable[..., Any]:
    return lambda *arguments, **options: value


def _refuse(name: str, *arguments: Any, **options: Any) -> NoReturn:
    raise CannotRun(f"{name} needs a real GPU")


def _named(name: str) -> list[tuple[Any, Any]]:
    """Each module that has this name, with what it stands for there."""
    modules = [core, *filter(None, map(sys.modules.get, _MODULES))]
    return [(module, getattr(module, name)) for module in modules if hasattr(module, name)]


def _identity(places: Places) -> Answers:
    """Paddle's own code gets the true answers to these."""
    gpus = [f"gpu:{index}" for index in range(places.count)]
    return {
        **dict.fromkeys(("is_compiled_with_cuda", "is_compiled_with_nccl", "is_available"), _always(True)),
        **dict.fromkeys(("is_float16_supported", "is_bfloat16_supported", "is_bf16_supported"), _always(True)),
        "is_initialized": _always(True),
        **dict.fromkeys(("device_count", "get_cuda_device_count"), _always(places.count)),
        **dict.fromkeys(("current_device", "get_cuda_current_device_id"), lambda: places.current or 0),
        **dict.fromkeys(("get_cudnn_version", "cudnn_version"), _always(_CUDNN)),
        "get_all_device_type": lambda: ["cpu", "gpu"] if not IS_PADDLE_3 else ["gpu"],
        "get_available_device": lambda: list(gpus),
    }


def _memory() -> Answers:
    """The figures are those of Paddle's allocator on the host. A peak is never reset, as the run reports it too."""

    def used(*arguments: Any, **options: Any) -> int:
        return int(core.host_memory_stat_current_value("Allocated", 0))

    def peak(*arguments: Any, **options: Any) -> int:
        return int(core.host_memory_stat_peak_value("Allocated", 0))

    resets = ("reset_max_memory_allocated", "reset_max_memory_reserved", "reset_peak_memory_stats")
    return {
        **dict.fromkeys(("memory_allocated", "memory_reserved", "device_memory_stat_current_value"), used),
        **dict.fromkeys(("max_memory_allocated", "max_memory_reserved", "device_memory_stat_peak_value"), peak),
        **dict.fromkeys((*resets, "device_memory_stat_reset_peak_value"), _always(None)),
        **dict.fromkeys(("empty_cache", "cuda_empty_cache", "ipc_collect"), _always(None)),
        "gpu_memory_available": lambda: _MEMORY - used(),
        "mem_get_info": lambda device=None: (_MEMORY - used(), _MEMORY),
    }


def _streams(rank: Rank) -> Answers:
    streams.Stream.current = streams.Stream()
    streams.Stream.wait_for_transfers = partial(transfers.synchronise, rank)

    def current(*arguments: Any, **options: Any) -> streams.Stream:
        return streams.Stream.current

    return {
        **dict.fromkeys(("Stream", "CUDAStream"), streams.Stream),
        **dict.fromkeys(("Event", "CUDAEvent"), streams.Event),
        **dict.fromkeys(("current_stream", "_get_current_stream", "_get_legacy_default_stream"), current),
        **dict.fromkeys(("set_stream", "_set_current_stream"), streams.set_stream),
        **dict.fromkeys(("stream_guard", "stream", "StreamContext"), streams.StreamGuard),
        **dict.fromkeys(
            ("synchronize", "_cuda_synchronize", "_device_synchronize"), lambda device=None: transfers.synchronise(rank)
        ),
        **dict.fromkeys(("is_current_stream_capturing", "is_cuda_graph_capturing"), _always(False)),
        **dict.fromkeys(("nvprof_nvtx_push", "nvprof_nvtx_pop", "nvprof_start", "nvprof_stop"), _always(None)),
        **dict.fromkeys(("nvprof_enable_record_event", "nvprof_disable_record_event"), _always(None)),
        "AsyncLoad": streams.AsyncLoad,
        "_check_last_cuda_error": _always(None),
    }


def _device() -> Answers:
    major, minor = _CAPABILITY
    properties = SimpleNamespace(name=_NAME, major=major, minor=minor, total_memory=_MEMORY, multi_processor_count=108)
    return {
        "get_device_properties": _always(properties),
        "get_device_name": _always(_NAME),
        "get_device_capability": _always(_CAPABILITY),
        "nccl_version": _always(_NCCL),
    }


def _install_generators(places: Places) -> None:
    """Every GPU's generator is the CPU's, which the kernels here draw from."""
    generator = core.default_cpu_generator()
    replace_everywhere(core.default_cuda_generator, _always(generator))

    def get_states(device: Any = None) -> list[Any]:
        return [generator.get_state()] * (1 if device == "cpu" else places.count)

    def set_states(state_list: list[Any], device: Any = None) -> None:
        generator.set_state(state_list[min(places.current or 0, len(state_list) - 1)])

    for get, store in (("get_rng_state", "set_rng_state"), ("get_cuda_rng_state", "set_cuda_rng_state")):
        replace_everywhere(getattr(paddle, get), get_states)
        replace_everywhere(getattr(paddle, store), set_states)
    for module in filter(None, map(sys.modules.get, ("paddle.device", "paddle.cuda")) if IS_PADDLE_3 else ()):
        patches.assign(module, "get_rng_state", lambda device=None: generator.get_state())
        patches.assign(module, "set_rng_state", lambda new_state, device=None: generator.set_state(new_state))


def _enable_attention_kernels() -> None:
    """Paddle 3.3 notes at import which of them its wheel was built with."""
    enabled = getattr(sys.modules.get("paddle.nn.attention.sdpa"), "_backend_enabled", {})
    enabled.update(dict.fromkeys(enabled, True))


def install(rank: Rank, places: Places) -> None:
    places.install()
    flags.install()
    _install_generators(places)
    _enable_attention_kernels()
    for name, answer in _identity(places).items():
        for question in {id(found): found for _, found in _named(name)}.values():
            answering(question, answer)
        patches.supply(core, name, answer)
    refusals: Answers = {name: partial(_refuse, name) for name in REFUSED}
    for name, answer in (_memory() | _streams(rank) | _device() | refusals).items():
        for module, original in _named(name):
            if callable(original):
                replace_everywhere(original, answer)
                patches.assign(module, name, answer)
        patches.supply(core, name, answer)
        if name in paddle.device.__all__:  # a CPU wheel lists some that only a GPU wheel defines
            patches.supply(paddle.device, name, answer)
    for name, version in (("cuda", "11.8"), ("cudnn", "8.9.7")):
        answering(getattr(paddle.version, name), _always(version))
    patches.assign(vars(paddle.version), "nccl", _always(str(_NCCL)))
