"""What opens over a view: a report to read or choose from, the command palette, and a line to type in.

They stay mounted and hidden. A modal screen is built, styled and blended each time, which takes 100 ms.
"""

from collections.abc import Callable
from typing import Any

from rich.segment import Segment
from textual import events
from textual.binding import Binding
from textual.color import Color
from textual.fuzzy import Matcher
from textual.strip import Strip
from textual.widgets import Input

from progdiff.report.document import Document, Table, line
from progdiff_tui import keys, palette
from progdiff_tui.line_list import DocumentList

#: Closes the dialog, and takes its answer, or None if it was cancelled.
Answer = Callable[[Any], None]

_WIDEST = 140
#: The border, the cursor and the scroll bar.
_FRAME_WIDTH = 4


class Overlay(DocumentList):
    """Answers with the target of the line that is opened."""

    DEFAULT_CSS = "Overlay { layer: dialog; display: none; }"
    BORDER = 1

    def __init__(self, answer: Answer) -> None:
        super().__init__()
        self.opener = self.answer = answer

    @property
    def text_width(self) -> int:
        return max(min(self.app.size.width * 96 // 100, _WIDEST) - _FRAME_WIDTH, 20)

    @property
    def page_height(self) -> int:
        return max(min(self.count, self.app.size.height * 92 // 100 - 2), 1)

    def start(self, document: Document) -> None:
        self.cursor = self.top = self.offset_x = 0
        self.show(document)
        self.fit_screen()

    def fit_screen(self) -> None:
        self.styles.width, self.styles.height = self.text_width + _FRAME_WIDTH, self.page_height + 2

    def render_line(self, y: int) -> Strip:
        style, inner = self.plain + palette.text_style("border", self.is_dark), self.area.width - 2
        if y == 0:
            return Strip([Segment(f"╭{'─' * inner}╮", style)])
        if y == self.area.height - 1:
            return Strip([Segment(f"╰{' Enter opens · Esc closes ─'.rjust(inner, '─')}╯", style)])
        side = Segment("│", style)
        return Strip([side, *super().render_line(y - 1), side], self.area.width)

    def action_cancel(self) -> None:
        self.answer(None)

    def on_click(self, event: events.Click) -> None:
        if not self.region.contains_point(event.screen_offset):
            event.prevent_default()
            self.answer(None)


class Sheet(Overlay):
    """If it is about an op, it also answers with any key that acts on the op."""

    BINDINGS = [
        Binding("escape,q,question_mark", "cancel", priority=True),
        *(Binding(key.keys, f"pass_on({at})", priority=True) for at, key in enumerate(keys.ON_OP)),
    ]
    is_about_op = False

    def action_pass_on(self, index: int) -> None:
        if self.is_about_op:
            self.answer(keys.ON_OP[index])


class CommandPalette(Overlay, inherit_bindings=False):
    """Answers with the key of the command that is chosen."""

    # Not priority bindings, which would overtake the letters typed before them.
    BINDINGS = [("escape", "cancel"), ("down", "move(1)"), ("up", "move(-1)"), ("enter", "open")]
    typed = ""

    def look_for(self, typed: str) -> None:
        commands = [key for key in (*keys.VIEW_KEYS, *keys.GLOBAL) if key.action != "palette"]
        if typed.strip():
            scores = {key: Matcher(typed.strip()).match(key.meaning) for key in commands}
            commands = sorted((key for key in commands if scores[key]), key=lambda key: -scores[key])
        rows = Table(["command", "key"], [[key.meaning, (f"key {key.shown}", "dim")] for key in commands], commands)
        document = Document(f"> {typed}▏", "Type to find a command")
        document.add("", rows if commands else line(("No command matches", "dim")))
        self.typed = typed
        self.start(document)

    def on_key(self, event: events.Key) -> None:
        if event.key == "backspace" or event.is_printable:
            event.stop()
            self.look_for(self.typed[:-1] if event.key == "backspace" else self.typed + (event.character or ""))


class Prompt(Input):
    DEFAULT_CSS = """
    Prompt { layer: dialog; display: none; dock: bottom; }
    Prompt > .input--cursor { background: #808080; color: white; }
    Prompt > .input--placeholder { color: #808080; }
    """
    BINDINGS = [("escape", "cancel")]

    def __init__(self, answer: Answer) -> None:
        super().__init__(placeholder="Search op types and variables", compact=True)
        self.answer, self.cursor_blink = answer, False

    def _on_hide(self, event: events.Hide) -> None:
        event.prevent_default()  # it can arrive after this is shown again, and would take the focus away

    def set_dark(self, is_dark: bool) -> None:
        bar = palette.surface("bar", is_dark)
        self.styles.color, self.styles.background = map(Color.from_rich_color, (bar.color, bar.bgcolor))

    def action_cancel(self) -> None:
        self.answer(None)

    async def action_submit(self) -> None:
        self.answer(self.value)
