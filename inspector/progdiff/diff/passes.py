"""Which recorded pass made each difference between two jobs. Where that pass is a strategy's, it is the cause."""

from dataclasses import replace

from progdiff.diff.result import Diff, Entry, ProgramDiff
from progdiff.ir.passes import History
from progdiff.ir.program import Op
from progdiff.readers.passes import history_of
from progdiff.strategies.registry import all_strategies


def _passes_of(history: History, ops: tuple[Op, ...]) -> list[str]:
    return [one.name for op in ops[:1] for one, _ in history.touches(op)]


def _pass_of(entry: Entry, a: History, b: History, differing: set[str]) -> str | None:
    """`differing` are the passes of the strategies that the sides do not have alike."""
    in_a, in_b = _passes_of(a, entry.a), _passes_of(b, entry.b)
    if in_a and in_b:
        unlike = [name for name in (*reversed(in_b), *reversed(in_a)) if (name in in_a) != (name in in_b)]
        return next((name for name in (*unlike, *in_b, *in_a) if name in differing), next(iter(unlike), in_b[-1]))
    own, other = (in_b, a) if in_b else (in_a, b)
    if not own or own[0] in differing or own[0] not in other.names:
        return next(iter(own), None)
    # Both sides ran the pass that adds it, so the other side may have had it too.
    return next((name for name in other.removers.get(entry.op.type, ()) if name in differing), own[0])


def with_passes(diff: Diff, program: ProgramDiff, differing: set[str]) -> ProgramDiff:
    if program.a is None or program.b is None or program.program.name != "main" or program.same:
        return program
    a, b = history_of(diff.a, program.a.rank), history_of(diff.b, program.b.rank)
    if a is None or b is None:
        return program
    strategy_of = {all_strategies()[name].meta_optimizer: name for name in differing}
    passes = set(filter(None, strategy_of)) | set(a.names).symmetric_difference(b.names)
    entries = []
    for entry in program.entries:
        name = None if entry.status == "same" else _pass_of(entry, a, b, passes)
        entries.append(replace(entry, made_by=name, cause=entry.cause or strategy_of.get(name)) if name else entry)
    return replace(program, entries=entries)
