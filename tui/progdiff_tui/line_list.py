"""A list with a cursor that draws only the lines on screen. Every view is one."""

from typing import Any

from rich.segment import Segment
from rich.style import Style
from textual import events
from textual.geometry import Size
from textual.message import Message
from textual.scroll_view import ScrollView
from textual.strip import Strip

from progdiff.report.as_text import layout
from progdiff.report.document import Document, Line, Span, printable
from progdiff_tui import keys, palette


class LineList(ScrollView, can_focus=True):
    DEFAULT_CSS = "LineList { height: 1fr; overflow-x: hidden; scrollbar-size-vertical: 1; background: $background; }"
    BINDINGS = [*keys.bindings(keys.MOVING)]
    #: Lines kept in view beyond the cursor.
    SCROLL_MARGIN = 2

    class Opened(Message):
        def __init__(self, target: Any) -> None:
            super().__init__()
            self.target = target

    def __init__(self, id: str | None = None) -> None:
        super().__init__(id=id)
        self.cursor = self.count = self.offset_x = 0

    def set_count(self, count: int) -> None:
        self.count = count
        self.virtual_size = Size(1, count)
        self.move_to(self.cursor)

    def draw(self, index: int, width: int, base: Style) -> Strip:
        raise NotImplementedError

    def target(self) -> Any:
        raise NotImplementedError

    def strip(self, spans: list[Span], width: int, base: Style, shift: int = 0) -> Strip:
        is_dark = self.app.current_theme.dark
        whole = Strip([Segment(printable(text), base + palette.text_style(style, is_dark)) for text, style in spans])
        if whole.cell_length > shift + width > 0:
            return Strip.join([whole.crop(shift, shift + width - 1), Strip([Segment("…", base)])])
        return whole.crop_extend(shift, shift + width, base)

    def render_line(self, y: int) -> Strip:
        index, width = y + self.scroll_offset.y, self.scrollable_content_region.width
        if index >= self.count:
            return Strip.blank(width, self.rich_style)
        # The cursor has a symbol as well as a colour, for NO_COLOR.
        is_current = index == self.cursor
        base = self.rich_style + palette.tint("cursor", self.app.current_theme.dark) if is_current else self.rich_style
        return Strip.join([Strip([Segment("▸" if is_current else " ", base)]), self.draw(index, width - 1, base)])

    def move_to(self, index: int, centre: bool = False) -> None:
        previous, self.cursor = self.cursor, max(0, min(index, self.count - 1))
        height, top = self.scrollable_content_region.height, self.scroll_offset.y
        margin = min(self.SCROLL_MARGIN, max(height - 1, 0) // 2)
        wanted = min(max(top, self.cursor + margin - height + 1), self.cursor - margin)
        if centre and wanted != top:
            wanted = self.cursor - height // 3
        if height and max(wanted, 0) != top:
            self.scroll_to(y=max(wanted, 0), animate=False, immediate=True)
            self.refresh()
        else:
            self.refresh_line(previous)
            self.refresh_line(self.cursor)

    def action_move(self, by: int) -> None:
        self.move_to(self.cursor + by)

    def action_page(self, by: int) -> None:
        self.move_to(self.cursor + by * max(self.size.height - 2, 1))

    def action_edge(self, last: int) -> None:
        self.move_to(last * self.count)

    def action_shift(self, by: int) -> None:
        self.offset_x = max(self.offset_x + by, 0)
        self.refresh()

    def action_open(self) -> None:
        if self.count and (target := self.target()) is not None:
            self.post_message(self.Opened(target))

    def on_click(self, event: events.Click) -> None:
        offset = event.get_content_offset(self)
        if offset is not None and (index := offset.y + self.scroll_offset.y) < self.count:
            if index == self.cursor:
                self.action_open()
            self.move_to(index)


class DocumentList(LineList):
    """Shows a report. Lines that are about something lead to it."""

    def __init__(self, document: Document | None = None, id: str | None = None) -> None:
        super().__init__(id)
        self.document = document
        self.lines: list[Line] = []
        self._laid_out_for = 0

    def show(self, document: Document) -> None:
        self.document, self._laid_out_for = document, self.text_width
        self.lines = layout(document, self.text_width)
        self.set_count(len(self.lines))
        if self.target() is None:
            self.move_to(next((at for at, found in enumerate(self.lines[: self.size.height or 12]) if found.target is not None), 0))
        self.refresh()

    @property
    def text_width(self) -> int:
        return max((self.size.width or self.app.size.width) - 2, 20)

    def on_resize(self) -> None:
        if self.document is not None and self._laid_out_for != self.text_width:
            self.show(self.document)

    def draw(self, index: int, width: int, base: Style) -> Strip:
        return self.strip(self.lines[index].spans, width, base, self.offset_x)

    def target(self) -> Any:
        return self.lines[self.cursor].target if self.lines else None
