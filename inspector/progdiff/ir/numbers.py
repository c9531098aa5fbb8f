"""Value numbers. Two values with the same number are computed alike, in one program or in two.

A number is a hash of the op, its settings and its operands' numbers. It looks through copies, casts and recomputation.
"""

from typing import Any

from progdiff.ir.flow import ENTRY, Flow, flow_of
from progdiff.ir.kinds import Kind
from progdiff.ir.lineage import PLACEMENT_ATTRS, lineage_of
from progdiff.ir.names import base_name, before_recompute
from progdiff.ir.operands import dropout_seed
from progdiff.ir.program import Op, Program, derived

#: AMP rewrites these, and they only say how finely an op computes.
_INCIDENTAL = PLACEMENT_ATTRS | {"dtype", "in_dtype", "out_dtype", "op_callstack", "use_cudnn", "use_mkldnn"}
#: These only say which of a split's peers runs the op.
_OF_A_PEER = {"rank", "start_index", "ring_id"}


def _dimensions(op: Op, flow: Flow) -> int:
    return len(flow.var(before_recompute(next(iter(op.input_names), ""))).shape or ())


def settings_of(op: Op, flow: Flow) -> dict[str, Any]:
    settings = {name: value for name, value in op.attrs.items() if name not in _INCIDENTAL and name not in _OF_A_PEER}
    if type(axis := settings.get("axis")) is int and axis < 0 and op.kind not in (Kind.ADD, Kind.MULTIPLY):
        settings["axis"] = axis + _dimensions(op, flow)
    return settings


@derived
def numbers_of(program: Program) -> list[int]:
    """By value."""
    flow, root = flow_of(program), lineage_of(program).root
    numbers = [hash(base_name(name)) if producer == ENTRY else 0 for name, producer in zip(flow.name, flow.producer)]
    described: dict[tuple[str, int, int], str] = {}
    for position, op in enumerate(flow.ops):
        if op.phase == "optimize":
            continue
        writes, seeds = flow.writes[position], dropout_seed(op) if op.spec.is_random else ()
        own = [value for value in writes if root[value] == value]
        if own and op.kind is not Kind.GRADIENT:
            operands = [numbers[value] for value in flow.reads[position] if flow.name[value] not in seeds]
            key = op.type, id(op.attrs), _dimensions(op, flow)
            if key not in described:
                described[key] = repr(sorted(settings_of(op, flow).items()))
            commutes = op.kind in (Kind.ADD, Kind.MULTIPLY)
            made = hash((op.type, described[key], *(sorted(operands) if commutes else operands)))
            for at, value in enumerate(writes):
                numbers[value] = hash((made, at))
        for value in writes:
            numbers[value] = numbers[root[value]]
    return numbers
