"""Building the IR from PIR operations. Shared by PIR's text and JSON forms.

PIR's slots are operand positions ("0", "1", ...). Values keep their numbers, except that parameters, data
and keyword arguments take their real names, and an in-place op's result takes the name of what it overwrites.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from progdiff.ir.catalogue import kind_of
from progdiff.ir.kinds import Kind
from progdiff.ir.program import BACKWARD, FORWARD, OPTIMIZE, Block, Op, Program, Var
from progdiff.readers.limits import MAX_NESTING


class ValueType(NamedTuple):
    dtype: str | None = None
    shape: tuple[int, ...] | None = None
    traits: Mapping[str, Any] = {}


UNTYPED = ValueType()
_DTYPES = {
    "f16": "float16",
    "bf16": "bfloat16",
    "f32": "float32",
    "f64": "float64",
    "b": "bool",
    "i8": "int8",
    "u8": "uint8",
    "ui8": "uint8",
    "f8e4m3fn": "float8_e4m3fn",
    "f8e5m2": "float8_e5m2",
    "ui16": "uint16",
    "ui32": "uint32",
    "ui64": "uint64",
    "i16": "int16",
    "i32": "int32",
    "i64": "int64",
    "c64": "complex64",
    "c128": "complex128",
}
_NAME_ATTRIBUTES = ("parameter_name", "output_name", "name")


def dtype_named(short: str) -> str:
    return _DTYPES.get(short, short)


def _is_set(value: Any) -> bool:
    return bool(value[0] if isinstance(value, list) and value else value)


def _is_sharded(attrs: dict[str, Any], result: int) -> bool:
    """Semi-automatic programs say for each dimension of a result which axis of the mesh divides it, or -1."""
    placement = attrs.get("op_dist_attr")
    placement = placement.get(f"result({result})") if isinstance(placement, dict) else None
    axes = placement.get("dims_mappings") if isinstance(placement, dict) else None
    return isinstance(axes, list) and any(axis not in (-1, []) for axis in axes)


def _variable(name: str, value_type: ValueType | None, **flags: bool) -> Var:
    dtype, shape, traits = value_type or UNTYPED
    return Var(name, dtype, shape, traits=traits, **flags)


class PirBuilder:
    def __init__(self, format: str) -> None:
        self.program = Program([Block(0, -1)], format, legacy=False)
        self._open = [self.program.blocks[0]]
        self._values: dict[str, Var] = {}
        self._packed: dict[str, tuple[str, ...]] = {}
        self._stored: set[str] = set()
        #: The values that were used before any op made them.
        self.undefined: list[str] = []

    @property
    def depth(self) -> int:
        return len(self._open)

    def open_block(self) -> None:
        """Start a region of the op added last."""
        if self.depth > MAX_NESTING:
            raise ValueError(f"nested deeper than the limit of {MAX_NESTING}")
        parent, block = self._open[-1], Block(len(self.program.blocks), self._open[-1].index)
        if not parent.ops:
            raise ValueError("a region belongs to no op")
        parent.ops[-1].sub_blocks += (block.index,)
        self.program.blocks.append(block)
        self._open.append(block)

    def close_block(self) -> None:
        self._open.pop()

    def _declare(self, value: str, var: Var) -> str:
        self._values[value] = self._open[-1].vars.setdefault(var.name, var)
        return var.name

    def add_keyword_argument(self, value: str, name: str, value_type: ValueType | None, persistable: bool) -> None:
        """A variable that the executor supplies from its scope."""
        self._declare(value, _variable(name, value_type, persistable=persistable, fed=True))

    def add_block_argument(self, value: str, value_type: ValueType | None) -> None:
        self._declare(value, _variable(value, value_type, fed=self.depth == 1))
        if self.depth > 1:
            owner = self._open[-2].ops[-1]
            owner.outputs["arguments"] = (*owner.outputs.get("arguments", ()), value)

    def add_op(
        self,
        op_type: str,
        operands: list[tuple[str | None, ValueType | None]],
        results: list[tuple[str, ValueType | None]],
        attrs: dict[str, Any],
    ) -> None:
        """A null value or type is None."""
        inputs = {str(at): self._operand(value, value_type) for at, (value, value_type) in enumerate(operands)}
        kind = kind_of(op_type)
        name = next((str(attrs[key]) for key in _NAME_ATTRIBUTES if key in attrs), None)
        outputs: dict[str, tuple[str, ...]] = {}
        for at, (value, value_type) in enumerate(results):
            if value_type is None:
                self._values[value] = Var(value)
                outputs[str(at)] = ()
            elif at == 0 and op_type.endswith("_") and inputs.get("0"):
                target = self._values[value] = self._values[operands[0][0] or ""]
                if target.dtype is None:
                    target.dtype, target.shape = value_type[:2]
                elif value_type[:2] != (target.dtype, target.shape) and value_type != UNTYPED:
                    attrs["result_type"] = f"{value_type.dtype}{list(value_type.shape or ())}"
                elif "kind" in target.traits and value_type.traits != target.traits:
                    attrs["result_type"] = str(value_type.traits)
                outputs["0"] = inputs["0"]
            elif kind is Kind.DECLARE and name is not None:
                is_parameter = op_type != "pd_op.data"
                persistable = is_parameter or _is_set(attrs.get("persistable"))
                is_parameter = is_parameter and _is_set(attrs.get("is_parameter", True))
                is_split = _is_set(attrs.get("is_distributed")) or _is_sharded(attrs, at)
                var = Var(
                    name, *value_type[:2], persistable, is_parameter, not persistable, is_split, value_type.traits
                )
                outputs[str(at)] = (self._declare(value, var),)
            else:
                outputs[str(at)] = (
                    self._declare(value, _variable(value, value_type, distributed=_is_sharded(attrs, at))),
                )
                if _is_set(attrs.get("persistable")):
                    self._stored.add(value)
        if kind is Kind.PACK and results:
            self._packed[results[0][0]] = tuple(name for names in inputs.values() for name in names)
        elif inputs.get("0") and outputs.get("0") == inputs["0"] and inputs["0"][0] in self._packed:
            # Working in place on a vector changes the tensors in it, and later ops read those directly.
            inputs["packed"] = inputs["0"]
            inputs["0"] = outputs["0"] = self._packed[inputs["0"][0]]
        if kind is Kind.PUBLISH and name is not None and operands and operands[0][0]:
            source, is_parameter = self._values[operands[0][0]], "parameter_name" in attrs
            var = Var(name, source.dtype, source.shape, is_parameter or source.name in self._stored, is_parameter)
            var.distributed = source.distributed
            outputs["published"] = (self._declare(f"published {name}", var),)
        block, role = self._open[-1], attrs.get("op_role")
        role = role if isinstance(role, int) and role >= 0 else None
        block.ops.append(Op(op_type, inputs, outputs, attrs, role, block.index, len(block.ops)))

    def _operand(self, value: str | None, value_type: ValueType | None) -> tuple[str, ...]:
        if value is None:
            return ()
        if value not in self._values and value.startswith("%-"):
            # JSON numbers arguments below zero, and leaves out the keyword arguments' names and types.
            self.add_keyword_argument(value, value, None, persistable=True)
        elif value not in self._values:
            # Left undeclared, so that the checks report a read before any write.
            self._values[value] = Var(value)
            self.undefined.append(value)
        var = self._values[value]
        if var.fed and var.dtype is None and value_type is not None:
            var.dtype, var.shape = value_type[:2]  # text gives an argument's type only where it is used
        return (var.name,)

    def finish(self) -> Program:
        infer_roles(self.program)
        return self.program


def infer_roles(program: Program) -> None:
    """Give ops without an `op_role` the one that their place in the dataflow implies."""
    ops = _in_order(program, 0)
    if all(op.role is not None for op in ops):
        return
    roles: dict[Op, int] = {}
    written: dict[str, int] = {}
    for op in ops:
        inherited = max((written.get(name, FORWARD) for name in op.input_names), default=FORWARD)
        own = {Kind.UPDATE: OPTIMIZE, Kind.GRADIENT: BACKWARD}.get(op.kind, FORWARD)
        roles[op] = op.role if op.role is not None else own or inherited
        written.update(dict.fromkeys(op.output_names, roles[op]))
    needed_by: dict[str, int] = {}
    last_gradient = max((at for at, op in enumerate(ops) if op.kind is Kind.GRADIENT), default=len(ops))
    for at, op in reversed(list(enumerate(ops))):
        if op.role is None:
            users = [needed_by[name] for name in op.output_names if name in needed_by]
            inner = [roles[nested] for block in op.sub_blocks for nested in program.blocks[block].ops]
            if op.kind in (Kind.CONSTANT, Kind.FILL) and users:
                roles[op] = min(users)
            elif inner:
                roles[op] = max(inner)
            elif at > last_gradient and roles[op] == BACKWARD and op.kind not in (Kind.ADD, Kind.PACK) and not op.block:
                roles[op] = OPTIMIZE
            op.role, op.role_inferred = roles[op], True
        for name in op.input_names:
            needed_by[name] = min(needed_by.get(name, roles[op]), roles[op])


def _in_order(program: Program, block: int) -> list[Op]:
    ops = []
    for op in program.blocks[block].ops:
        ops.append(op)
        for inner in op.sub_blocks:
            ops += _in_order(program, inner)
    return ops
