"""Program, Block, Op and Var. Readers build them; everything else treats them as immutable."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, wraps
from math import prod
from typing import Any, TypeVar

from progdiff.ir.catalogue import OpSpec, spec_of
from progdiff.ir.dialects import TRAITS, Traits
from progdiff.ir.kinds import Kind

Slots = dict[str, tuple[str, ...]]

FORWARD, BACKWARD, OPTIMIZE, RPC, DIST, LR_SCHEDULE, LOSS = 0, 1, 2, 4, 8, 16, 256
ROLE_NAMES = ("forward", "backward", "optimize", "lr", "rpc", "dist", "none")
HALF_DTYPES = frozenset({"float16", "bfloat16"})
_DTYPE_BYTES = {
    **dict.fromkeys(("bool", "int8", "uint8", "float8_e4m3fn", "float8_e5m2"), 1),
    **dict.fromkeys(("int16", "uint16", "float16", "bfloat16"), 2),
    **dict.fromkeys(("int32", "uint32", "float32"), 4),
    **dict.fromkeys(("int64", "uint64", "float64", "complex64"), 8),
    "complex128": 16,
}
#: The numbers of `VarType.Type` that stand for element types.
DTYPE_CODES = {
    0: "bool",
    1: "int16",
    2: "int32",
    3: "int64",
    4: "float16",
    5: "float32",
    6: "float64",
    20: "uint8",
    21: "int8",
    22: "bfloat16",
    23: "complex64",
    24: "complex128",
    32: "float8_e4m3fn",
    33: "float8_e5m2",
    36: "uint16",
    37: "uint32",
    38: "uint64",
}


@cache
def role_name(role: int | None) -> str:
    """The phase that an `op_role` bit set puts an op in."""
    if role is None:
        return "none"
    for bit, name in ((LR_SCHEDULE, "lr"), (OPTIMIZE, "optimize"), (BACKWARD, "backward"), (RPC, "rpc")):
        if role & bit:
            return name
    return "dist" if role & DIST else "forward"


def dtype_bytes(dtype: str | None) -> int | None:
    return _DTYPE_BYTES.get(dtype or "")


@dataclass(slots=True, eq=False)
class Var:
    """A named tensor. `dtype` and `shape` are None for scopes, readers and the like."""

    name: str
    dtype: str | None = None
    shape: tuple[int, ...] | None = None
    persistable: bool = False
    parameter: bool = False
    fed: bool = False
    #: Whether the dump says that each rank has another part of this parameter.
    distributed: bool = False
    #: Whatever else the dump declares, such as `stop_gradient`. Variables may share one dict.
    traits: Mapping[str, Any] = field(default_factory=dict)

    @property
    def elements(self) -> int | None:
        if self.shape is None or (self.shape and min(self.shape) < 0):
            return None
        return prod(self.shape)

    @property
    def bytes(self) -> int | None:
        elements, width = self.elements, dtype_bytes(self.dtype)
        return None if elements is None or width is None else elements * width


@dataclass(slots=True, eq=False)
class Op:
    """One operator. Ops with equal attributes may share one `attrs` dict."""

    type: str
    inputs: Slots
    outputs: Slots
    attrs: dict[str, Any]
    role: int | None = None
    block: int = 0
    index: int = 0
    sub_blocks: tuple[int, ...] = ()
    callstack: tuple[str, ...] = ()
    role_inferred: bool = False
    #: In a trace, the path of the layer whose call made it.
    layer: str | None = None
    #: In a trace, the wrapper or hook of Paddle's that ran it: its name, and then its place if it has one.
    wrapper: str | None = None
    spec: OpSpec = field(init=False, repr=False)
    kind: Kind = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.spec = spec = spec_of(self.type)
        self.kind = spec.kind_given(self.attrs) if spec.kind_with_ring else spec.kind

    @property
    def input_names(self) -> list[str]:
        return [name for names in self.inputs.values() for name in names]

    @property
    def output_names(self) -> list[str]:
        return [name for names in self.outputs.values() for name in names]

    @property
    def is_in_place(self) -> bool:
        """Whether its name says that it overwrites its first operand, as in PIR and in traces."""
        return self.type.endswith("_")

    @property
    def phase(self) -> str:
        return role_name(self.role)


@dataclass(slots=True, eq=False)
class Block:
    """A list of ops. It is live if block 0 reaches it through the ops' sub-blocks."""

    index: int
    parent: int
    vars: dict[str, Var] = field(default_factory=dict)
    ops: list[Op] = field(default_factory=list)
    live: bool = True


@dataclass(eq=False)
class Program:
    """One rank's main or startup program."""

    blocks: list[Block] = field(repr=False)
    format: str
    name: str = "main"
    rank: int = 0
    source: str = ""
    label: str = ""
    #: Why the program is incomplete, if it is.
    partial: str | None = None
    #: True if Paddle 2.4 or earlier wrote it, None if the dump does not say.
    legacy: bool | None = None
    #: True for a trace of whole semi-automatic tensors, which does not show how Paddle moved their parts.
    is_global_view: bool = False
    #: What the script calls each parameter, where that is not its name and a run has recorded it.
    parameter_paths: dict[str, str] = field(default_factory=dict, repr=False)
    #: Derived facts. Programs read from identical bytes share this dict and their blocks.
    cache: dict[Any, Any] = field(default_factory=dict, repr=False)

    @property
    def dialect(self) -> str:
        """`desc` (ProgramDesc), `pir` or `eager`."""
        return {"pir-text": "pir", "pir-json": "pir", "trace": "eager"}.get(self.format, "desc")

    @property
    def traits(self) -> Traits:
        return TRAITS[self.dialect]

    def live_ops(self) -> Iterator[Op]:
        for block in self.blocks:
            if block.live:
                yield from block.ops


Fact = TypeVar("Fact")


def derived(compute: Callable[[Program], Fact]) -> Callable[[Program], Fact]:
    """Compute a fact once per distinct program. It must not depend on the program's rank or name."""

    @wraps(compute)
    def cached(program: Program) -> Fact:
        if compute not in program.cache:
            program.cache[compute] = compute(program)
        fact: Fact = program.cache[compute]
        return fact

    return cached


@derived
def variables(program: Program) -> dict[str, Var]:
    """Every variable by name. Where blocks disagree, the outermost live one wins."""
    found: dict[str, Var] = {}
    for block in sorted(program.blocks, key=lambda block: (block.live, -block.index)):
        found.update(block.vars)
    return found
