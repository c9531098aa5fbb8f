"""Each layer's outputs, gradients and updates beside another run's, or beside one card's."""

from progdiff.diff.values import ValueDiff
from progdiff.report import stats, values_report
from progdiff.report.document import Document, Line, Span, line
from progdiff.report.values_report import HIGHEST, LOWEST
from progdiff_tui.views.report_view import ReportView
from progdiff_tui.workspace import Workspace

_BLOCKS = "▁▂▃▄▅▆▇█"
_NOTHING = "No values were recorded here. `progdiff run` records them, and compares them with one card."


class Values(ReportView):
    def __init__(self, id: str) -> None:
        super().__init__(id)
        self._diff, self._title, self._why_not = ValueDiff(), "", _NOTHING
        self.step = 1

    def report(self, workspace: Workspace) -> Document:
        jobs = [job for job, _ in workspace.sides()]
        self._diff = values_report.values_of(jobs)
        names = stats.short_names(jobs)
        self._title = f"Values of {names[-1]} beside {'one card' if self._diff.is_against_one_card else names[0]}"
        compared = (jobs[-1].run or {}).get("equivalence") if self._diff.is_against_one_card else None
        self._why_not = compared["summary"] if compared else _NOTHING
        self.step = values_report.step_to_show(self._diff)
        return self._document()

    def _plot(self) -> list[Line]:
        steps = values_report.steps_of(self._diff)
        cells = min(max((self.text_width - 10) // len(steps), 2), 6)
        lines = []
        for name, curve in values_report.curves(self._diff).items():
            powers = dict(curve)
            spans: list[Span] = [(f"{name:<9}", "dim")]
            for step in steps:
                level = round((powers.get(step, LOWEST) - LOWEST) / (HIGHEST - LOWEST) * (len(_BLOCKS) - 1))
                bar = (_BLOCKS[level] if step in powers else " ") * (cells - 1)
                spans.append((bar + " ", "error" if powers.get(step, 0) > 0 else "ok"))
            lines.append(Line(spans, None, None))
        numbers = ((f"{step:<{cells}}", "key" if step == self.step else "dim") for step in steps)
        return [*lines, line(("step     ", "dim"), *numbers, hang=None)]

    def _document(self) -> Document:
        if not (summary := values_report.summary_lines(self._diff)):
            document = Document("Values")
            document.add("", line(self._why_not))
            return document
        document = Document(self._title, "← → pick a step; Enter opens a layer")
        document.add("", *summary, line())
        if not self._diff.tensors:
            return document
        document.add("", line(("The largest gap over its tolerance, on a log scale", "dim")), *self._plot())
        document.heading(f"Gaps and tolerances in step {self.step}")
        document.add("", values_report.layer_table(self._diff, self.step, self.text_width))
        return document

    def action_shift(self, by: int) -> None:
        if steps := values_report.steps_of(self._diff):
            at = steps.index(self.step) + (1 if by > 0 else -1)
            self.step = steps[min(max(at, 0), len(steps) - 1)]
            self.show(self._document())
