"""What an optimizer is set to, and how finely float32 is computed."""

from typing import Any

import paddle

from progdiff.worker.compat import core
from progdiff.worker.eager.parameters import Parameters, given_to
from progdiff.worker.rank import Rank

_NUMBERS = ("momentum", "beta1", "beta2", "epsilon", "rho", "weight_decay", "regularization_coeff", "rescale_grad")
#: From this compute capability on, cuBLAS and cuDNN may round the operands of a product to TF32.
_FIRST_WITH_TF32 = 8


def scheduled_rate(optimizer: Any) -> float | None:
    """None for one that follows a metric."""
    follows_metric = isinstance(optimizer._learning_rate, paddle.optimizer.lr.ReduceOnPlateau)
    return None if follows_metric else float(optimizer.get_lr())


def _clipping(clip: Any) -> str:
    """Fleet wraps the script's clip in one of its own."""
    clip = getattr(clip, "_clip", clip)
    limit = getattr(clip, "clip_norm", getattr(clip, "max", None))
    return "off" if clip is None else f"{limit:g}" if isinstance(limit, (int, float)) else type(clip).__name__


def settings_of(optimizer: Any, parameters: Parameters) -> dict[str, str]:
    numbers = {name.replace("_", " "): vars(optimizer).get(f"_{name}") for name in _NUMBERS}
    settings = {name: f"{value:g}" for name, value in numbers.items() if isinstance(value, (int, float))}
    settings |= {"kind": type(optimizer).__name__, "clipping limit": _clipping(getattr(optimizer, "_grad_clip", None))}
    is_decayed = getattr(optimizer, "_apply_decay_param_fun", None)
    for holder in given_to(optimizer):
        if (parameter := parameters.whole_of(holder)) in parameters:
            own = [f"rate × {getattr(holder, 'optimize_attr', {}).get('learning_rate', 1):g}"]
            own += ["no decay"] * bool(is_decayed and not is_decayed(parameter.name))
            own += ["no clipping"] * (not getattr(holder, "need_clip", True))
            settings[f"treatment of {parameters.known(parameter).name}"] = ", ".join(own)
    return settings


def precision_of_float32(rank: Rank) -> str:
    is_on = rank.task.device == "gpu" and hasattr(core, "get_cublas_switch")
    is_on = is_on and (core.get_cublas_switch() or core.get_cudnn_switch())
    return "tf32" if is_on and paddle.device.cuda.get_device_capability()[0] >= _FIRST_WITH_TF32 else "float32"


def switch_tf32_off() -> None:
    for switch in ("set_cublas_switch", "set_cudnn_switch"):
        if hasattr(core, switch):
            getattr(core, switch)(False)
