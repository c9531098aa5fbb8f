"""The ranks of a job are mostly one program. Where they differ in a few attributes, one rank's diff serves for all."""

from dataclasses import replace
from itertools import compress
from operator import is_not

from progdiff.diff.attributes import AttributeView
from progdiff.diff.result import Entry, ProgramDiff
from progdiff.ir.kinds import SETUP
from progdiff.ir.program import Op, Program


def _substitutes(known: Program, other: Program) -> dict[Op, Op] | None:
    """The other program's op for each that it does not share with the known one. None if more than a ring differs."""
    if len(known.blocks) != len(other.blocks):
        return None
    found: dict[Op, Op] = {}
    for own, theirs in zip(known.blocks, other.blocks):
        if len(own.ops) != len(theirs.ops) or own.vars != theirs.vars:
            return None
        for op, twin in compress(zip(own.ops, theirs.ops), map(is_not, own.ops, theirs.ops)):
            is_like = (op.type, op.role, op.inputs, op.outputs) == (twin.type, twin.role, twin.inputs, twin.outputs)
            if not is_like or op.kind not in SETUP or op.attrs.get("ring_id") != twin.attrs.get("ring_id"):
                return None
            found[op] = twin
    return found


def adapted(known: ProgramDiff, a: Program, b: Program, view: AttributeView) -> ProgramDiff | None:
    """The diff of `a` and `b`, if it is the known one but for each rank's own place in its rings."""
    if known.a is None or known.b is None or known.program.name != b.name:
        return None
    in_a = _substitutes(known.a, a)
    in_b = None if in_a is None else _substitutes(known.b, b)
    if in_a is None or in_b is None:
        return None
    entries = known.entries.copy()
    for at in known.entries_with(in_a.keys() | in_b.keys()):
        old = entries[at]
        new: Entry = replace(old, a=tuple(in_a.get(op, op) for op in old.a), b=tuple(in_b.get(op, op) for op in old.b))
        if old.a and old.b and view.differences(new.a[0], new.b[0]) != view.differences(old.a[0], old.b[0]):
            return None
        entries[at] = new
    return replace(known, a=a, b=b, entries=entries)
