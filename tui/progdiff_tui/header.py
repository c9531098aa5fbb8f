"""The two lines above every view: the views' names, and what is selected."""

from rich.text import Text
from textual import events
from textual.message import Message
from textual.widget import Widget

from progdiff.report.document import printable
from progdiff_tui import palette

VIEWS = ("overview", "diff", "roles", "communication", "findings", "runtime", "matrix")


class Header(Widget):
    DEFAULT_CSS = "Header { height: 2; dock: top; background: $panel; text-wrap: nowrap; text-overflow: ellipsis; }"

    class Chosen(Message):
        def __init__(self, view: str) -> None:
            super().__init__()
            self.view = view

    def __init__(self) -> None:
        super().__init__()
        self.view, self.selection, self.findings = VIEWS[0], "", 0

    def show(self, view: str, selection: str, findings: int) -> None:
        self.view, self.selection, self.findings = view, selection, findings
        self.refresh()

    def _tabs(self) -> list[str]:
        labels = [
            name.capitalize() + (f" {self.findings}" if name == "findings" and self.findings else "") for name in VIEWS
        ]
        return [f"[{label}]" if name == self.view else f" {label} " for name, label in zip(VIEWS, labels)]

    def render(self) -> Text:
        text, is_dark = Text(no_wrap=True), self.app.current_theme.dark
        for name, tab in zip(VIEWS, self._tabs()):
            style = "title" if name == self.view else "error" if name == "findings" and self.findings else "dim"
            text.append(tab + " ", palette.text_style(style, is_dark))
        return text.append("\n " + printable(self.selection))

    def on_click(self, event: events.Click) -> None:
        end = 0
        for name, tab in zip(VIEWS, self._tabs()):
            end += len(tab) + 1
            if event.y == 0 and event.x < end:
                self.post_message(self.Chosen(name))
                return
