"""Live memory over the step on each side, and the tensors that make up each peak."""

from collections.abc import Sequence

from textual import events

from progdiff.cost.estimate import cost_of
from progdiff.report import cost_report, stats, words
from progdiff.report.document import Document, Line, Section, Span, line, shortened
from progdiff.report.memory_plot import Point, points_of
from progdiff_tui.views.report_view import ReportView
from progdiff_tui.workspace import Workspace

_BLOCKS = " ▁▂▃▄▅▆▇█"
_AXIS = 11
_TENSORS_SHOWN = 30


class Memory(ReportView):
    def __init__(self, id: str) -> None:
        super().__init__(id)
        self._curves: list[tuple[str, Sequence[Point]]] = []
        self._head: list[Line] = []
        self._peaks: list[Section] = []
        self.column = 0

    def report(self, workspace: Workspace) -> Document:
        sides, peaks = workspace.sides(), Document("")
        names, columns = stats.short_names([job for job, _ in sides]), self.text_width - _AXIS
        costs = [(name, cost_of(*side)) for name, side in zip(names, sides) if side[1].blocks[0].ops]
        self._curves = [(name, points_of(cost, columns)) for name, cost in costs]
        self._head = cost_report.cost_lines(sides)
        for name, cost in reversed(costs):
            op = cost.flow.ops[cost.memory.peak_position]
            peaks.heading(f"The peak of {name}: {words.size(cost.peak_bytes)} at {words.op_place(op)} {op.type}")
            peaks.add("", cost_report.peak_table(cost, _TENSORS_SHOWN))
        self._peaks = peaks.sections
        last = self._curves[-1][1] if self._curves else ()
        self.column = max(range(len(last)), key=lambda at: last[at].bytes, default=0)
        return self._document()

    def _plot(self, name: str, points: Sequence[Point], highest: int, height: int) -> list[Line]:
        chosen, lines = points[self.column], []
        for row in reversed(range(height)):
            levels = (round(8 * (point.bytes * height / highest - row)) for point in points)
            blocks = [_BLOCKS[min(max(level, 0), 8)] for level in levels]
            spans: list[Span] = [((words.size(highest) if row == height - 1 else "").rjust(_AXIS - 1) + "│", "dim")]
            for at, (block, point) in enumerate(zip(blocks, points)):
                text, style = (block, "key") if at == self.column else (block, point.op.phase)
                spans[-1:] = [(spans[-1][0] + text, style)] if spans[-1][1] == style else [spans[-1], (text, style)]
            lines.append(Line(spans, chosen.op, None))
        told = f": {words.size(chosen.bytes)} at {words.op_place(chosen.op)} {chosen.op.type} ({chosen.op.phase})"
        title = line(
            (shortened(name, max(self.text_width - len(told), 12)), "title"), told, target=chosen.op, hang=None
        )
        pointer = line((" " * (_AXIS - 1) + "└" + "─" * self.column, "dim"), ("▲", "key"), target=chosen.op, hang=None)
        return [title, *lines, pointer]

    def _document(self) -> Document:
        document = Document("Live memory over the step", "← → or a click pick a point; Enter opens its op")
        highest = max((point.bytes for _, points in self._curves for point in points), default=0) or 1
        height = max(self.app.size.height // 6, 4)
        document.add("", *(found for curve in self._curves for found in self._plot(*curve, highest, height)))
        document.add("", *(Line(found.spans, None, found.hang) for found in self._head))
        document.sections += self._peaks
        return document

    def _pick(self, column: int) -> None:
        if self._curves:
            self.column = min(max(column, 0), len(self._curves[0][1]) - 1)
            self.show(self._document())

    def action_shift(self, by: int) -> None:
        self._pick(self.column + (1 if by > 0 else -1))

    def on_click(self, event: events.Click) -> None:
        index, column = event.y + self.top, event.x - _AXIS - 1
        is_on_plot = index < self.count and "│" in self.lines[index].text[:_AXIS]
        if is_on_plot and column >= 0 and column != self.column:
            event.prevent_default()
            self._pick(column)
            self.move_to(index)
