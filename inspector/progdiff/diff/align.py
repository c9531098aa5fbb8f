"""Lays a diff out in rows, each side in its own order, for side-by-side views."""

from dataclasses import dataclass

from progdiff.diff.order import longest_increasing
from progdiff.diff.result import Entry, ProgramDiff
from progdiff.ir.flow import flow_of
from progdiff.ir.program import Op

#: Unchanged ops shown on each side of a change.
CONTEXT = 2
#: The fewest rows worth hiding behind a fold.
MIN_FOLD = 4


@dataclass(frozen=True, slots=True)
class Row:
    entry: Entry
    a: Op | None
    b: Op | None

    @property
    def op(self) -> Op:
        found = self.b or self.a
        assert found is not None
        return found


@dataclass(frozen=True, slots=True)
class Span:
    """Rows `start` to `end` that can be shown as one line."""

    start: int
    end: int
    label: str


def align(diff: ProgramDiff) -> list[Row]:
    """Pairs share a row. The other ops of A stand after the nearest pair that kept its order."""
    entry_of_a = {op: entry for entry in diff.entries for op in entry.a}
    entry_of_b = {op: entry for entry in diff.entries for op in entry.b}
    ops_a = [op for op in flow_of(diff.a).ops if op in entry_of_a] if diff.a else []
    ops_b = [op for op in flow_of(diff.b).ops if op in entry_of_b] if diff.b else []
    beside = {op_b: op_a for entry in diff.entries for op_a, op_b in zip(entry.a, entry.b)}
    row_of = {beside[op]: at for at, op in enumerate(ops_b) if op in beside}
    paired = [op for op in ops_a if op in row_of]
    in_order = {paired[at] for at in longest_increasing([row_of[op] for op in paired])}
    after: dict[int, list[Row]] = {}
    last = -1
    for op in ops_a:
        if op in in_order:
            last = row_of[op]
        elif op not in row_of:
            after.setdefault(last, []).append(Row(entry_of_a[op], op, None))
    rows = after.get(-1, [])
    for at, op in enumerate(ops_b):
        rows.append(Row(entry_of_b[op], beside.get(op), op))
        rows += after.get(at, ())
    return rows


def foldable_spans(rows: list[Row]) -> list[Span]:
    """Repeated layers, and unchanged runs outside them. Spans do not overlap."""
    spans: list[Span] = []
    start = 0
    for repeat in (*_repeats(rows), Span(len(rows), len(rows), "")):
        spans += _unchanged_runs(rows, start, repeat.start)
        spans.append(repeat)
        start = repeat.end
    return spans[:-1]


def _unchanged_runs(rows: list[Row], start: int, end: int) -> list[Span]:
    spans, first = [], start
    for at in range(start, end + 1):
        if at == end or rows[at].entry.status != "same" or rows[at].op.sub_blocks:
            low, high = first + CONTEXT * (first > 0), at - CONTEXT * (at < len(rows))
            if high - low >= MIN_FOLD:
                spans.append(Span(low, high, f"{high - low:,} unchanged ops"))
            first = at + 1
    return spans


def _repeats(rows: list[Row]) -> list[Span]:
    """Stretches that repeat the changed rows just before them, op type for op type."""
    codes: dict[object, int] = {}
    # As a string, a long stretch is compared and searched at C speed.
    text = "".join(
        chr(codes.setdefault((row.entry.status, row.entry.cause, row.op.type, row.op.block, row.op.role), len(codes)))
        for row in rows
    )
    spans, at = [], 0
    while at < len(rows):
        best = (0, 0)
        again = at
        for _ in range(24 if rows[at].entry.status != "same" else 0):
            again = text.find(text[at], again + 1, at + 400)
            if again < 0:
                break
            period, times = again - at, 1
            while text.startswith(text[at:again], at + times * period):
                times += 1
            if times > 2 and period * times > best[0] * best[1]:
                best = (period, times)
        period, times = best
        if period * (times - 1) >= 2 * MIN_FOLD and not _has_longer_period(text, at, period * times):
            what = "the op above" if period == 1 else f"the {period} ops above"
            spans.append(Span(at + period, at + period * times, f"{times - 1:,} more like {what}"))
            at += period * times
        else:
            at += 1
    return spans


def _has_longer_period(text: str, at: int, length: int) -> bool:
    """Whether a short repeat is only part of a layer that itself repeats soon after."""
    return length < 40 and text.find(text[at : at + length + 8], at + length, at + 400) >= 0
