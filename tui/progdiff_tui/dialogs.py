"""What opens over a view: a report to read or choose from, and a line to type in."""

from typing import Any

from textual.app import ComposeResult
from textual.binding import Binding
from textual.screen import ModalScreen
from textual.widgets import Input

from progdiff.report.document import Document, Table, line
from progdiff.report.words import ROLE_SYMBOLS, STATUS_SYMBOLS
from progdiff_tui import keys
from progdiff_tui.line_list import DocumentList, LineList


class Sheet(ModalScreen[Any]):
    """Ends with the target of the line that was opened, with the action of a key in `passes`, or with None."""

    DEFAULT_CSS = """
    Sheet { align: center middle; }
    Sheet > DocumentList { width: 96%; max-width: 140; height: auto; max-height: 92%; border: round $primary; }
    """
    BINDINGS = [Binding("escape,q,question_mark", "dismiss(None)", "Close")]

    def __init__(self, document: Document, passes: tuple[keys.Key, ...] = ()) -> None:
        super().__init__()
        self.document = document
        for key in passes:
            self._bindings.bind(key.keys, f"pass_on({keys.GLOBAL.index(key)})")

    def compose(self) -> ComposeResult:
        body = DocumentList(self.document)
        body.border_subtitle = "Enter opens · Esc closes"
        yield body

    def on_mount(self) -> None:
        self.query_one(DocumentList).show(self.document)

    def action_pass_on(self, index: int) -> None:
        self.dismiss(keys.GLOBAL[index])

    def on_line_list_opened(self, message: LineList.Opened) -> None:
        message.stop()
        self.dismiss(message.target)


class Prompt(ModalScreen[str | None]):
    DEFAULT_CSS = "Prompt { background: transparent; } Prompt > Input { dock: bottom; }"
    BINDINGS = [Binding("escape", "dismiss(None)", "Cancel")]

    def compose(self) -> ComposeResult:
        yield Input(placeholder="Search op types and variables")

    def on_input_submitted(self, message: Input.Submitted) -> None:
        self.dismiss(message.value)


def choices(title: str, options: list[tuple[str, Any]]) -> Sheet:
    document = Document(title)
    document.add("", *(line(label, target=target, hang=None) for label, target in options))
    return Sheet(document)


def help_sheet() -> Sheet:
    document = Document("Keys", "Ctrl+P opens the command palette; click a line twice to open it")
    document.add(
        "",
        Table(["key", "does"], [[(key.shown, "title"), key.meaning] for key in (*keys.GLOBAL, *keys.MOVING)]),
        line(),
    )
    document.add("Roles", line(*((f"{symbol} {name}  ", name) for name, symbol in ROLE_SYMBOLS.items())))
    document.add(
        "Changes", line(*((f"{symbol} {name}  ", name) for name, symbol in STATUS_SYMBOLS.items() if name != "same"))
    )
    return Sheet(document)
