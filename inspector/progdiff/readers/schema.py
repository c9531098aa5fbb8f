"""The parts of Paddle's ProgramDesc schema that progdiff reads, in a descriptor pool of its own."""

from functools import cache
from typing import Any

#: Message name -> (field, number, type, repeated). Enums are read as integers, so new values pass.
#: An op's attributes stay bytes: equal ones are then decoded once.
FIELDS: dict[str, list[tuple[str, int, str, bool]]] = {
    "Version": [("version", 1, "int64", False)],
    "Complex": [("r", 1, "double", False), ("i", 2, "double", False)],
    "Scalar": [
        ("b", 2, "bool", False),
        ("i", 3, "int64", False),
        ("r", 4, "double", False),
        ("c", 5, "Complex", False),
    ],
    "Attr": [
        ("name", 1, "bytes", False),
        ("type", 2, "int32", False),
        ("i", 3, "int32", False),
        ("f", 4, "float", False),
        ("s", 5, "bytes", False),
        ("ints", 6, "int32", True),
        ("floats", 7, "float", True),
        ("strings", 8, "bytes", True),
        ("b", 10, "bool", False),
        ("bools", 11, "bool", True),
        ("block_idx", 12, "int32", False),
        ("l", 13, "int64", False),
        ("blocks_idx", 14, "int32", True),
        ("longs", 15, "int64", True),
        ("float64s", 16, "double", True),
        ("var_name", 17, "bytes", False),
        ("vars_name", 18, "bytes", True),
        ("float64", 19, "double", False),
        ("scalar", 20, "Scalar", False),
        ("scalars", 21, "Scalar", True),
    ],
    "Var": [("parameter", 1, "bytes", False), ("arguments", 2, "bytes", True)],
    "OpDesc": [
        ("inputs", 1, "Var", True),
        ("outputs", 2, "Var", True),
        ("type", 3, "bytes", False),
        ("attrs", 4, "bytes", True),
    ],
    "TensorDesc": [("data_type", 1, "int32", False), ("dims", 2, "int64", True)],
    "LoDTensorDesc": [("tensor", 1, "TensorDesc", False), ("lod_level", 2, "int32", False)],
    "VarType": [
        ("type", 1, "int32", False),
        ("selected_rows", 2, "TensorDesc", False),
        ("lod_tensor", 3, "LoDTensorDesc", False),
        ("tensor_array", 4, "LoDTensorDesc", False),
    ],
    "VarAttr": [
        ("name", 1, "bytes", False),
        ("i", 3, "int32", False),
        ("s", 4, "bytes", False),
        ("ints", 5, "int32", True),
    ],
    "VarDesc": [
        ("name", 1, "bytes", False),
        ("type", 2, "VarType", False),
        ("persistable", 3, "bool", False),
        ("need_check_feed", 4, "bool", False),
        ("is_parameter", 5, "bool", False),
        ("stop_gradient", 6, "bool", False),
        ("attrs", 7, "VarAttr", True),
    ],
}
PROGRAM_BLOCKS, PROGRAM_VERSION = 1, 4
BLOCK_INDEX, BLOCK_PARENT, BLOCK_VARS, BLOCK_OPS = 1, 2, 3, 4


@cache
def message_classes() -> dict[str, Any]:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    field_types = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="progdiff/desc.proto", package="progdiff")
    for name, fields in FIELDS.items():
        message = file.message_type.add(name=name)
        for field_name, number, kind, repeated in fields:
            label = field_types.LABEL_REPEATED if repeated else field_types.LABEL_OPTIONAL
            field = message.field.add(name=field_name, number=number, label=label)
            if kind in FIELDS:
                field.type, field.type_name = field_types.TYPE_MESSAGE, f".progdiff.{kind}"
            else:
                field.type = getattr(field_types, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    # Paddle 2.4 pins a protobuf from before GetMessageClass.
    make = (
        getattr(message_factory, "GetMessageClass", None) or vars(message_factory)["MessageFactory"](pool).GetPrototype
    )
    return {name: make(pool.FindMessageTypeByName(f"progdiff.{name}")) for name in FIELDS}
