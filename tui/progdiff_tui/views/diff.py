"""The two programs aligned, with folds, and a map of the changes along the edge."""

from bisect import bisect_left, bisect_right

from rich.segment import Segment
from rich.style import Style
from textual.strip import Strip

from progdiff.diff.align import Row, Span
from progdiff.diff.fold import Filter
from progdiff.ir.program import Op, variables
from progdiff.report import document, words
from progdiff.report.op_listing import marked_parts
from progdiff.report.op_row import op_spans
from progdiff_tui import palette
from progdiff_tui.line_list import LineList
from progdiff_tui.listing import Listing
from progdiff_tui.workspace import Workspace

#: Narrower than this, the sides are shown in one column.
SIDE_BY_SIDE_WIDTH = 200
#: Unlike the signs of the rows, so that the map is not read as a column of them.
MAP_SYMBOLS = {"same": "┆", "added": "▶", "removed": "◀", "changed": "◆", "moved": "◇", "fused": "◇", "split": "◇"}


class DiffView(LineList):
    def __init__(self, id: str) -> None:
        super().__init__(id)
        self.listing: Listing | None = None
        self.filter, self.is_single = Filter(), False
        self.unified: bool | None = None
        #: The row that each line starts at, and the fold that a line stands for.
        self._lines: list[int] = []
        self._folds: dict[int, Span] = {}
        self._map: dict[tuple[int, int], str] = {}

    def present(self, workspace: Workspace) -> None:
        listing = workspace.comparison.listing(workspace.program)
        if listing is not self.listing or workspace.filter != self.filter:
            row = self.row if listing is self.listing else 0
            self.listing, self.filter, self.is_single = listing, workspace.filter, workspace.comparison.is_single
            self._rebuild(row)

    def _rebuild(self, row: int) -> None:
        assert self.listing is not None
        self._folds, self._map = {}, {}
        if self.filter:
            self._lines = self.listing.admitted(self.filter)
        else:
            self._lines, done = [], 0
            for span in sorted(self.listing.closed, key=lambda span: (span.start, -span.end)):
                if span.end > done:
                    self._lines += range(done, max(span.start, done) + 1)
                    self._folds[self._lines[-1]], done = span, span.end
            self._lines += range(done, len(self.listing.rows))
        self.set_count(len(self._lines))
        self.move_to(max(bisect_right(self._lines, row) - 1, 0), centre=True)
        self.refresh()

    @property
    def row(self) -> int:
        return self._lines[self.cursor] if self._lines else 0

    def target(self) -> Row | None:
        return self.listing.rows[self.row] if self.listing and self._lines and self.row not in self._folds else None

    def go_to_row(self, row: int) -> None:
        assert self.listing is not None
        if hiding := {span for span in self.listing.closed if span.start <= row < span.end}:
            self.listing.closed -= hiding
            self._rebuild(row)
        self.move_to(bisect_left(self._lines, row), centre=True)

    def shows(self, op: Op) -> bool:
        """Whether the filter lets the op be seen."""
        return self.listing is not None and self.filter.admits(self.listing.rows[self.listing.row_of[op]].entry)

    def step(self, direction: int, search: str, include_current: bool = False) -> bool:
        """Go to the next or previous match, or change outside the folds. False if there is none."""
        listing = self.listing
        if listing is None or not self._lines:
            return False
        if search:
            row = listing.find(search, self.row, direction, self._lines if self.filter else None)
        else:
            stops = [at for at in self._lines if listing.statuses[at] != " "] if self.filter else listing.changes
            at = (
                (bisect_left if include_current else bisect_right)(stops, self.row)
                if direction > 0
                else bisect_left(stops, self.row) - 1
            )
            visible = (stops[(at + direction * turn) % len(stops)] for turn in range(len(stops)))
            row = next(
                (
                    found
                    for found in visible
                    if self._lines[bisect_right(self._lines, found) - 1] == found and found not in self._folds
                ),
                None,
            )
        if row is not None:
            self.go_to_row(row)
        return row is not None

    def action_open(self) -> None:
        if self.listing is not None and self._lines and self.row in self._folds:
            self.listing.closed.remove(self._folds[self.row])
            self._rebuild(self.row)
        else:
            super().action_open()

    def toggle_block(self) -> bool:
        """Fold or unfold the block of the control op under the cursor, if it is one."""
        span = self.listing.block_span(self.row) if self.listing and self.target() else None
        if span and self.listing:
            self.listing.closed ^= {span}
            self._rebuild(self.row)
        return span is not None

    def toggle_folds(self) -> None:
        if self.listing is not None and not self.toggle_block():
            self.listing.closed = set() if self.listing.closed else set(self.listing.spans)
            self._rebuild(self.row)

    @property
    def is_unified(self) -> bool:
        return self.is_single or (self.app.size.width < SIDE_BY_SIDE_WIDTH if self.unified is None else self.unified)

    def _draw_op(self, row: Row, side_a: bool, width: int, base: Style, before: Op | None = None) -> list[Segment]:
        assert self.listing is not None
        op = row.a if side_a else row.b
        if op is None:
            return self.fit([], width, base)
        head = f"{f'#{op.index}':>6} " + "│ " * self.listing.depth(row, side_a)
        owner = self.listing.program.a if side_a else self.listing.program.b
        room = None if self.offset_x else width - len(head)  # scrolling sideways shows a row whole
        spans = op_spans(op, marked_parts(row.entry), variables(owner) if owner else None, room, before)
        return [
            *self.fit([(head, "dim")], min(len(head), width), base),
            *self.fit(spans, width - len(head), base, self.offset_x),
        ]

    def draw(self, index: int, width: int, base: Style) -> list[Segment]:
        assert self.listing is not None
        at = self._lines[index]
        row = self.listing.rows[at]
        if at in self._folds:
            return self.fit([(f"        ⋯ {self._folds[at].label}", "dim")], width, base)
        status = row.entry.status
        if index != self.cursor:
            base += palette.tint(status, self.is_dark)
        sign = (f"{words.STATUS_SYMBOLS[status]} ", status)
        if self.is_unified or status == "same":
            return self.fit([sign], 2, base) + self._draw_op(row, row.b is None, width - 2, base, row.b and row.a)
        half = (width - 4) // 2
        middle = self.fit([(" │", "dim"), sign], 4, base)
        return self._draw_op(row, True, half, base) + middle + self._draw_op(row, False, width - 4 - half, base)

    def edge(self, y: int) -> list[Segment]:
        """The whole program squeezed into the view's height; the part on screen is lit."""
        assert self.listing is not None
        height, total = max(min(self.area.height, self.count), 1), len(self.listing.rows)
        low, high = y * total // height, max((y + 1) * total // height, y * total // height + 1)
        if (y, height) not in self._map:
            part = self.listing.statuses[low:high]
            self._map[y, height] = max(
                words.STATUS_SYMBOLS,
                key=lambda status: 0 if status == "same" else part.count(words.STATUS_SYMBOLS[status]),
            )
        status, top = self._map[y, height], self.top
        on_screen = low <= self._lines[min(top + height, self.count) - 1] and high > self._lines[top]
        base = self.plain + palette.tint("cursor", self.is_dark) if on_screen else self.plain
        spans: list[document.Span] = [(MAP_SYMBOLS[status], "dim" if status == "same" else status)]
        return self.fit(spans, 1, base)

    def render_line(self, y: int) -> Strip:
        if y == 0 and not self.count:
            return Strip(self.fit([(" No op passes the filter. Esc clears it.", "dim")], self.area.width, self.plain))
        return super().render_line(y)
