"""What opens over a view: a report to read or choose from, the command palette's commands, and a line to type in."""

from functools import partial
from typing import Any

from textual import events
from textual.app import ComposeResult
from textual.binding import Binding
from textual.command import DiscoveryHit, Hit, Hits, Provider
from textual.containers import Container
from textual.content import Content
from textual.screen import ModalScreen
from textual.widgets import Input

from progdiff.report.document import Document
from progdiff_tui import keys
from progdiff_tui.line_list import DocumentList

_WIDEST = 140
#: The border, the cursor and the scroll bar.
_FRAME_WIDTH = 4


class _SheetLines(DocumentList):
    @property
    def text_width(self) -> int:
        return max(min(self.app.size.width * 96 // 100, _WIDEST) - _FRAME_WIDTH, 20)

    @property
    def page_height(self) -> int:
        return max(min(self.count, self.app.size.height * 92 // 100 - 2), 1)


class Sheet(ModalScreen[Any]):
    """Answers with the target of the line that is opened. If it is about an op, also with any key that acts on one."""

    DEFAULT_CSS = """
    Sheet { align: center middle; }
    Sheet > Container { border: round $primary; background: $background; }
    """
    # On the screen itself, so that keys that are typed ahead need not wait for the focus.
    BINDINGS = [
        Binding("escape,q,question_mark", "answer(None)", priority=True),
        *(Binding(key.keys, f"pass_on({at})", priority=True) for at, key in enumerate(keys.ON_OP)),
        *(Binding(key.keys, f"to_lines({at})", priority=True) for at, key in enumerate(keys.MOVING)),
    ]
    AUTO_FOCUS = ""

    def __init__(self, document: Document, is_about_op: bool = False) -> None:
        super().__init__()
        self.lines, self._is_about_op = _SheetLines(), is_about_op
        self.lines.opener, self._box = self.action_answer, Container(self.lines)
        self._box.border_subtitle = "Enter opens · Esc closes"
        self.lines.show(document)
        self._fit()

    def compose(self) -> ComposeResult:
        yield self._box

    def _fit(self) -> None:
        self._box.styles.width, self._box.styles.height = (
            self.lines.text_width + _FRAME_WIDTH,
            self.lines.page_height + 2,
        )

    def on_resize(self) -> None:
        self.lines.on_resize()
        self._fit()

    def action_answer(self, answer: Any) -> None:
        if self.is_active:
            self.dismiss(answer)

    def action_pass_on(self, index: int) -> None:
        if self._is_about_op:
            self.action_answer(keys.ON_OP[index])

    async def action_to_lines(self, index: int) -> None:
        await self.lines.run_action(keys.MOVING[index].action)

    def on_click(self, event: events.Click) -> None:
        if not self._box.region.contains_point(event.screen_offset):
            self.action_answer(None)


class Commands(Provider):
    """Every key of the main screen, for Textual's command palette."""

    _KEYS = (*keys.VIEW_KEYS, *keys.GLOBAL)

    @staticmethod
    def _entry(key: keys.Key, meaning: str | Content) -> Content:
        return Content.assemble(meaning, (f"  key {key.shown}", "dim"))

    async def discover(self) -> Hits:
        for key in self._KEYS:
            yield DiscoveryHit(self._entry(key, key.meaning), partial(self.screen.run_action, key.action))

    async def search(self, query: str) -> Hits:
        matcher = self.matcher(query)
        for key in self._KEYS:
            if score := matcher.match(key.meaning):
                run = partial(self.screen.run_action, key.action)
                yield Hit(score, self._entry(key, matcher.highlight(key.meaning)), run)


class Prompt(Input):
    DEFAULT_CSS = "Prompt { display: none; dock: bottom; layer: prompt; }"
    BINDINGS = [("escape", "screen.close_prompt")]

    def __init__(self) -> None:
        super().__init__(placeholder="Search types, variables, dtypes, attributes and source lines", compact=True)
        self.cursor_blink = False
