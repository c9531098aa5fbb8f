"""The main screen's parts: which view is on, and which dialog is over it."""

from collections.abc import Callable
from typing import Any

from rich.cells import cell_len
from textual.app import ComposeResult
from textual.screen import Screen

from progdiff.report.document import Document
from progdiff_tui import keys, sheets
from progdiff_tui.canvas import Canvas
from progdiff_tui.dialogs import CommandPalette, Overlay, Prompt, Sheet
from progdiff_tui.footer import Footer
from progdiff_tui.header import VIEWS, Header, describe_selection
from progdiff_tui.line_list import LineList
from progdiff_tui.views.communication import Communication
from progdiff_tui.views.diff import DiffView
from progdiff_tui.views.findings import Findings
from progdiff_tui.views.matrix import Matrix
from progdiff_tui.views.overview import Overview
from progdiff_tui.views.report_view import ReportView
from progdiff_tui.views.roles import Roles
from progdiff_tui.views.runtime import Runtime
from progdiff_tui.workspace import Workspace

Then = Callable[[Any], object]


class Frame(Screen[None]):
    DEFAULT_CSS = "Frame { layers: views dialog; align: center middle; overflow: hidden; }"
    AUTO_FOCUS = ""
    BLANK = True  # nothing of it shows behind its parts

    def __init__(self, workspace: Workspace, view: str = "overview") -> None:
        super().__init__()
        self.workspace, self.view, self.search = workspace, view, ""
        self.header, self.footer, self.diff_view = Header(), Footer(keys.GLOBAL), DiffView("diff")
        self.views: dict[str, ReportView | DiffView | Runtime] = {
            "overview": Overview(id="overview"),
            "diff": self.diff_view,
            "roles": Roles(id="roles"),
            "communication": Communication(id="communication"),
            "findings": Findings(id="findings"),
            "runtime": Runtime(id="runtime"),
            "matrix": Matrix(id="matrix"),
        }
        self.sheet, self.palette, self.prompt = Sheet(self._answer), CommandPalette(self._answer), Prompt(self._answer)
        self.dialog: Overlay | Prompt | None = None
        self._then: Then = self.open
        #: What each view was last drawn for, so that coming back to it costs nothing.
        self._presented: dict[str, object] = {}

    def open(self, target: Any) -> None:
        """Lead to whatever a line is about."""
        raise NotImplementedError

    def compose(self) -> ComposeResult:
        yield from (self.header, *self.views.values(), self.footer, self.sheet, self.palette, self.prompt)

    def on_mount(self) -> None:
        self.prompt.set_dark(self.header.is_dark)
        for name in VIEWS:
            self._lines_of(name).opener = self.open
        self.action_view(self.view)

    def on_resize(self) -> None:
        self.action_view(self.view)
        if isinstance(self.dialog, Overlay):
            self.dialog.on_resize()
            self.dialog.fit_screen()

    def on_header_chosen(self, message: Header.Chosen) -> None:
        self.action_view(message.view)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """An open dialog has the keys to itself."""
        return self.dialog is None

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
        self.show_status(describe_selection(workspace, self.search))

    def action_step_view(self, by: int) -> None:
        self.action_view(VIEWS[(VIEWS.index(self.view) + by) % len(VIEWS)])

    def _lines_of(self, name: str) -> LineList:
        view = self.views[name]
        return view.figures if isinstance(view, Runtime) else view

    def _give_focus(self) -> None:
        self.set_focus(self.dialog or self._lines_of(self.view), scroll_visible=False)

    def show_status(self, status: str) -> None:
        self.header.show(self.view, status, len(self.workspace.comparison.checks[-1].findings))

    def say(self, message: str) -> None:
        if cell_len(message) < self.app.size.width and "\n" not in message:
            self.footer.show(message)
        else:
            self.ask(sheets.message(message))

    def _show_dialog(self, dialog: Overlay | Prompt | None) -> None:
        if self.dialog is not None:
            self.dialog.display = False
        self.dialog = dialog
        if dialog is not None:
            dialog.display = True
        self.app.capture_mouse(dialog if isinstance(dialog, Overlay) else None)
        self._give_focus()

    def _answer(self, answer: Any) -> None:
        self._show_dialog(None)
        if answer is not None:
            self._then(answer)

    def ask(self, document: Document, then: Then | None = None, is_about_op: bool = False) -> None:
        self._then, self.sheet.is_about_op = then or self.open, is_about_op
        self.sheet.start(document)
        self._show_dialog(self.sheet)

    def ask_for_text(self, then: Then) -> None:
        self._then, self.prompt.value = then, ""
        self._show_dialog(self.prompt)

    def action_palette(self) -> None:
        self._then = self.open
        self.palette.look_for("")
        self._show_dialog(self.palette)

    def action_help(self) -> None:
        self.ask(sheets.key_help())

    def action_switch_theme(self) -> None:
        is_dark = not self.header.is_dark
        for part in (*self.query(Canvas), self.prompt):
            part.set_dark(is_dark)

    def action_quit(self) -> None:
        self.app.exit()
