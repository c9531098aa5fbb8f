"""A list with a cursor that draws only the lines on screen. Every view is one."""

from collections.abc import Callable
from typing import Any

from rich.segment import Segment
from rich.style import Style
from textual import events
from textual.geometry import Region
from textual.strip import Strip

from progdiff.report.as_text import layout
from progdiff.report.document import Document, Line
from progdiff_tui import keys, palette
from progdiff_tui.canvas import Canvas


class LineList(Canvas, can_focus=True):
    DEFAULT_CSS = "LineList { height: 1fr; }"
    BINDINGS = [*keys.bindings(keys.MOVING)]
    FOCUS_ON_CLICK = False
    #: Lines kept in view beyond the cursor.
    SCROLL_MARGIN = 2

    def __init__(self, id: str | None = None) -> None:
        super().__init__(id=id)
        self.cursor = self.count = self.top = self.offset_x = 0
        #: Takes the target of a line that is opened. A message would arrive after keys that were typed later.
        self.opener: Callable[[Any], object] | None = None

    @property
    def page_height(self) -> int:
        # A view that has just been switched to has no size yet.
        return max(self.size.height or self.app.size.height - 3, 1)

    def set_count(self, count: int) -> None:
        self.count = count
        self.move_to(self.cursor)

    def edge(self, y: int) -> list[Segment]:
        """The rightmost cell of a line: a scroll bar."""
        height = self.area.height
        is_thumb = (
            self.count > height
            and self.top * height // self.count <= y <= (self.top + height - 1) * height // self.count
        )
        return self.fit([("▐" if is_thumb else " ", "dim")], 1, self.plain)

    def draw(self, index: int, width: int, base: Style) -> list[Segment]:
        raise NotImplementedError

    def target(self) -> Any:
        raise NotImplementedError

    def render_line(self, y: int) -> Strip:
        index, width = y + self.top, self.area.width
        if index >= self.count:
            return Strip.blank(width, self.plain)
        # The cursor has a symbol as well as a colour, for NO_COLOR.
        is_current = index == self.cursor
        base = self.plain + palette.tint("cursor", self.is_dark) if is_current else self.plain
        cursor = Segment("▸" if is_current else " ", base)
        return Strip([cursor, *self.draw(index, width - 2, base), *self.edge(y)], max(width, 2))

    def move_to(self, index: int, centre: bool = False) -> None:
        previous, self.cursor = self.cursor, max(0, min(index, self.count - 1))
        height = self.page_height
        margin = min(self.SCROLL_MARGIN, (height - 1) // 2)
        top = min(max(self.top, self.cursor + margin - height + 1), self.cursor - margin)
        top = max(min(self.cursor - height // 3 if centre and top != self.top else top, self.count - height), 0)
        if top != self.top:
            self.top = top
            self.refresh()
        elif previous != self.cursor:
            width = self.area.width or self.app.size.width
            self.refresh(*(Region(0, line - top, width, 1) for line in (previous, self.cursor)))

    def on_resize(self) -> None:
        self.move_to(self.cursor)

    def _scroll_by(self, lines: int) -> None:
        self.top = max(min(self.top + lines, self.count - self.page_height), 0)
        self.move_to(self.cursor + lines)
        self.refresh()

    def on_mouse_scroll_down(self) -> None:
        self._scroll_by(3)

    def on_mouse_scroll_up(self) -> None:
        self._scroll_by(-3)

    def action_move(self, by: int) -> None:
        self.move_to(self.cursor + by)

    def action_page(self, by: int) -> None:
        self._scroll_by(by * max(self.page_height - 2, 1))

    def action_edge(self, last: int) -> None:
        self.move_to(last * self.count)

    def action_shift(self, by: int) -> None:
        self.offset_x = max(self.offset_x + by, 0)
        self.refresh()

    def action_open(self) -> None:
        if self.opener and self.count and (target := self.target()) is not None:
            self.opener(target)

    def on_click(self, event: events.Click) -> None:
        if 0 <= event.y < self.page_height and (index := event.y + self.top) < self.count:
            if index == self.cursor:
                self.action_open()
            else:
                self.move_to(index)


class DocumentList(LineList):
    """Shows a report. Lines that are about something lead to it."""

    def __init__(self, id: str | None = None) -> None:
        super().__init__(id)
        self.document: Document | None = None
        self.lines: list[Line] = []
        self._laid_out_for = 0

    def show(self, document: Document) -> None:
        self.document, self._laid_out_for = document, self.text_width
        self.lines = layout(document, self.text_width)
        self.set_count(len(self.lines))
        if self.target() is None:
            # No farther than keeps the title in view.
            first_page = self.lines[: self.page_height - self.SCROLL_MARGIN * (self.count > self.page_height)]
            self.move_to(next((at for at, found in enumerate(first_page) if found.target is not None), 0))
        self.refresh()

    @property
    def text_width(self) -> int:
        return max((self.size.width or self.app.size.width) - 2, 20)

    def on_resize(self) -> None:
        if self.document is not None and self._laid_out_for != self.text_width:
            self.show(self.document)

    def draw(self, index: int, width: int, base: Style) -> list[Segment]:
        return self.fit(self.lines[index].spans, width, base, self.offset_x)

    def target(self) -> Any:
        return self.lines[self.cursor].target if self.lines else None
