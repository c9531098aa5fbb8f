"""Loss and step time curves over the measured figures. They update live during a run."""

from typing import Any

from textual.app import ComposeResult
from textual.containers import Horizontal, Vertical

from progdiff.ir.job import Job
from progdiff.report import stats
from progdiff.report.document import Document, line
from progdiff_tui.chart import Chart
from progdiff_tui.line_list import DocumentList
from progdiff_tui.workspace import Workspace


class Runtime(Vertical):
    DEFAULT_CSS = """
    Runtime > Horizontal { height: 45%; min-height: 10; }
    Runtime Chart { width: 1fr; height: 100%; }
    """
    BLANK = True

    def __init__(self, id: str | None = None) -> None:
        super().__init__(id=id)
        self.loss, self.step_time, self.figures = Chart("loss"), Chart("step time, ms"), DocumentList()
        self.charts = Horizontal(self.loss, self.step_time)

    def compose(self) -> ComposeResult:
        yield from (self.charts, self.figures)

    def present(self, workspace: Workspace) -> None:
        self.show_jobs(workspace.comparison.jobs, workspace.program.program.rank)

    def show_jobs(self, jobs: list[Job], rank: int = 0, status: str = "") -> None:
        runs: dict[str, Any] = {name: job.run for name, job in zip(stats.short_names(jobs), jobs) if job.run}
        for chart, curve_of in ((self.loss, stats.loss_curve), (self.step_time, stats.time_curve)):
            chart.show({name: curve for name, run in runs.items() if (curve := curve_of(run))})
        self.charts.display = bool(self.loss.curves)
        document = Document(status or "Runtime")
        table = stats.runtime_table(jobs) if runs else None
        if table is not None:
            document.add("", stats.device_line(list(runs.values())), table)
        elif not status:
            document.add(
                "", line("Nothing was measured here. `progdiff run` trains variants and records their figures.")
            )
        for job in jobs:
            if slowest := stats.slowest_ops(job, rank, 10):
                document.heading(f"Slowest ops: {job.name}, rank {rank}")
                document.add("", slowest)
        self.figures.show(document)
