"""A list with a cursor that draws only the lines on screen. Every view is one."""

from typing import Any

from rich.segment import Segment
from rich.style import Style
from textual import events
from textual.geometry import Region, Size
from textual.message import Message
from textual.strip import Strip
from textual.widget import Widget

from progdiff.report.as_text import layout
from progdiff.report.document import Document, Line, Span, printable
from progdiff_tui import keys, palette


class LineList(Widget, can_focus=True):
    DEFAULT_CSS = "LineList { height: 1fr; background: $background; }"
    BINDINGS = [*keys.bindings(keys.MOVING)]
    #: Lines kept in view beyond the cursor.
    SCROLL_MARGIN = 2

    class Opened(Message):
        def __init__(self, target: Any) -> None:
            super().__init__()
            self.target = target

    def __init__(self, id: str | None = None) -> None:
        super().__init__(id=id)
        self.cursor = self.count = self.top = self.offset_x = 0
        self.is_dark, self.plain, self.area = True, Style(), Size()

    def render_lines(self, crop: Region) -> list[Strip]:
        # Looked up once a frame, since each lookup walks the widget tree.
        self.is_dark, self.plain, self.area = self.app.current_theme.dark, self.rich_style, self.size
        return super().render_lines(crop)

    def set_count(self, count: int) -> None:
        self.count = count
        self.move_to(self.cursor)

    def get_content_height(self, container: Size, viewport: Size, width: int) -> int:
        return self.count

    def edge(self, y: int) -> Strip:
        """The rightmost cell of a line: a scroll bar."""
        height = self.area.height
        is_thumb = (
            self.count > height
            and self.top * height // self.count <= y <= (self.top + height - 1) * height // self.count
        )
        return self.strip([("▐" if is_thumb else " ", "dim")], 1, self.plain)

    def draw(self, index: int, width: int, base: Style) -> Strip:
        raise NotImplementedError

    def target(self) -> Any:
        raise NotImplementedError

    def strip(self, spans: list[Span], width: int, base: Style, shift: int = 0) -> Strip:
        whole = Strip(
            [Segment(printable(text), base + palette.text_style(style, self.is_dark)) for text, style in spans]
        )
        if whole.cell_length > shift + width > 0:
            return Strip.join([whole.crop(shift, shift + width - 1), Strip([Segment("…", base)])])
        return whole.crop_extend(shift, shift + width, base)

    def render_line(self, y: int) -> Strip:
        index, width = y + self.top, self.area.width
        if index >= self.count:
            return Strip.blank(width, self.plain)
        # The cursor has a symbol as well as a colour, for NO_COLOR.
        is_current = index == self.cursor
        base = self.plain + palette.tint("cursor", self.is_dark) if is_current else self.plain
        return Strip.join(
            [Strip([Segment("▸" if is_current else " ", base)]), self.draw(index, width - 2, base), self.edge(y)]
        )

    def move_to(self, index: int, centre: bool = False) -> None:
        previous, self.cursor = self.cursor, max(0, min(index, self.count - 1))
        # A view that has just been switched to has no size yet.
        height = self.size.height or max(self.app.size.height - 3, 1)
        margin = min(self.SCROLL_MARGIN, (height - 1) // 2)
        top = min(max(self.top, self.cursor + margin - height + 1), self.cursor - margin)
        top = max(min(self.cursor - height // 3 if centre and top != self.top else top, self.count - height), 0)
        if top != self.top:
            self.top = top
            self.refresh()
        else:
            self.refresh(*(Region(0, line - top, self.size.width, 1) for line in (previous, self.cursor)))

    def on_resize(self) -> None:
        self.move_to(self.cursor)

    def _on_focus(self, event: events.Focus) -> None:
        """A list looks the same with focus and without, so Textual need not style and draw it again."""
        event.prevent_default()
        self.set_reactive(Widget.has_focus, True)

    def _on_blur(self, event: events.Blur) -> None:
        event.prevent_default()
        self.set_reactive(Widget.has_focus, False)

    def _scroll_by(self, lines: int) -> None:
        self.top = max(min(self.top + lines, self.count - self.size.height), 0)
        self.move_to(self.cursor + lines)
        self.refresh()

    def on_mouse_scroll_down(self) -> None:
        self._scroll_by(3)

    def on_mouse_scroll_up(self) -> None:
        self._scroll_by(-3)

    def action_move(self, by: int) -> None:
        self.move_to(self.cursor + by)

    def action_page(self, by: int) -> None:
        self._scroll_by(by * max(self.size.height - 2, 1))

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
        if offset is not None and (index := offset.y + self.top) < self.count:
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
            self.move_to(
                next(
                    (at for at, found in enumerate(self.lines[: self.size.height or 12]) if found.target is not None), 0
                )
            )
        self.refresh(layout=self.styles.height is not None and self.styles.height.is_auto)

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
