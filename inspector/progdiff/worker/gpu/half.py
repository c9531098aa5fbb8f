"""AMP on a CPU, where Paddle switches it off without a word.

Operands are cast by the tracer's own lists. Half tensors stay half, so they round and overflow as on a GPU, and each op
computes in float32 between two casts.
"""

import importlib
from functools import cache
from typing import Any

import paddle

from progdiff.ir.catalogue import Transfer, spec_of
from progdiff.ir.kinds import COMMUNICATION, Kind
from progdiff.worker import workarounds
from progdiff.worker.compat import IS_PADDLE_3, LINEAR_IS_TWO_OPS, base, core
from progdiff.worker.gpu.half_kernels import WITHOUT_GPU_KERNEL
from progdiff.worker.gpu.kernels import KERNELS
from progdiff.worker.ops import calls, tensors
from progdiff.worker.ops.dispatch import Arguments, Dispatch, Entry, Options
from progdiff.worker.ops.tensors import HALF, mapped, tensors_in
from progdiff.worker.rank import Rank

_FLOATS = (*HALF, paddle.float32)
_WITHOUT_ARITHMETIC = frozenset({Kind.CAST, Kind.COPY, Kind.UNSCALE, Kind.SYNC_COMM, Kind.SYNC_COMPUTE, Kind.CONSTANT})
#: The ops that C++ runs in place of another.
_LISTED_AS = {"linear": "matmul", "linear_v2": "matmul"}
_MAKE_FROM_NOTHING = ("gaussian", "uniform", "truncated_gaussian_random", "arange", "linspace", "eye")
_WRITE_LATER_ARGUMENTS = ("split", "concat")
#: Beside a result like their input, they give statistics in float32.
_RESULT_LIKE_INPUT = (
    "flash_attn",
    "flashmask_attention",
    "flash_attn_qkvpacked",
    "rms_norm",
    "fast_rms_norm",
    "fast_ln",
)
#: Their stand-ins see to the precision themselves.
_OWN_PRECISION = ("fused_linear_param_grad_add", "fused_rms_norm_ext")
#: AMP casts their operands, and their stand-ins then keep each dtype as the GPU kernel does.
_KEEP_DTYPES = ("moe_gate_dispatch", "moe_combine", "moe_permute", "moe_unpermute")
_OF_ONE_DTYPE = ("fused_rotary_position_embedding", "flash")
_AMP_OFF = core.AmpLevel.O0
_cast = core.eager.ops.cast


@cache
def kernel_names(listed: frozenset[str]) -> frozenset[str]:
    """The lists use the names of static graphs."""
    return listed | {core._get_phi_kernel_name(name) for name in listed}


def computes(op: str) -> bool:
    spec = spec_of(op)
    is_exchange = spec.kind in COMMUNICATION - {Kind.SPLIT_LOSS} or spec.kind is Kind.SPLIT_INPUT
    return not (spec.kind in _WITHOUT_ARITHMETIC or spec.only_moves_values or is_exchange or op in _OWN_PRECISION)


def _is_dtype(value: Any) -> bool:
    return isinstance(value, (core.DataType, core.VarDesc.VarType))


def _half_among(arguments: Arguments) -> Any:
    names = (tensors.dtype_name(value) for value in arguments if _is_dtype(value))
    return next((getattr(paddle, name) for name in names if name in WITHOUT_GPU_KERNEL), None)


def _float32_for(value: Any) -> Any:
    return paddle.float32 if _is_dtype(value) else value


class _GpuPlace:
    def __getattr__(self, question: str) -> Any:
        return lambda: question == "is_gpu_place"


class _TracerOnGpu:
    _expected_place = _GpuPlace()

    def __init__(self, tracer: Any) -> None:
        vars(self)["_tracer"] = tracer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tracer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._tracer, name, value)


def _tracer_on_gpu() -> Any:
    return (tracer := base.framework._dygraph_tracer()) and _TracerOnGpu(tracer)


def _switch_amp_on() -> None:
    auto_cast, scaler = (vars(importlib.import_module(f"paddle.amp.{name}")) for name in ("auto_cast", "grad_scaler"))
    auto_cast["_dygraph_tracer"] = scaler["_dygraph_tracer"] = _tracer_on_gpu
    auto_cast["_is_gpu_float16_supported"] = auto_cast["_is_gpu_bfloat16_supported"] = lambda: True


