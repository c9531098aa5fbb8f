"""What Paddle's way of naming a variable says about where it comes from. Only this file knows the suffixes."""

import re
from enum import Flag, auto
from functools import cache

NO_VARIABLE = "@EMPTY@"
_GRADIENT, _SNAPSHOT = "@GRAD", "@SNAPSHOT"
#: LocalSGD's step, the step of its last averaging, and its period.
LOCALSGD_COUNTERS = ("@STEP_COUNTER@", "last_step", "k_steps")
DGC_COUNTER = "__g_dgc_counter__"
_NUMBERS = re.compile(r"\d+")


class Origin(Flag):
    GRADIENT = auto()
    CAST = auto()
    RECOMPUTED = auto()
    #: A shard's room for another rank's parameter.
    BORROWED = auto()
    OFFLOADED = auto()
    #: Paddle made the name up, so nobody feeds it.
    GENERATED = auto()
    SNAPSHOT = auto()
    MERGED = auto()
    #: The state that one strategy adds.
    MERGE_STATE = auto()
    PIPELINE_STATE = auto()
    LOCALSGD_STATE = auto()
    ADAPTIVE_STATE = auto()
    AMP_STATE = auto()
    DGC_STATE = auto()
    LOSS_SCALE = auto()

    __hash__ = object.__hash__  # Enum's own runs in Python


_PATTERNS = {
    Origin.GRADIENT: _GRADIENT,
    Origin.CAST: r"\.cast_",
    Origin.RECOMPUTED: r"\.subprog_",
    Origin.BORROWED: "@BroadCast",
    Origin.OFFLOADED: "@Pinned|@Fetch",
    Origin.GENERATED: r"\.tmp_\d|^tmp_\d|@GRAD|\.cast_|\.subprog_|@BroadCast|^_generated_var|^%|^FusedOutput",
    Origin.SNAPSHOT: f"{_SNAPSHOT}$",
    Origin.MERGED: "@GradientMerge$",
    Origin.MERGE_STATE: "@GradientMerge|@GradiantMerge|@GRAD@MERGE$|^gradient_merge_",
    Origin.PIPELINE_STATE: "@MERGED|@GRAD@MERGE$",
    Origin.LOCALSGD_STATE: f"{_SNAPSHOT}$|^(begin_step|{'|'.join(LOCALSGD_COUNTERS)})$",
    Origin.ADAPTIVE_STATE: "^(loss_0|lr_0|avg_loss)$",
    Origin.AMP_STATE: "^(loss_scaling|num_good_steps|num_bad_steps)|fp32_master",
    Origin.DGC_STATE: r"__g_\w+__|__dgc_",
    Origin.LOSS_SCALE: "loss_scaling",
}
_DERIVED_SUFFIX = re.compile(r"@GRAD.*|(\.cast_(fp16|bf16|fp32)(_\d+)?|\.subprog_\d+|@BroadCast(_\d+)?)+(@GRAD.*)?$")
_COPY_SUFFIX = re.compile(r"\.subprog_\d+")


@cache
def _pattern(origin: Origin) -> re.Pattern[str]:
    return re.compile("|".join(pattern for known, pattern in _PATTERNS.items() if known in origin))


def has_origin(name: str, origin: Origin) -> bool:
    """Whether it has any of these."""
    return _pattern(origin).search(name) is not None


def is_gradient(name: str) -> bool:
    return _GRADIENT in name


def is_borrowed(name: str) -> bool:
    return "@BroadCast" in name


def is_recomputed(name: str) -> bool:
    return ".subprog_" in name


def base_name(name: str) -> str:
    """The variable that Paddle derived this name from: `w` for `w.cast_fp16@GRAD` or `w@BroadCast_1`."""
    return _DERIVED_SUFFIX.sub("", name, count=1)


def differentiated(name: str) -> str:
    """The variable, or the slot, that this one holds the gradient of."""
    return name.partition(_GRADIENT)[0]


def before_cast(name: str) -> str:
    return name.partition(".cast_")[0]


def before_recompute(name: str) -> str:
    return _COPY_SUFFIX.sub("", name)


def gradient_name(name: str) -> str:
    return name + _GRADIENT


def snapshot_name(parameter: str) -> str:
    return parameter + _SNAPSHOT


def copies_of(parameter: str) -> tuple[str, ...]:
    """The persistent variables that start from a parameter's values."""
    return parameter, snapshot_name(parameter), f"{parameter}_fp32_master_0"


def without_numbers(name: str) -> str:
    return _NUMBERS.sub("", name)
