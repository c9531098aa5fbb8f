"""The last line: the main keys, or a message until the next key."""

from textual import events
from textual.strip import Strip

from progdiff.report.document import Span
from progdiff_tui.canvas import Canvas
from progdiff_tui.keys import Key


class Footer(Canvas):
    DEFAULT_CSS = "Footer { height: 1; dock: bottom; }"
    SURFACE = "bar"

    def __init__(self, keys: tuple[Key, ...]) -> None:
        super().__init__()
        self.hinted, self.message = [key for key in keys if key.hint], ""

    def show(self, message: str) -> None:
        if message != self.message:
            self.message = message
            self.refresh()

    @staticmethod
    def _hint(key: Key) -> list[Span]:
        return [(f" {key.shown}", "key"), (f" {key.hint} ", "")]

    def render_line(self, y: int) -> Strip:
        hints = [span for key in self.hinted for span in self._hint(key)]
        return Strip(self.fit([(f" {self.message}", "key")] if self.message else hints, self.area.width, self.plain))

    async def on_click(self, event: events.Click) -> None:
        end = 0
        for key in self.hinted:
            end += sum(len(text) for text, _ in self._hint(key))
            if event.x < end:
                await self.app.run_action(key.action, self.screen)
                return
