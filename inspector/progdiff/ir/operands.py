"""What an op's operands and attributes mean, whichever dialect spells them."""

import re
from typing import Any

from progdiff.ir.kinds import Kind, plain_name
from progdiff.ir.program import Op

_REDUCE_TYPES = {0: "sum", 1: "max", 2: "min", 3: "prod", 4: "avg"}
_DERIVED_SUFFIX = re.compile(r"@GRAD.*|(\.cast_(fp16|bf16|fp32)(_\d+)?|\.subprog_\d+|@BroadCast(_\d+)?)+(@GRAD.*)?$")


def operand(op: Op, *slots: str) -> tuple[str, ...]:
    """The names in the first of these input slots that has any. PIR's slots are positions: "0", "1", ..."""
    for slot in slots:
        if names := op.inputs.get(slot):
            return names
    return ()


def data_inputs(op: Op) -> tuple[str, ...]:
    return operand(op, "X", "x", "0", "Input", "Grad")


def data_outputs(op: Op) -> tuple[str, ...]:
    for slot in ("Out", "out", "0", "Output", "Grad_out"):
        if names := op.outputs.get(slot):
            return names
    return ()


def second_input(op: Op) -> str | None:
    return next(iter(operand(op, "Y", "ScaleTensor", "1")), None)


def carried_input(op: Op, output: str) -> str | None:
    """The input that a pass-through op turns into `output`."""
    inputs, outputs = data_inputs(op), data_outputs(op)
    if output in inputs:
        return output
    if output in outputs and len(inputs) == len(outputs):
        return inputs[outputs.index(output)]
    return inputs[0] if inputs and output in outputs else None


def updated_parameters(op: Op) -> tuple[str, ...]:
    return operand(op, "Param", "Params", "0")


def update_gradients(op: Op) -> tuple[str, ...]:
    # PIR's sgd takes the learning rate before the gradient.
    return operand(op, "Grad", "Grads", "2" if plain_name(op.type) == "sgd" else "1")


def learning_rates(op: Op) -> tuple[str, ...]:
    positions = {"sgd": "1", "momentum": "3", "merged_momentum": "3"}
    return operand(op, "LearningRate", positions.get(plain_name(op.type), "2"))


def conditions(op: Op) -> tuple[str, ...]:
    return operand(op, "Cond", "Condition", "0")


def dropout_seed(op: Op) -> tuple[str, ...]:
    return operand(op, "Seed", "seed_tensor", "2" if plain_name(op.type) == "fused_dropout_add" else "1")


def draws_random_numbers(op: Op) -> bool:
    if op.kind is Kind.DROPOUT:
        return not op.attrs.get("is_test") and op.attrs.get("dropout_prob", op.attrs.get("p")) != 0
    return op.kind is Kind.RANDOM


def has_fixed_seed(op: Op) -> bool:
    return bool(op.attrs.get("fix_seed") if op.kind is Kind.DROPOUT else op.attrs.get("seed"))


def integer_attr(op: Op, *names: str) -> int | None:
    for name in names:
        if isinstance(value := op.attrs.get(name), int):
            return value
    return None


def ring_of(op: Op) -> int:
    return integer_attr(op, "ring_id") or 0


def root_of(op: Op) -> int | None:
    """The ring member that a broadcast comes from or a reduce goes to."""
    return (integer_attr(op, "root", "root_id") or 0) if op.kind in (Kind.BROADCAST, Kind.REDUCE) else None


def peer_of(op: Op) -> int | None:
    return integer_attr(op, "peer")


def reduction_of(op: Op) -> str | None:
    if op.kind not in (Kind.ALL_REDUCE, Kind.REDUCE, Kind.REDUCE_SCATTER):
        return None
    suffix = plain_name(op.type).rpartition("_")[2]
    if suffix in _REDUCE_TYPES.values():
        return suffix
    return _REDUCE_TYPES.get(integer_attr(op, "reduce_type") or 0, "other")


def is_asynchronous(op: Op) -> bool:
    """Whether a communication op runs on its ring's own stream."""
    return op.attrs.get("use_calc_stream") is False


def is_model_parallel(op: Op) -> bool:
    if op.kind in (Kind.SPLIT_INPUT, Kind.SPLIT_LAYER, Kind.SPLIT_LOSS):
        return True
    return op.attrs.get("use_model_parallel") is True or plain_name(op.type) in ("mp_allreduce_sum", "c_concat")


def as_number(value: Any) -> float | None:
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def constant_value(op: Op) -> float | None:
    """The number that a constant op fills its output with."""
    if op.kind not in (Kind.CONSTANT, Kind.FILL) or operand(op, "ValueTensor"):
        return None
    if plain_name(op.type) == "fill_zeros_like":
        return 0.0
    # Paddle's kernel reads str_value first, because it keeps 64-bit precision.
    for name in ("str_value", "value", "values", "value_float", "fp32_values", "int32_values", "int64_values"):
        if (number := as_number(op.attrs.get(name))) is not None:
            return number
    return None


def base_name(name: str) -> str:
    """The variable that Paddle derived this name from: `w` for `w.cast_fp16@GRAD` or `w@BroadCast_1`."""
    return _DERIVED_SUFFIX.sub("", name, count=1)


def source_line(op: Op) -> str | None:
    """The line that added the op: Fleet's own for a rewrite, else the user's."""
    frames = [
        (line.strip(), op.callstack[at + 1].strip() if at + 1 < len(op.callstack) else "")
        for at, line in enumerate(op.callstack)
        if line.lstrip().startswith("File ")
    ]
    if not frames:
        return None
    users = [at for at, (place, _) in enumerate(frames) if not re.search(r"[/\\\"]paddle[/\\]", place)]
    inside_paddle = frames[users[-1] + 1 :] if users else frames
    rewrites = [frame for frame in inside_paddle if re.search(r"meta_optimizers|/amp/|optimizer[/.]", frame[0])]
    place, code = rewrites[-1] if rewrites else frames[users[-1] if users else -1]
    return place if code.startswith("File ") or not code else f"{place}: {code}"
