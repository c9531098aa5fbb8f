"""AMP on a CPU, where Paddle switches it off without a word.

Operands are cast by the tracer's own lists. Half tensors stay half, so they round and overflow as on a GPU, and each op
computes in float32 between two casts.
"""

import importlib
from functools import cache
from typing import Any

import paddle

from progdiff.ir.catalogue import spec_of
from progdiff.ir.kinds import COMMUNICATION, Kind
from progdiff.worker import workarounds
from progdiff.worker.compat import base, core
from progdiff.worker.eager import calls, tensors
from progdiff.worker.eager.dispatch import Arguments, Dispatch, Entry, Options
from progdiff.worker.eager.tensors import HALF, mapped, tensors_in
from progdiff.worker.rank import Rank

_FLOATS = (*HALF, paddle.float32)
_WITHOUT_ARITHMETIC = frozenset({Kind.CAST, Kind.COPY, Kind.UNSCALE, Kind.SYNC_COMM, Kind.SYNC_COMPUTE, Kind.CONSTANT})
#: The ops that C++ runs in place of another.
_LISTED_AS = {"linear": "matmul", "linear_v2": "matmul"}
_cast = core.eager.ops.cast


@cache
def kernel_names(listed: frozenset[str]) -> frozenset[str]:
    """The lists use the names of static graphs."""
    return listed | {core._get_phi_kernel_name(name) for name in listed}


def computes(op: str) -> bool:
    spec = spec_of(op)
    is_exchange = spec.kind in COMMUNICATION - {Kind.SPLIT_LOSS} or spec.kind is Kind.SPLIT_INPUT
    return not (spec.kind in _WITHOUT_ARITHMETIC or spec.only_moves_values or is_exchange)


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
        _switch_amp_on()
        dispatch.convert, dispatch.compute = self._cast_operands, self._compute

    @staticmethod
    def _dtype_for(op: str, floats: list[Any], tracer: Any) -> Any:
        allowed, blocked = (kernel_names(frozenset(listed)) for listed in tracer._get_amp_op_list())
        half, level, name = getattr(paddle, tracer._amp_dtype), tracer._amp_level, _LISTED_AS.get(op, op)
        if name in allowed:
            return half
        if name in blocked or level == core.AmpLevel.OD:
            return paddle.float32
        if level == core.AmpLevel.O2 and not tracer._use_promote:
            return half
        return paddle.float32 if any(found.dtype == paddle.float32 for found in floats) else half

    def _cast_operands(self, entry: Entry, arguments: Arguments, options: Options) -> tuple[Arguments, Options]:
        tracer = base.framework._dygraph_tracer()
        if tracer._amp_level == core.AmpLevel.O0 or not computes(entry.op):
            return arguments, options
        is_norm = spec_of(entry.op).keeps_float32_weights
        floats = [found for found in tensors_in([arguments, options]) if found.dtype in _FLOATS][
            : 1 if is_norm else None
        ]
        if not floats or (entry.op.endswith("_") and not is_norm):
            return arguments, options
        dtype = self._dtype_for(entry.describe(entry.op, arguments, options).op, floats, tracer)
        wanted = {id(found) for found in floats if found.dtype != dtype}
        cast: tuple[Arguments, Options] = mapped(
            lambda found: paddle._C_ops.cast(found, dtype) if id(found) in wanted else found, (arguments, options)
        )
        return cast

    def _compute(self, entry: Entry, arguments: Arguments, options: Options) -> Any:
        tracer = base.framework._dygraph_tracer()
        level, tracer._amp_level = tracer._amp_level, core.AmpLevel.O0
        try:
            given = tensors_in([arguments, options])
            halves = [found for found in given if found.dtype in HALF and tensors.has_values(found)]
            if not halves or not computes(entry.op):
                return entry.run(*arguments, **options)
            if not self._rank.emulated:
                workarounds.emulate_half_precision(self._rank)
                self._rank.note_emulation()
            if spec_of(entry.op).kind is Kind.UPDATE:
                return self._update(entry, arguments, halves)
            return self._in_float32(entry, arguments, options, given, halves)
        finally:
            tracer._amp_level = level

    @staticmethod
    def _in_float32(entry: Entry, arguments: Arguments, options: Options, given: list[Any], halves: list[Any]) -> Any:
        wide = {id(found): _cast(found, paddle.float32) for found in halves}
        arguments, options = mapped(lambda found: wide.get(id(found), found), (arguments, options))
        result, half = entry.run(*arguments, **options), halves[0].dtype
        if spec_of(entry.op).keeps_float32_weights:
            first, *statistics = result if isinstance(result, tuple) else (result,)
            first = _cast(first, given[0].dtype)
            return (first, *statistics) if statistics else first
        if entry.op.endswith("_"):
            if id(given[0]) in wide and wide[id(given[0])].stop_gradient:
                tensors.write(given[0], tensors.read(wide[id(given[0])]))
            elif id(given[0]) in wide:
                core.eager.ops.assign_out_(_cast(wide[id(given[0])], half), given[0])
            return mapped(lambda found: given[0] if found is wide.get(id(given[0])) else found, result)
        asks_for_float32 = any(isinstance(value, type(half)) and value == paddle.float32 for value in arguments)
        if asks_for_float32 or any(found.dtype == paddle.float32 and found.ndim for found in given):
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
        masters = tensors_in(named.get("master_param") if named.get("multi_precision") else None)
        wide |= {id(parameter): master for parameter, master in zip(tensors_in(arguments[0]), masters)}
        named |= {name: value for name, value in (("master_param", None), ("multi_precision", False)) if name in named}
        result = entry.run(*mapped(lambda found: wide.get(id(found), found), list(named.values())))
        for found in halves:
            tensors.write(found, tensors.read(wide[id(found)]))
        own = {id(wide[id(found)]): found for found in halves}
        return mapped(lambda found: own.get(id(found), found), result)
