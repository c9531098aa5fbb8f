"""The main screen's parts: which view is on, and which dialog is over it."""

from collections.abc import Callable
from typing import Any

from textual.app import ComposeResult
from textual.screen import Screen
from textual.widgets import Footer, Input

from progdiff.report.document import Document, printable
from progdiff_tui import sheets
from progdiff_tui.dialogs import Commands, Prompt, Sheet
from progdiff_tui.header import VIEWS, Header, describe_selection
from progdiff_tui.line_list import LineList
from progdiff_tui.views.communication import Communication
from progdiff_tui.views.diff import DiffView
from progdiff_tui.views.findings import Findings
from progdiff_tui.views.layers import Layers
from progdiff_tui.views.matrix import Matrix
from progdiff_tui.views.memory import Memory
from progdiff_tui.views.overview import Overview
from progdiff_tui.views.passes import Passes
from progdiff_tui.views.report_view import ReportView
from progdiff_tui.views.roles import Roles
from progdiff_tui.views.runtime import Runtime
from progdiff_tui.views.values import Values
from progdiff_tui.workspace import Workspace

Then = Callable[[Any], object]
_LETTERS_PER_SECOND = 15


class _Hints(Footer):
    """The same keys serve every view, so it is not built anew each time that the focus moves."""

    def bindings_changed(self, screen: Screen[Any]) -> None:
        if not self.children:
            super().bindings_changed(screen)


class Frame(Screen[None]):
    DEFAULT_CSS = "Frame { layers: views prompt; overflow: hidden; }"
    AUTO_FOCUS = ""
    COMMANDS = {Commands}
    BLANK = True  # nothing of it shows behind its parts

    def __init__(self, workspace: Workspace, view: str = "overview") -> None:
        super().__init__()
        self.workspace, self.view, self.search = workspace, view, ""
        self.header, self.prompt, self.diff_view = Header(), Prompt(), DiffView("diff")
        self.views: dict[str, ReportView | DiffView | Runtime] = {
            "overview": Overview(id="overview"),
            "diff": self.diff_view,
            "roles": Roles(id="roles"),
            "communication": Communication(id="communication"),
            "findings": Findings(id="findings"),
            "runtime": Runtime(id="runtime"),
            "matrix": Matrix(id="matrix"),
            "layers": Layers(id="layers"),
            "memory": Memory(id="memory"),
            "values": Values(id="values"),
            "passes": Passes(id="passes"),
        }
        self._on_text: Then = self.open
        #: What each view was last drawn for, so that coming back to it costs nothing.
        self._presented: dict[str, object] = {}

    def open(self, target: Any) -> None:
        """Lead to whatever a line is about."""
        raise NotImplementedError

    def compose(self) -> ComposeResult:
        yield from (self.header, *self.views.values(), _Hints(), self.prompt)

    def on_mount(self) -> None:
        for name in VIEWS:
            self._lines_of(name).opener = self.open
        self.action_view(self.view)

    def on_resize(self) -> None:
        self.action_view(self.view)

    def on_header_chosen(self, message: Header.Chosen) -> None:
        self.action_view(message.view)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """The prompt has the keys to itself."""
        return not self.prompt.display or action == "close_prompt"

    def action_view(self, name: str) -> None:
        workspace = self.workspace
        self.view = name
        for other, view in self.views.items():
            view.display = other == name
        state = (workspace.pair, id(workspace.program), workspace.filter if name == "diff" else None, self.app.size)
        if self._presented.get(name) != state:
            self._presented[name] = state
            self.views[name].present(workspace)
        self._give_focus()
        self.show_status(describe_selection(workspace, self.search, self.app.size.width))

    def action_step_view(self, by: int) -> None:
        self.action_view(VIEWS[(VIEWS.index(self.view) + by) % len(VIEWS)])

    def _lines_of(self, name: str) -> LineList:
        view = self.views[name]
        return view.figures if isinstance(view, Runtime) else view

    def _give_focus(self) -> None:
        self.set_focus(self.prompt if self.prompt.display else self._lines_of(self.view), scroll_visible=False)

    def show_status(self, status: str) -> None:
        self.header.show(self.view, status, len(self.workspace.comparison.checks[-1].findings))

    def say(self, message: str) -> None:
        self.app.clear_notifications()
        self.notify(printable(message), markup=False, timeout=max(3, len(message) / _LETTERS_PER_SECOND))

    def ask(self, document: Document, then: Then | None = None, is_about_op: bool = False) -> None:
        def answer(target: Any) -> None:
            if target is not None:
                (then or self.open)(target)

        self.app.push_screen(Sheet(document, is_about_op), answer)

    def ask_for_text(self, then: Then) -> None:
        self._on_text, self.prompt.value, self.prompt.display = then, "", True
        self._give_focus()

    def action_close_prompt(self) -> None:
        self.prompt.display = False
        self._give_focus()

    def on_input_submitted(self, message: Input.Submitted) -> None:
        self.action_close_prompt()
        self._on_text(message.value)

    def action_help(self) -> None:
        self.ask(sheets.key_help())

    def action_switch_theme(self) -> None:
        self.app.action_toggle_dark()

    def action_quit(self) -> None:
        self.app.exit()
