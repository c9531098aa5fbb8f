"""ProgramDesc messages, given as dicts of field lists, turned into the IR. Shared by its text and binary forms."""

from sys import intern
from typing import Any

from progdiff.ir.program import DTYPE_CODES, Op, Slots, Var
from progdiff.readers.limits import shape_of

Message = dict[str, list[Any]]
Attribute = tuple[str, Any, tuple[int, ...]]

#: The names of `AttrType` in the order of their numbers, each with the field that holds its value.
ATTRIBUTE_FIELDS = {
    "INT": "i",
    "FLOAT": "f",
    "STRING": "s",
    "INTS": "ints",
    "FLOATS": "floats",
    "STRINGS": "strings",
    "BOOLEAN": "b",
    "BOOLEANS": "bools",
    "BLOCK": "block_idx",
    "LONG": "l",
    "BLOCKS": "blocks_idx",
    "LONGS": "longs",
    "FLOAT64S": "float64s",
    "VAR": "var_name",
    "VARS": "vars_name",
    "FLOAT64": "float64",
    "SCALAR": "scalar",
    "SCALARS": "scalars",
}
_TYPE_NAMES = list(ATTRIBUTE_FIELDS)
_DTYPE_NAMES = {
    "fp16": "float16",
    "fp32": "float32",
    "fp64": "float64",
    "bf16": "bfloat16",
    "uint16": "bfloat16",
    "fp8_e4m3fn": "float8_e4m3fn",
    "fp8_e5m2": "float8_e5m2",
}
_VARIABLE_KINDS = {
    7: "dense_tensor",
    8: "selected_rows",
    9: "feed_minibatch",
    10: "fetch_list",
    11: "step_scopes",
    12: "lod_rank_table",
    13: "dense_tensor_array",
    14: "place_list",
    15: "reader",
    17: "raw",
    18: "tuple",
    25: "string",
    26: "strings",
    27: "vocab",
    28: "feed_list",
    29: "pstring",
    30: "sparse_coo",
    31: "sparse_csr",
}
_VARIABLE_FIELDS = {
    *("name", "type", "persistable", "is_parameter", "need_check_feed", "stop_gradient", "attrs", "lod_level"),
    *("lod_tensor", "dense_tensor", "selected_rows", "tensor_array", "tensor", "data_type", "dims", "legacy_lod_level"),
}
_FIRST_VERSION_WITH_NEW_EXECUTOR = 2_005_000


def dtype_named(name: str) -> str:
    return _DTYPE_NAMES.get(name.lower(), name.lower())


def first(message: Message, field: str, default: Any = None) -> Any:
    return message[field][0] if message.get(field) else default


def _text(message: Message, field: str) -> str:
    value = first(message, field)
    if not isinstance(value, str):
        raise ValueError(f"the field '{field}' is missing or is not text")
    return intern(value)


def is_legacy(version: Any) -> bool | None:
    """Development builds and early releases write version 0."""
    return version < _FIRST_VERSION_WITH_NEW_EXECUTOR if isinstance(version, int) and version else None


def _scalar(message: Message) -> Any:
    if parts := first(message, "c"):
        return f"{first(parts, 'r', 0)}+{first(parts, 'i', 0)}j"
    return next((message[field][0] for field in ("r", "i", "b") if field in message), None)


def attribute(message: Message) -> Attribute:
    """An attribute's name, its value, and the blocks that it refers to."""
    name, kind = _text(message, "name"), first(message, "type", "(none)")
    if isinstance(kind, int) and 0 <= kind < len(_TYPE_NAMES):
        kind = _TYPE_NAMES[kind]
    if kind not in ATTRIBUTE_FIELDS:
        raise ValueError(f"the attribute '{name}' has the unknown type {kind}")
    values = message.get(ATTRIBUTE_FIELDS[kind], [])
    if kind.startswith("SCALAR"):
        values = [_scalar(value) for value in values]
    values = [value if value == value else "nan" for value in values]
    if kind.startswith("VAR"):
        return name, f"{kind.capitalize()}[{','.join(map(repr, values))}]", ()
    blocks = tuple(int(index) for index in values) if kind.startswith("BLOCK") else ()
    if name == "op_callstack":
        return name, tuple(intern(str(line)) for line in values), ()
    return name, values if kind.endswith("S") else values[0] if values else None, blocks


def _slots(messages: list[Message]) -> Slots:
    slots = {_text(slot, "parameter"): tuple(map(intern, slot.get("arguments", ()))) for slot in messages}
    return dict(sorted(slots.items()))


def build_op(message: Message, attributes: list[Attribute], block: int, index: int) -> Op:
    attrs = {name: value for name, value, _ in attributes}
    if len(attrs) < len(attributes):  # Paddle writes some twice
        attrs |= {f"{name} (first)": repr(value) for name, value, _ in attributes if value != attrs[name]}
    callstack, role = attrs.pop("op_callstack", ()), attrs.get("op_role")
    return Op(
        _text(message, "type"),
        _slots(message.get("inputs", [])),
        _slots(message.get("outputs", [])),
        attrs,
        role if isinstance(role, int) else None,
        block,
        index,
        tuple(inner for _, _, blocks in attributes for inner in blocks),
        callstack,
    )


def variable_kind(spelled: str | int) -> str:
    name = _VARIABLE_KINDS.get(spelled, f"kind {spelled}") if isinstance(spelled, int) else spelled
    return name.rpartition(".")[2].lower().replace("lod_tensor", "dense_tensor")


def build_var(message: Message) -> Var:
    var_type = first(message, "type", {})
    dense = first(var_type, "lod_tensor") or first(var_type, "dense_tensor") or {}
    tensor = first(dense, "tensor") or first(var_type, "selected_rows")
    array = first(var_type, "tensor_array", {})
    levels = first(dense or array, "lod_level") or first(dense or array, "legacy_lod_level", 0)
    traits = {"kind": variable_kind(first(var_type, "type", "")), "lod_level": levels}
    traits |= {"stop_gradient": first(message, "stop_gradient")} if "stop_gradient" in message else {}
    traits |= {"elements": _tensor_type(first(array, "tensor"))} if "tensor" in array else {}
    for part in (message, var_type, dense, tensor or {}):  # the fields of a later Paddle
        traits |= {field: part[field] for field in part.keys() - _VARIABLE_FIELDS}
    for declared in message.get("attrs", ()):
        traits[_text(declared, "name")] = [value for field in ("i", "s", "ints") for value in declared.get(field, ())]
    persistable, parameter, fed = (
        bool(first(message, field)) for field in ("persistable", "is_parameter", "need_check_feed")
    )
    return Var(_text(message, "name"), *_tensor_type(tensor), persistable, parameter, fed, traits=traits)


def _tensor_type(tensor: Message | None) -> tuple[str | None, tuple[int, ...] | None]:
    if tensor is None:
        return None, None
    code = first(tensor, "data_type", 0)
    dtype = dtype_named(code) if isinstance(code, str) else DTYPE_CODES.get(code, f"type{code}")
    return dtype, shape_of(tensor.get("dims", ()))
