"""Which recorded pass made each difference between two jobs. Where that pass is a strategy's, it is the cause."""

from dataclasses import replace
from itertools import zip_longest

from progdiff.diff.result import Diff, Entry, ProgramDiff
from progdiff.ir.flow import flow_of
from progdiff.ir.passes import History
from progdiff.ir.program import Op, Program
from progdiff.readers.passes import history_of
from progdiff.strategies.registry import all_strategies


def _passes_of(history: History, ops: tuple[Op, ...]) -> list[str]:
    return [one.name for op in ops[:1] for one, _ in history.touches(op)]


def _first_to_differ(entry: Entry, a: History, b: History) -> str | None:
    """Of an op that both sides have: the first pass after which it is not the same on both."""
    for in_a, in_b in zip_longest(a.touches(entry.a[0]), b.touches(entry.b[0])):
        if not (in_a and in_b) or (in_a[0].name, in_a[1][2:5]) != (in_b[0].name, in_b[1][2:5]):
            return (in_b or in_a)[0].name
    return None


def _of_operands(program: Program, history: History, op: Op) -> list[str]:
    """The record of a PIR op does not say which values it reads."""
    flow = flow_of(program)
    return [name for at in flow.suppliers(flow.position[op]) for name in _passes_of(history, (flow.ops[at],))[:1]]


def _pass_of(
    entry: Entry, programs: tuple[Program, Program], a: History, b: History, differing: set[str]
) -> str | None:
    """`differing` are the passes of the strategies that the sides do not have alike."""
    in_a, in_b = _passes_of(a, entry.a), _passes_of(b, entry.b)
    if in_a and in_b:
        touched = (name for name in (*reversed(in_b), *reversed(in_a)) if name in differing)
        makers = (*_of_operands(programs[1], b, entry.b[0]), *_of_operands(programs[0], a, entry.a[0]))
        return (
            next(touched, None) or _first_to_differ(entry, a, b) or next(filter(differing.__contains__, makers), None)
        )
    own, other = (in_b, a) if in_b else (in_a, b)
    if not own or own[0] in differing or own[0] not in other.names:
        return next(iter(own), None)
    # Both sides ran the pass that adds it, so the other side may have had it too.
    return next((name for name in other.removers.get(entry.op.type, ()) if name in differing), own[0])


def with_passes(diff: Diff, program: ProgramDiff, differing: set[str]) -> ProgramDiff:
    if program.a is None or program.b is None or program.same:
        return program
    a, b = history_of(diff.a, program.a.rank, program.a.name), history_of(diff.b, program.b.rank, program.b.name)
    if a is None or b is None:
        return program
    strategy_of = {all_strategies()[name].meta_optimizer: name for name in differing}
    passes = set(filter(None, strategy_of)) | set(a.names).symmetric_difference(b.names)
    entries = []
    for entry in program.entries:
        name = None if entry.status == "same" else _pass_of(entry, (program.a, program.b), a, b, passes)
        entries.append(replace(entry, made_by=name, cause=entry.cause or strategy_of.get(name)) if name else entry)
    return replace(program, entries=entries)
