"""progdiff's own format for one recorded eager step. docs/formats.md describes it."""

from typing import Any

from progdiff.ir.program import Block, Op, Program, Slots, Var
from progdiff.readers.limits import DamagedDump, shape_of

FORMAT, VERSION = "progdiff-trace", 3
FLAGS = ("persistable", "parameter", "fed", "distributed")


def is_trace(document: Any) -> bool:
    return isinstance(document, dict) and document.get("format") == FORMAT


def _slots(given: dict[str, Any]) -> Slots:
    """In the order of their positions, whichever order a JSON tool has left them in."""
    ordered = sorted(given, key=lambda slot: (not slot.isdecimal(), len(slot) * slot.isdecimal(), slot))
    return {slot: tuple(map(str, given[slot])) for slot in ordered}


def parse(document: dict[str, Any]) -> Program:
    if document.get("version") not in [spelled(known) for known in range(1, VERSION + 1) for spelled in (int, str)]:
        raise DamagedDump(
            "", f"trace version {document.get('version')} is not one that this progdiff reads; upgrade it"
        )
    block = Block(0, -1)
    program = Program([block], "trace", legacy=False, is_global_view=bool(document.get("global_view")))
    program.partial = str(document["partial"]) if document.get("partial") else None
    try:
        stacks = [tuple(map(str, stack)) for stack in document.get("callstacks", ())]
        for var in document["vars"]:
            shape = None if var["shape"] is None else shape_of(var["shape"])
            flags: dict[str, Any] = {flag: bool(var.get(flag)) for flag in FLAGS}
            name = str(var["name"])
            block.vars[name] = Var(name, var["dtype"] and str(var["dtype"]), shape, **flags)
        for index, op in enumerate(document["ops"]):
            inputs, outputs = _slots(op["inputs"]), _slots(op["outputs"])
            attrs, role, stack = dict(op["attrs"]), int(op["role"]), op.get("callstack", ())
            if isinstance(attrs.get("ring_id"), str):  # every collective would seem to be on ring 0
                raise DamagedDump(f"op {index}", "malformed trace: its ring_id is text, not a number", program)
            callstack = stacks[stack] if isinstance(stack, int) else tuple(map(str, stack))  # in full before version 3
            block.ops.append(Op(str(op["type"]), inputs, outputs, attrs, role, 0, index, callstack=callstack))
            block.ops[-1].layer = None if op.get("layer") is None else str(op["layer"])
            block.ops[-1].wrapper = str(op["wrapper"]) if op.get("wrapper") else None
    except (LookupError, TypeError, AttributeError, ValueError, OverflowError) as error:
        raise DamagedDump(f"op {len(block.ops)}", f"malformed trace ({error!r})", program) from None
    return program
