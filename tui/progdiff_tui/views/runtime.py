"""Loss and step time curves over the measured figures. They update live during a run."""

from typing import Any

from textual.app import ComposeResult
from textual.containers import Horizontal, Vertical
from textual_plotext import PlotextPlot

from progdiff.ir.job import Job
from progdiff.report import stats
from progdiff.report.document import Document, line, printable
from progdiff_tui.line_list import DocumentList
from progdiff_tui.workspace import Workspace

#: Curves differ in marker as well as colour, so that equal ones both show.
_MARKERS = ("braille", "+", "x", "o", "*")


class Runtime(Vertical):
    DEFAULT_CSS = """
    Runtime > Horizontal { height: 45%; min-height: 10; }
    Runtime PlotextPlot { width: 1fr; height: 100%; }
    """

    def compose(self) -> ComposeResult:
        with Horizontal():
            yield PlotextPlot(id="loss")
            yield PlotextPlot(id="time")
        yield DocumentList()

    def present(self, workspace: Workspace) -> None:
        self.show_jobs(workspace.comparison.jobs, workspace.program.program.rank)

    def show_jobs(self, jobs: list[Job], rank: int = 0, status: str = "") -> None:
        runs: dict[str, Any] = {name: job.run for name, job in zip(stats.short_names(jobs), jobs) if job.run}
        self.query_one(Horizontal).display = any(stats.loss_curve(run) for run in runs.values())
        for widget_id, title, curve_of in (
            ("#loss", "loss", stats.loss_curve),
            ("#time", "step time, ms", stats.time_curve),
        ):
            plot = self.query_one(widget_id, PlotextPlot)
            plot.plt.clear_data()
            plot.plt.title(title)
            curves = {name: curve for name, run in runs.items() if (curve := curve_of(run))}
            for at, (name, curve) in enumerate(curves.items()):
                steps, values = zip(*curve)
                (plot.plt.scatter if at else plot.plt.plot)(
                    steps, values, label=printable(name)[-18:], marker=_MARKERS[at % len(_MARKERS)]
                )
            if last := max((curve[-1][0] for curve in curves.values()), default=0):
                plot.plt.xticks(list(range(1, last + 1, max(last // 5, 1))))
            plot.refresh()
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
        self.query_one(DocumentList).show(document)
