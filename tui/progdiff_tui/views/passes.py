"""Paddle's passes in order, with what the chosen one did beside them."""

from itertools import zip_longest

from progdiff.ir.passes import History
from progdiff.readers.passes import history_of
from progdiff.report import passes_report, words
from progdiff.report.document import DeferredLine, Document, Line, line, padded, shortened
from progdiff_tui.views.report_view import ReportView
from progdiff_tui.workspace import Workspace

_WIDEST_LIST = 44


class Passes(ReportView):
    def __init__(self, id: str) -> None:
        super().__init__(id)
        self._history: History | None = None
        self._title, self._blamed, self.turn = "", set[str](), 0

    def report(self, workspace: Workspace) -> Document:
        job, program = workspace.sides()[-1]
        self._history, self._title = history_of(job, program.rank), f"Passes of {job.name}, rank {program.rank}"
        self._blamed = {own.blame.name for own in workspace.comparison.checks[-1].findings if own.blame}
        names = self._history.names if self._history else []
        self.turn = next((at for at, name in enumerate(names) if name in self._blamed), max(len(names) - 1, 0))
        return self._document()

    def _entry(self, history: History, at: int | None, width: int) -> Line:
        if at is None:
            return line(" " * width)
        counts = passes_report.summary(history.deltas[at]).items()
        told = " ".join(f"{words.STATUS_SYMBOLS[status]}{count}" for status, count in counts if count)
        name, room = history.names[at], max(width - len(told) - 3, 6)
        style = "error" if name in self._blamed else "title" if at == self.turn else ""
        return line(
            ("▶ " if at == self.turn else "  ", "key"),
            (padded(shortened(name, room), room), style),
            (f" {told}", "dim"),
        )

    def _document(self) -> Document:
        if (history := self._history) is None:
            document = Document("Passes")
            document.add("", line(f"This job {passes_report.NOT_RECORDED}."))
            return document
        width = min(self.text_width * 2 // 5, _WIDEST_LIST)

        def beside(pair: tuple[int | None, Line | None]) -> Line:
            at, delta = pair
            return Line(
                [*self._entry(history, at, width).spans, (" │ ", "dim"), *(delta.spans if delta else ())], None, None
            )

        pairs = zip_longest(range(len(history.passes)), passes_report.delta_lines(history.deltas[self.turn]))
        document = Document(self._title, "← → pick a pass")
        document.add("", line((history.passes[self.turn].source or "", "dim"), hang=None))
        document.add("", *(DeferredLine(beside, pair) for pair in pairs))
        return document

    def action_shift(self, by: int) -> None:
        if self._history:
            self.turn = min(max(self.turn + (1 if by > 0 else -1), 0), len(self._history.passes) - 1)
            self.show(self._document())
