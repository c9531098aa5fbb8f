"""Two logs or checkpoints: their report, over a plot of the losses."""

from textual.app import ComposeResult
from textual.screen import Screen
from textual.widgets import Static

from progdiff.artifacts.result import FileDiff
from progdiff.report.files_report import files_document
from progdiff_tui.chart import Chart
from progdiff_tui.line_list import DocumentList


class FilesScreen(Screen[None]):
    DEFAULT_CSS = "FilesScreen > DocumentList { height: 1fr; } FilesScreen > Chart { height: 50%; }"

    def __init__(self, diff: FileDiff) -> None:
        super().__init__()
        self.diff, self._report, self._chart = diff, DocumentList(), Chart("Loss")

    def compose(self) -> ComposeResult:
        yield from (self._report, *[self._chart] * bool(self.diff.curves), Static(" j k move  q quit"))

    def on_mount(self) -> None:
        self._report.show(files_document(self.diff, is_full=True, with_plot=False))
        self._report.focus()
        if self.diff.curves:
            self.call_after_refresh(self._chart.show, self.diff.curves)
