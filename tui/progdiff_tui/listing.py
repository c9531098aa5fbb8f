"""The rows of one program diff, indexed."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cache, cached_property
from itertools import accumulate, chain

from progdiff.diff.align import Row, Span
from progdiff.diff.fold import Filter
from progdiff.diff.result import ProgramDiff
from progdiff.ir import operands
from progdiff.ir.flow import flow_of
from progdiff.ir.program import Op, Program, variables
from progdiff.report import words
from progdiff.report.op_row import short_type

_LONGEST_ATTRIBUTE = 120


class Listing:
    """One program diff's rows, with the indexes that make every key quick."""

    def __init__(self, program: ProgramDiff, rows: list[Row], spans: list[Span]) -> None:
        self.program, self.rows, self.spans = program, rows, spans
        self.closed = set(spans)
        self.row_of = {op: at for at, row in enumerate(rows) for op in (row.a, row.b) if op}
        self.statuses = "".join(words.STATUS_SYMBOLS[row.entry.status] for row in rows)
        self.changes = [
            at
            for at, status in enumerate(self.statuses)
            if status != " " and (not at or self.statuses[at - 1] != status)
        ]
        self._groups: dict[object, list[int]] = {}
        for at, row in enumerate(rows):
            # Rows of one group pass or fail any filter together.
            entry = row.entry
            key = (
                entry.status,
                entry.cause,
                *[change.cause for change in entry.changes],
                *[(op.type, op.role, op.block) for op in (row.a, row.b) if op],
            )
            self._groups.setdefault(key, []).append(at)
        self.index_text()

    def index_text(self) -> None:
        """Again, if the ops have been given their source lines."""
        told: dict[int, str] = {}
        source_of = cache(operands.line_in)

        def text_of(op: Op, program: Program) -> str:
            if id(op.attrs) not in told:
                told[id(op.attrs)] = " ".join(
                    f"{name}={value}"[:_LONGEST_ATTRIBUTE] for name, value in op.attrs.items()
                )
            names, known = (*op.input_names[:64], *op.output_names[:64]), variables(program)
            dtypes = {var.dtype or "" for var in map(known.get, names) if var}
            types = short_type(known.get(next(iter(op.output_names), "")))
            return " ".join((op.type, *names, *dtypes, types, told[id(op.attrs)], source_of(op.callstack) or ""))

        texts = []
        for row in self.rows:
            sides = ((row.b, self.program.b), (row.a if row.a is not row.b else None, self.program.a))
            texts.append(" ".join(dict.fromkeys(text_of(op, side) for op, side in sides if op and side)).lower())
        self._starts = [0, *accumulate(len(text) + 1 for text in texts)]
        self._text = "\n".join(texts)

    @cached_property
    def causes(self) -> list[str | None]:
        entries = (self.rows[found[0]].entry for found in self._groups.values())
        return list(dict.fromkeys(entry.cause for entry in entries if entry.status != "same"))

    def admitted(self, keep: Filter) -> list[int]:
        groups = [found for found in self._groups.values() if keep.admits(self.rows[found[0]].entry)]
        return sorted(chain.from_iterable(groups))

    def find(self, text: str, row: int, direction: int, among: Sequence[int] | None = None) -> int | None:
        """The nearest row after or before this one that holds the text, going round at the ends.

        `among` lists, in order, the only rows that count.
        """
        rows, text = range(len(self.rows)) if among is None else among, text.lower()
        turn = row + 1 if direction > 0 else row
        for low, high in ((turn, len(self.rows)), (0, turn))[::direction]:
            first, end = bisect_left(rows, low), bisect_left(rows, high)
            while first < end:
                search = self._text.find if direction > 0 else self._text.rfind
                at = search(text, self._starts[rows[first]], self._starts[rows[end - 1] + 1])
                if at < 0:
                    break
                found = bisect_right(self._starts, at) - 1
                nearest = bisect_left(rows, found)
                if rows[nearest] == found:
                    return found
                first, end = (nearest, end) if direction > 0 else (first, nearest)
        return None

    def block_span(self, at: int) -> Span | None:
        """The rows inside the control op on this row."""
        depth, end = self.depth(self.rows[at]), at + 1
        while end < len(self.rows) and (
            self.depth(self.rows[end]) > depth or (self.rows[end].b is None and self.rows[at].b)
        ):
            end += 1
        return (
            Span(at + 1, end, f"{end - at - 1:,} ops in this block")
            if self.rows[at].op.sub_blocks and end > at + 1
            else None
        )

    def depth(self, row: Row, side_a: bool = False) -> int:
        op, program = (row.a, self.program.a) if side_a or row.b is None else (row.b, self.program.b)
        return len(flow_of(program).guards[op.block]) if op and op.block and program else 0
