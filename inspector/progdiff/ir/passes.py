"""What each of Paddle's passes did to a rank's main program. Each is stored as a change to the program before it."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from progdiff.ir.kinds import Kind
from progdiff.ir.names import is_gradient
from progdiff.ir.program import Op, Program, derived

FORMAT, VERSION = "progdiff-passes", 1
#: What the script has built by itself, before Paddle's passes or after them.
SCRIPT = "the script"
ADDED, CHANGED, REMOVED = PASS_STATUSES = ("added", "changed", "removed")


class PassOp(NamedTuple):
    #: It stays the same from pass to pass.
    number: int
    block: int
    type: str
    phase: str
    #: Its operands, results and attributes.
    text: str
    #: The line of Paddle's that made it.
    source: str | None = None


@dataclass
class Pass:
    name: str
    source: str | None
    #: Those that it added or changed.
    ops: list[PassOp] = field(default_factory=list)
    #: The numbers of all ops after it, in order, as runs of (first, count).
    order: list[tuple[int, int]] = field(default_factory=list)

    @property
    def numbers(self) -> list[int]:
        return [number for first, count in self.order for number in range(first, first + count)]


class Delta(NamedTuple):
    status: str
    op: PassOp
    #: As it was, if it has changed.
    before: PassOp | None = None


def as_runs(numbers: list[int]) -> list[tuple[int, int]]:
    runs: list[tuple[int, int]] = []
    for number in numbers:
        if runs and sum(runs[-1]) == number:
            runs[-1] = runs[-1][0], runs[-1][1] + 1
        else:
            runs.append((number, 1))
    return runs


class History:
    """The passes, played from an empty program."""

    def __init__(self, passes: list[Pass]) -> None:
        self.passes, self.deltas = passes, list[list[Delta]]()
        #: For each op, the passes that added and then changed it, each with what it made of it.
        self._touches: dict[int, list[tuple[Pass, PassOp]]] = {}
        ops: dict[int, PassOp] = {}
        for one in passes:
            written = {op.number: op for op in one.ops}
            after = {number: written.get(number) or ops[number] for number in one.numbers}
            deltas = [Delta(CHANGED if op.number in ops else ADDED, op, ops.get(op.number)) for op in one.ops]
            self.deltas.append(deltas + [Delta(REMOVED, op) for number, op in ops.items() if number not in after])
            for op in one.ops:
                self._touches.setdefault(op.number, []).append((one, op))
            ops = after
        self.final = list(ops.values())

    @property
    def names(self) -> list[str]:
        return [one.name for one in self.passes]

    @cached_property
    def _at(self) -> dict[tuple[int, int], PassOp]:
        counts, places = Counter[int](), {}
        for op in self.final:
            places[op.block, counts[op.block]] = op
            counts[op.block] += 1
        return places

    def touches(self, op: Op) -> list[tuple[Pass, PassOp]]:
        """Of an op of the dump. Empty if the dump is not the program that these passes made."""
        own = self._at.get((op.block, op.index))
        return self._touches[own.number] if own and own.type == op.type else []

    @cached_property
    def removers(self) -> dict[str, list[str]]:
        """For each type of op, the passes that took one out."""
        removers: dict[str, dict[str, None]] = {}
        for one, deltas in zip(self.passes, self.deltas):
            for delta in (delta for delta in deltas if delta.status == REMOVED):
                removers.setdefault(delta.op.type, {})[one.name] = None
        return {op_type: list(names) for op_type, names in removers.items()}


def _without_wrapper(op: Op) -> str:
    """No Python frame runs the sums of gradients, and a fusion is only seen from where tensors lie."""
    if op.kind is Kind.COALESCE and not op.callstack:
        return "fusion"
    is_sum = op.phase == "backward" and op.kind in (Kind.ADD, Kind.COPY) and any(map(is_gradient, op.output_names))
    return "autograd" if is_sum else SCRIPT


@derived
def wrappers_in(trace: Program) -> History | None:
    """An eager step, as if each wrapper or hook had added the ops that it ran. None for a trace that names none."""
    passes = {SCRIPT: Pass(SCRIPT, None)}
    for op in trace.blocks[0].ops:
        name, _, source = op.wrapper.partition(" ") if op.wrapper else (_without_wrapper(op), "", "")
        text = f"({', '.join(op.input_names)}) → {', '.join(op.output_names)}"
        passes.setdefault(name, Pass(name, source or None)).ops.append(PassOp(op.index, 0, op.type, op.phase, text))
    numbers: list[int] = []
    for one in passes.values():
        numbers = sorted([*numbers, *(op.number for op in one.ops)])
        one.order = as_runs(numbers)
    return History(list(passes.values())) if any(op.wrapper for op in trace.blocks[0].ops) else None
