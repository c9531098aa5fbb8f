"""Paddle's flags for GPUs, which its CPU wheels lack. They can be set and read, and change nothing."""

import os
from typing import Any

import paddle

from progdiff.worker.compat import core
from progdiff.worker.patches import wrap

DEFAULTS: dict[str, Any] = {
    "FLAGS_benchmark_nccl": False,
    "FLAGS_check_kernel_launch": False,
    "FLAGS_conv2d_disable_cudnn": False,
    "FLAGS_conv_workspace_size_limit": 512,
    "FLAGS_cublaslt_exhaustive_search_times": 0,
    "FLAGS_cudnn_batchnorm_spatial_persistent": False,
    "FLAGS_cudnn_deterministic": False,
    "FLAGS_cudnn_exhaustive_search": False,
    "FLAGS_cudnn_exhaustive_search_times": -1,
    "FLAGS_embedding_deterministic": 0,
    "FLAGS_enable_cublas_tensor_op_math": False,
    "FLAGS_enable_gpu_memory_usage_log": False,
    "FLAGS_enable_gpu_memory_usage_log_mb": True,
    "FLAGS_flash_attn_version": 2,
    "FLAGS_fraction_of_gpu_memory_to_use": 0.92,
    "FLAGS_gemm_use_half_precision_compute_type": False,
    "FLAGS_gpu_memory_limit_mb": 0,
    "FLAGS_initial_gpu_memory_in_mb": 0,
    "FLAGS_nccl_blocking_wait": False,
    "FLAGS_reallocate_gpu_memory_in_mb": 0,
    "FLAGS_selected_gpus": "",
    "FLAGS_sync_nccl_allreduce": True,
    "FLAGS_use_fast_math": False,
}


def parsed(text: str, like: Any) -> Any:
    return text.lower() in ("1", "true") if isinstance(like, bool) else type(like)(text)


def install() -> None:
    lacking = DEFAULTS.keys() - set(core.globals().keys())
    values = {
        name: parsed(os.environ[name], DEFAULTS[name]) if name in os.environ else DEFAULTS[name] for name in lacking
    }

    def get_flags(get: Any, flags: Any) -> Any:
        names = [flags] if isinstance(flags, str) else flags
        return {name: values[name] if name in values else get(name)[name] for name in names}

    def set_flags(store: Any, flags: dict[str, Any]) -> None:
        store({name: value for name, value in flags.items() if name not in values})
        values.update({name: value for name, value in flags.items() if name in values})

    wrap(paddle, "get_flags", get_flags)
    wrap(paddle, "set_flags", set_flags)
