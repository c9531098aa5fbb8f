"""The two lines above every view: the views' names, and what is selected."""

from textual import events
from textual.message import Message
from textual.strip import Strip

from progdiff.report import stats
from progdiff.report.diff_report import status_counts
from progdiff.report.document import Span, cell_count, shortened
from progdiff_tui.canvas import Canvas
from progdiff_tui.workspace import Workspace

VIEWS = (
    "overview",
    "diff",
    "roles",
    "communication",
    "findings",
    "runtime",
    "matrix",
    "layers",
    "memory",
    "values",
    "passes",
)
_SHORTEST_NAME, _WIDE_ENOUGH = 12, 98


def describe_selection(workspace: Workspace, search: str, width: int) -> str:
    keep, shown, ranks = workspace.filter, workspace.program.program, len(workspace.ranks)
    parts = [
        f"{shown.name}, rank {shown.rank}" + f" of {ranks}" * (ranks > 1),
    ]
    only = [
        *keep.roles,
        *keep.types,
        *(cause or "unknown" for cause in keep.causes),
        *["collectives"] * keep.communication_only,
    ]
    parts += [f"only {', '.join(only)}"] * bool(only) + [f"/{search}"] * bool(search)
    rest = " · ".join(parts if workspace.comparison.is_single else [*parts, status_counts(workspace.program)])
    names = stats.short_names(workspace.comparison.jobs)
    room = max((width - cell_count(rest) - 7) // len(names), _SHORTEST_NAME)
    return f"{' → '.join(shortened(name, room) for name in names)} · {rest}"


class Header(Canvas):
    DEFAULT_CSS = "Header { height: 2; dock: top; }"
    SURFACE = "bar"

    class Chosen(Message):
        def __init__(self, view: str) -> None:
            super().__init__()
            self.view = view

    def __init__(self) -> None:
        super().__init__()
        self.view, self.selection, self.findings = VIEWS[0], "", 0

    def show(self, view: str, selection: str, findings: int) -> None:
        if (view, selection, findings) != (self.view, self.selection, self.findings):
            self.view, self.selection, self.findings = view, selection, findings
            self.refresh()

    def _tabs(self) -> list[str]:
        labels = [
            name.capitalize() + (f" {self.findings}" if name == "findings" and self.findings else "") for name in VIEWS
        ]
        if self.area.width < _WIDE_ENOUGH:
            labels[VIEWS.index("communication")] = "Comm"
            labels[VIEWS.index("overview")], labels[VIEWS.index("memory")] = "Main", "Mem"
        return [f"[{label}]" if name == self.view else label for name, label in zip(VIEWS, labels)]

    def render_line(self, y: int) -> Strip:
        spans: list[Span] = [(f" {self.selection}", "")]
        if y == 0:
            styles = {"findings": "error" if self.findings else "dim", self.view: "title"}
            spans = [(f"{tab} ", styles.get(name, "dim")) for name, tab in zip(VIEWS, self._tabs())]
        return Strip(self.fit(spans, self.area.width, self.plain))

    def on_click(self, event: events.Click) -> None:
        end = 0
        for name, tab in zip(VIEWS, self._tabs()):
            end += len(tab) + 1
            if event.y == 0 and event.x < end:
                self.post_message(self.Chosen(name))
                return
