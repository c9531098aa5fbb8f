"""What an op's operands and attributes mean, whichever dialect spells them."""

import re
from typing import Any

from progdiff.ir.authors import Author, author_of
from progdiff.ir.catalogue import RESULTS
from progdiff.ir.kinds import REDUCTIONS, Kind
from progdiff.ir.program import Op

_REDUCE_TYPES = {0: "sum", 1: "max", 2: "min", 3: "prod", 4: "avg"}
_SPLIT_KINDS = frozenset({Kind.SPLIT_INPUT, Kind.SPLIT_LAYER, Kind.SPLIT_LOSS, Kind.FUSED_COLLECTIVE})


def operand(op: Op, meaning: str) -> tuple[str, ...]:
    """The names in the first input slot of that meaning that has any."""
    for slot in op.spec.slots(meaning):
        if names := op.inputs.get(slot):
            return names
    return ()


def result(op: Op, meaning: str) -> tuple[str, ...]:
    for slot in RESULTS[meaning]:
        if names := op.outputs.get(slot):
            return names
    return ()


def data_inputs(op: Op) -> tuple[str, ...]:
    return operand(op, "data")


def in_order(op: Op) -> list[str]:
    """All inputs: the data, the second operand, then the rest. A dump may list its slots in any order."""
    leading = [
        next((slot for slot in op.spec.slots(meaning) if op.inputs.get(slot)), "") for meaning in ("data", "second")
    ]
    return [name for slot in dict.fromkeys((*leading, *op.inputs)) for name in op.inputs.get(slot, ())]


def data_outputs(op: Op) -> tuple[str, ...]:
    return result(op, "data")


def filled_outputs(op: Op) -> tuple[str, ...]:
    """Those that have values."""
    return tuple(name for slot, names in op.outputs.items() if slot not in RESULTS["hollow"] for name in names)


def second_input(op: Op) -> str | None:
    return next(iter(operand(op, "second")), None)


def split_weights(op: Op) -> list[str]:
    """The weights of which each rank of the op's ring has another part."""
    return [name for slot in op.spec.slots("split") for name in op.inputs.get(slot, ())]


def carried_input(op: Op, output: str) -> str | None:
    """The input that a pass-through op turns into `output`."""
    inputs, outputs = data_inputs(op), data_outputs(op)
    if output in inputs:
        return output
    if output in outputs and len(inputs) == len(outputs):
        return inputs[outputs.index(output)]
    return inputs[0] if inputs and output in outputs else None


def updated_parameters(op: Op) -> tuple[str, ...]:
    return operand(op, "parameter")


def update_gradients(op: Op) -> tuple[str, ...]:
    return operand(op, "gradient")


def learning_rates(op: Op) -> tuple[str, ...]:
    return operand(op, "rate")


def conditions(op: Op) -> tuple[str, ...]:
    return operand(op, "condition")


def dropout_seed(op: Op) -> tuple[str, ...]:
    return operand(op, "seed") if op.spec.is_random else ()


def draws_random_numbers(op: Op) -> bool:
    if not op.spec.is_random or op.attrs.get("is_test"):
        return False
    rates = [op.attrs[name] for name in op.spec.rates if name in op.attrs]
    return not rates or any(rate != 0 for rate in rates)


def fixed_seed(op: Op) -> object:
    """The seed that the op's attributes fix, if they do. A fused op has one for each of its dropouts."""
    switches = [name for name in op.attrs if name.endswith("fix_seed")]
    if switches:
        return all(op.attrs[name] for name in switches) and tuple(
            op.attrs.get(name.replace("fix_", "")) for name in switches
        )
    return op.attrs.get("seed")


def has_fixed_seed(op: Op) -> bool:
    return bool(fixed_seed(op))


def integer_attr(op: Op, *names: str) -> int | None:
    for name in names:
        if isinstance(value := op.attrs.get(name), int):
            return value
    return None


def ring_of(op: Op) -> int:
    return integer_attr(op, "ring_id") or 0


def root_of(op: Op) -> int | None:
    """The ring member that a broadcast comes from or a reduce goes to."""
    return (integer_attr(op, "root", "root_id") or 0) if op.spec.has_root else None


def peer_of(op: Op) -> int | None:
    return integer_attr(op, "peer")


def reduction_of(op: Op) -> str | None:
    if op.kind not in REDUCTIONS:
        return None
    return op.spec.reduction or _REDUCE_TYPES.get(integer_attr(op, "reduce_type") or 0, "other")


def is_asynchronous(op: Op) -> bool:
    """Whether a communication op runs on its ring's own stream."""
    return op.attrs.get("use_calc_stream") is False


def completes_transfer(op: Op) -> bool:
    """Each rank of a stage may receive one part of a tensor, and gather the others."""
    return op.kind is Kind.ALL_GATHER and not op.spec.is_even


def is_model_parallel(op: Op) -> bool:
    return op.kind in _SPLIT_KINDS or op.attrs.get("use_model_parallel") is True or op.spec.is_model_parallel


def is_euclidean_norm(op: Op) -> bool:
    return op.spec.is_norm and op.attrs.get("porder", 2) == 2


def as_number(value: Any) -> float | None:
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def constant_value(op: Op) -> float | None:
    """The number that a constant op fills its output with."""
    if op.kind not in (Kind.CONSTANT, Kind.FILL) or operand(op, "value"):
        return None
    if op.spec.fills_with is not None:
        return op.spec.fills_with
    # Paddle's kernel reads str_value first, because it keeps 64-bit precision.
    for name in ("str_value", "value", "values", "value_float", "fp32_values", "int32_values", "int64_values"):
        if (number := as_number(op.attrs.get(name))) is not None:
            return number
    return None


#: The files of Paddle's that rewrite a program.
REWRITING = re.compile(r"meta_optimizers|/amp/|optimizer[/.]")


def source_line(op: Op) -> str | None:
    """The line that added the op: Fleet's own for a rewrite, else the user's."""
    return line_in(op.callstack)


def in_short(frame: str | None) -> str | None:
    """`train.py:12: code`, for a line as a traceback has it."""
    return frame and re.sub(r'File "(?:.*[/\\])?(.*)", line (\d+), in \S+?(?=:|$)', r"\1:\2", frame)


def line_in(callstack: tuple[str, ...]) -> str | None:
    frames = [
        (line.strip(), callstack[at + 1].strip() if at + 1 < len(callstack) else "")
        for at, line in enumerate(callstack)
        if line.lstrip().startswith("File ")
    ]
    if not frames:
        return None
    paths = (place.removeprefix('File "').rpartition('", line')[0] for place, _ in frames)
    users = [at for at, path in enumerate(paths) if author_of(path) not in (Author.PADDLE, Author.PROGDIFF)]
    inside_paddle = frames[users[-1] + 1 :] if users else frames
    rewrites = [frame for frame in inside_paddle if REWRITING.search(frame[0])]
    place, code = rewrites[-1] if rewrites else frames[users[-1] if users else -1]
    return place if code.startswith("File ") or not code else f"{place}: {code}"