class HalfPrecision:
    def __init__(self, rank: Rank, dispatch: Dispatch) -> None:
        self._rank = rank
        #: For the op that is being called. Asking the tracer takes microseconds.
        self._is_amp_on = False
        _switch_amp_on()
        dispatch.convert, dispatch.compute = self._cast_operands, self._compute

    @staticmethod
    def _dtype_for(op: str, floats: list[Any], tracer: Any) -> Any:
        allowed, blocked = (kernel_names(frozenset(listed)) for listed in tracer._get_amp_op_list())
        half, level, name = getattr(paddle, tracer._amp_dtype), tracer._amp_level, _LISTED_AS.get(op, op)
        if name in WITHOUT_GPU_KERNEL[tracer._amp_dtype]:
            return paddle.float32
        if name in allowed:
            return half
        if name in blocked or level == core.AmpLevel.OD:
            return paddle.float32
        if level == core.AmpLevel.O2 and not tracer._use_promote:
            return half
        return paddle.float32 if any(found.dtype == paddle.float32 for found in floats) else half

    def _cast_operands(self, entry: Entry, arguments: Arguments, options: Options) -> tuple[Arguments, Options]:
        tracer = base.framework._dygraph_tracer()
        self._is_amp_on = tracer._amp_level != _AMP_OFF
        if not self._is_amp_on or not computes(entry.op):
            return arguments, options
        is_norm = spec_of(entry.op).keeps_float32_weights
        floats = [found for found in tensors_in([arguments, options]) if found.dtype in _FLOATS][
            : 1 if is_norm else None
        ]
        if not floats or (entry.op.endswith("_") and not is_norm):
            return arguments, options
        dtype = self._dtype_for(entry.describe(entry.op, arguments, options).op, floats, tracer)
        has_bias = entry.op == "linear" and len(floats) == 3
        if LINEAR_IS_TWO_OPS and has_bias and self._dtype_for("add", floats[2:], tracer) == paddle.float32:
            floats = floats[:2]
        wanted = {id(found) for found in floats if found.dtype != dtype}
        cast: tuple[Arguments, Options] = mapped(
            lambda found: paddle._C_ops.cast(found, dtype) if id(found) in wanted else found, (arguments, options)
        )
        return cast

    def _note_emulation(self) -> None:
        if not self._rank.emulated and not self._rank.task.hollow_kernels:
            workarounds.emulate_half_precision(self._rank)
            self._rank.note_emulation()

    def _refuse_as_a_gpu_would(self, op: str, given: list[Any]) -> None:
        """A variant that switches AMP off is not the script's doing."""
        dtypes = sorted({tensors.dtype_name(found.dtype) for found in given if found.dtype in _FLOATS})
        task = self._rank.task
        if not task.keeps_written and "amp" not in task.strategies:
            return
        lacking = [name for name in dtypes if op.rstrip("_") in WITHOUT_GPU_KERNEL.get(name, ())]
        if lacking and not IS_PADDLE_3 and computes(op):  # the table is of Paddle 2's wheel
            raise ValueError(f"{op} has no {lacking[0]} kernel on a GPU. Call it under auto_cast, or in float32")
        if len(dtypes) > 1 and (spec_of(op).transfer is Transfer.CONTRACTION or op.startswith(_OF_ONE_DTYPE)):
            raise ValueError(
                f"{op} is given {' and '.join(dtypes)}, and its GPU kernel takes one dtype. Call it under auto_cast"
            )
        if op.startswith("flash") and given[0].dtype not in HALF:
            raise ValueError(f"{op} is given {dtypes[0]}, and its GPU kernel takes only float16 and bfloat16")

    def _compute(self, entry: Entry, arguments: Arguments, options: Options) -> Any:
        given = tensors_in([*arguments, *options.values()])
        halves = [found for found in given if tensors.is_half(found) and tensors.has_values(found)]
        if not self._is_amp_on and given and not halves and not entry.op.startswith("flash"):
            return entry.run(*arguments, **options)
        tracer = base.framework._dygraph_tracer()
        level, tracer._amp_level = tracer._amp_level, _AMP_OFF
        try:
            if (
                LINEAR_IS_TWO_OPS
                and self._is_amp_on
                and entry.op == "linear"
                and halves
                and given[-1].dtype == paddle.float32
            ):
                self._note_emulation()
                product = _cast(paddle.matmul(*(_cast(own, paddle.float32) for own in given[:2])), halves[0].dtype)
                return _cast(product, paddle.float32) + given[-1]
            if halves or entry.op.startswith("flash"):
                self._refuse_as_a_gpu_would(entry.op, given)
            if self._rank.task.hollow_kernels and entry.op not in KERNELS:  # they take half precision
                return entry.run(*arguments, **options)
            if not given and entry.op in _MAKE_FROM_NOTHING and (half := _half_among(arguments)):
                return _cast(entry.run(*(_float32_for(value) for value in arguments), **options), half)
            if not halves or not computes(entry.op) or entry.op.startswith(_KEEP_DTYPES):
                return entry.run(*arguments, **options)
            self._note_emulation()
            if spec_of(entry.op).kind is Kind.UPDATE:
                return self._update(entry, arguments, halves)
            if entry.describe is calls.of_legacy_op and entry.op in _WRITE_LATER_ARGUMENTS:
                return self._into_arguments(entry, arguments)
            return self._in_float32(entry, arguments, options, given, halves)
        finally:
            tracer._amp_level = level

    @staticmethod
    def _into_arguments(entry: Entry, arguments: Arguments) -> Any:
        """An older op is handed the tensors for its results."""
        source, targets = arguments[0], arguments[1]
        half = tensors_in(source)[0].dtype
        results = mapped(lambda target: tensors.Tensor(), targets)
        entry.run(mapped(lambda found: _cast(found, paddle.float32), source), results, *arguments[2:])
        for result, target in zip(tensors_in(results), tensors_in(targets)):
            if tensors.has_values(target) and target.dtype == half and target._numel() == result._numel():
                tensors.write(target, tensors.read(result))  # a parameter that shares this memory keeps its shape
            else:
                _cast(result, half)._share_underline_tensor_to(target)
        return targets

    @staticmethod
    def _in_float32(entry: Entry, arguments: Arguments, options: Options, given: list[Any], halves: list[Any]) -> Any:
        wide = {id(found): _cast(found, paddle.float32) for found in halves}
        written = tensors_in([arguments[at] for at in calls.written_arguments(entry.op) if at < len(arguments)])
        arguments, options = mapped(lambda found: wide.get(id(found), found), (arguments, options))
        result, half = entry.run(*arguments, **options), halves[0].dtype
        if spec_of(entry.op).keeps_float32_weights or entry.op in _RESULT_LIKE_INPUT:
            first, *statistics = result if isinstance(result, tuple) else (result,)
            first = _cast(first, given[0].dtype)
            return (first, *statistics) if statistics else first
        if written:
            narrow = {id(wide[id(found)]): found for found in written if id(found) in wide}
            for target in narrow.values():
                if wide[id(target)].stop_gradient and wide[id(target)].shape == target.shape:
                    tensors.write(target, tensors.read(wide[id(target)]))
                else:
                    core.eager.ops.assign_out_(_cast(wide[id(target)], target.dtype), target)
            return mapped(lambda found: narrow.get(id(found), found), result)
        asks_for_float32 = any(isinstance(value, type(half)) and value == paddle.float32 for value in arguments)
        has_float32 = any(found.dtype == paddle.float32 and found.ndim for found in given)
        if asks_for_float32 or has_float32:
            return result
        return mapped(
            lambda found: _cast(found, half) if found.dtype == paddle.float32 and tensors.has_values(found) else found,
            result,
        )

    @staticmethod
    def _update(entry: Entry, arguments: Arguments, halves: list[Any]) -> Any:
        """CPU kernels ignore master weights, so those take the parameters' place."""
        named = dict(zip(calls.argument_names(entry.op), arguments))
        wide = {id(found): _cast(found.detach(), paddle.float32) for found in halves}
        master_param = named.get("master_param") if named.get("multi_precision") else None
        masters = tensors_in(master_param)
        wide |= {id(parameter): master for parameter, master in zip(tensors_in(arguments[0]), masters)}
        named |= {name: value for name, value in (("master_param", None), ("multi_precision", False)) if name in named}
        result = entry.run(*mapped(lambda found: wide.get(id(found), found), list(named.values())))
        for found in halves:
            tensors.write(found, tensors.read(wide[id(found)]))
        own = {id(wide[id(found)]): found for found in halves}
        result = mapped(lambda found: own.get(id(found), found), result)
        return (*result[:-1], master_param) if masters else result  # the GPU kernel's last result
