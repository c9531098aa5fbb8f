"""PIR as `serialize_pir_program` and `paddle.jit.save` write it."""

from typing import Any

from progdiff.ir.program import Program
from progdiff.readers.limits import DamagedDump, shape_of
from progdiff.readers.pir import PirBuilder, ValueType, dtype_named

_DIALECTS = {"0": "builtin", "1": "pd_op", "2": "cf", "3": "custom_op", "4": "pd_dist"}
_TENSORS = {"t_dtensor": "dense_tensor", "t_selected_rows": "selected_rows"}
_PLACES = {0: "undefined", 1: "cpu", 2: "gpu", 3: "gpu_pinned", 4: "xpu"}
#: A parameter op lists its attributes by position.
_PARAMETER_ATTRIBUTES = ("is_distributed", "is_parameter", "need_clip", "parameter_name")
_PARAMETER_RESULT_ATTRIBUTES = ("persistable", "stop_gradient", "trainable")


def is_pir(document: Any) -> bool:
    return isinstance(document, dict) and "base_code" in document and "program" in document


def _whole(number: Any) -> int:
    """A tool that rewrites JSON may spell 8 as 8.0 or "8"."""
    if isinstance(number, int):
        return number
    if not float(number).is_integer():
        raise ValueError(f"{number!r} is no whole number")
    return int(float(number))


def _value(node: dict[str, Any], key: str = "%") -> str:
    return f"%{_whole(node[key])}"


def _attribute(node: dict[str, Any]) -> Any:
    kind, value = node["#"].rpartition(".")[2], node.get("D")
    if "VD" in node:
        return {"INF": float("inf"), "-INF": float("-inf")}.get(node["VD"], "nan")
    if kind == "a_array":
        return [_attribute(item) for item in node["D"]]
    if kind == "a_place":
        place = _PLACES.get(_whole(node["D"][0]), "custom")
        return f"Place({place})" if place in ("cpu", "gpu_pinned") else f"Place({place}:{_whole(node['D'][1])})"
    if kind == "a_intarray":
        return list(map(_whole, node["D"]))
    if kind in ("a_i32", "a_i64", "a_f32", "a_f64"):
        return _whole(value) if kind.startswith("a_i") else float(node["D"])
    return node["D"][-1] if kind == "a_scalar" else value


def _value_type(node: dict[str, Any]) -> ValueType | None:
    kind = node["#"].rpartition(".")[2]
    if kind == "NULL":
        return None
    if kind == "t_dist_dtensor" and (whole := _value_type(node["D"][0])):
        return whole._replace(traits={**whole.traits, "placement": str(node["D"][1:])})
    if kind in _TENSORS:
        dtype, shape, *storage = node["D"]
        traits = {"kind": _TENSORS[kind], "layout": str(storage)}
        return ValueType(dtype_named(dtype["#"].rpartition("t_")[2]), shape_of(map(_whole, shape)), traits)
    return ValueType(traits={"structure": str(node)})


def _add_op(builder: PirBuilder, node: dict[str, Any]) -> None:
    if node["#"] == "p":
        op_type, results = "builtin.parameter", [node["O"]]
        flags = (*zip(_PARAMETER_ATTRIBUTES, node["A"]), *zip(_PARAMETER_RESULT_ATTRIBUTES, node.get("OA", ())))
        attrs = {name: value if name == "parameter_name" else [bool(_whole(value))] for name, value in flags}
        named = [*node.get("DA", ()), *node.get("QA", ())]
    else:
        dialect, _, name = node["#"].partition(".")
        op_type, results, attrs = f"{_DIALECTS.get(dialect, dialect)}.{name}", node["O"], {}
        named = [*node["A"], *node.get("OA", ())]
    attrs |= {str(item["N"]): _attribute(item["AT"]) for item in named}
    builder.add_op(
        op_type,
        [(_value(operand) if _whole(operand["%"]) else None, None) for operand in node.get("I", ())],
        [(_value(result), _value_type(result["TT"])) for result in results],
        attrs,
    )
    for region in node.get("regions", ()):
        for block in region["blocks"]:
            builder.open_block()
            _add_block(builder, block)
            builder.close_block()


def _add_block(builder: PirBuilder, block: dict[str, Any]) -> None:
    for argument in block.get("args", ()):
        builder.add_block_argument(_value(argument, "#"), _value_type(argument["TT"]))
    for argument in block.get("kwargs", ()):
        builder.add_keyword_argument(_value(argument, "#"), str(argument["key"]), _value_type(argument["TT"]), True)
    for node in block["ops"]:
        _add_op(builder, node)


def parse(document: dict[str, Any]) -> Program:
    builder = PirBuilder("pir-json")
    try:
        _add_block(builder, document["program"]["regions"][0]["blocks"][0])
    except (LookupError, TypeError, AttributeError, ValueError, OverflowError) as error:
        count = sum(len(block.ops) for block in builder.program.blocks)
        cause = f"the field {error} is missing" if isinstance(error, KeyError) else f"malformed PIR JSON ({error})"
        raise DamagedDump(f"op {count}", cause, builder.finish()) from None
    return builder.finish()
