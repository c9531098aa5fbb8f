"""The application: it loads in the background, or watches a run, and then hands over to the browser."""

import gc
import threading
from collections.abc import Callable
from typing import Any

from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import Binding
from textual.widgets import Static

from progdiff.artifacts.either import programs_or_files
from progdiff.artifacts.result import FileDiff
from progdiff.diff.fold import Filter
from progdiff.errors import ProgdiffError
from progdiff.ir.run import RunRecord
from progdiff.report import as_text
from progdiff.report.document import Document, printable
from progdiff_tui.browser import Browser
from progdiff_tui.files_screen import FilesScreen
from progdiff_tui.live import Live
from progdiff_tui.preview import preview_of
from progdiff_tui.workspace import Inputs, Workspace

Records = list[RunRecord]
#: Carries out a run, telling the function that it is given of each event.
Run = Callable[[Callable[[str, dict[str, Any] | None], None]], Records]


class ProgdiffApp(App[None]):
    TITLE = "progdiff"
    # Dialogs are opaque, since drawing the view through one takes five times as long.
    CSS = """
    #message { height: 1fr; content-align: center middle; text-align: center; padding: 0 4; }
    Sheet, CommandPalette { background: $surface; }
    CommandPalette CommandList { max-height: 16; }
    """
    BINDINGS = [Binding("q,ctrl+c", "quit", show=False)]
    COMMANDS = set()  # the browser has its own

    def __init__(self, inputs: Inputs | None, keep: Filter | None = None) -> None:
        super().__init__()
        self.inputs, self.keep = inputs, keep or Filter()
        self.workspace: Workspace | None = None
        self.files: FileDiff | None = None
        self.error: ProgdiffError | None = None
        self._message = Static("Loading…", id="message", markup=False)
        self._early = Static(markup=False)

    def compose(self) -> ComposeResult:
        yield self._early
        yield self._message

    def on_mount(self) -> None:
        if self.inputs is not None:
            # A daemon thread, so that quitting need not wait for a large file.
            threading.Thread(target=self.load, args=(self.inputs,), daemon=True).start()

    def from_thread(self, function: Callable[..., Any], *arguments: Any) -> None:
        if self.is_running:
            self.call_later(function, *arguments)

    def tell(self, message: str) -> None:
        self.from_thread(self._message.update, printable(message))

    def _outline(self, overview: Document) -> None:
        self.from_thread(self._early.update, Text.from_ansi(as_text.render(overview, self.size.width, colour=True)))

    def load(self, inputs: Inputs, view: str = "overview") -> None:
        try:
            if preview := preview_of(inputs):
                self.from_thread(self._show, Workspace(inputs, self.keep, lambda doing: None, preview), view)
            workspace = programs_or_files(
                inputs.paths,
                lambda: Workspace(inputs, self.keep, lambda doing: self.tell(f"{doing}…"), None, self._outline),
            )
        except Exception as error:
            self.error = error if isinstance(error, ProgdiffError) else ProgdiffError(f"internal error: {error!r}")
            self.tell(f"{self.error}  (q quits)")
            self.from_thread(self._close_preview)
            return
        if isinstance(workspace, FileDiff):
            self.files = workspace
            self.from_thread(self._show_files, workspace)
            return
        gc.freeze()  # or a later collection would walk every op while a key waits
        self.workspace = workspace
        self.from_thread(self._show, workspace, "matrix" if view == "overview" and len(workspace.records) > 2 else view)

    def _close_preview(self) -> str | None:
        """The view that it was in, if there is one."""
        preview = next((screen for screen in self.screen_stack if isinstance(screen, Browser)), None)
        while preview in self.screen_stack:
            self.pop_screen()
        return preview.view if preview else None

    def _show_files(self, diff: FileDiff) -> None:
        self.push_screen(FilesScreen(diff))

    def _show(self, workspace: Workspace, view: str) -> None:
        self.push_screen(Browser(workspace, self._close_preview() or view))


class WatchingApp(ProgdiffApp):
    """Shows a run live, then opens its results."""

    def __init__(self, run: Run) -> None:
        super().__init__(None)
        self.live, self.records, self._run = Live(), Records(), run
        self.is_stopping = False
        self.thread = threading.Thread(target=self._carry_out)
        self.failure: BaseException | None = None

    def on_mount(self) -> None:
        self.push_screen(self.live)
        self.thread.start()

    def _carry_out(self) -> None:
        folders = []

        def progress(variant: str, event: dict[str, Any] | None) -> None:
            if self.is_stopping:
                raise KeyboardInterrupt
            if event is not None:
                self.from_thread(self.live.take, variant, event)
                if event["kind"] == "published" and event["has_programs"]:
                    folders.append(event["folder"])

        try:
            self.records = self._run(progress)
        except BaseException as error:
            self.failure = error
        if folders and self.failure is None:
            self.load(Inputs(folders), "runtime")
        if self.workspace is None:
            self.from_thread(self.exit)


def browse(inputs: Inputs, keep: Filter) -> int:
    """Run the TUI. The exit status is that of `progdiff diff`."""
    app = ProgdiffApp(inputs, keep)
    app.run()
    if app.error is not None:
        raise app.error
    is_same = app.files.same if app.files else app.workspace is not None and app.workspace.comparison.is_same
    return app.return_code or int(not is_same)


def watch(run: Run) -> Records:
    app = WatchingApp(run)
    try:
        app.run()
    finally:
        app.is_stopping = True
        if app.thread.is_alive():
            app.thread.join()  # it ends the ranks
    if app.failure is not None:
        raise app.failure
    return app.records
