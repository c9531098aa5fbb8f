"""The base of the widgets that draw their own lines.

Their colours come from the palette, not from CSS: Textual's styling of each line costs more than drawing it.
"""

from typing import TYPE_CHECKING, Any

from rich.cells import cell_len
from rich.segment import Segment
from rich.style import Style
from textual.color import Color
from textual.filter import ANSIToTruecolor
from textual.geometry import Region, Size
from textual.reactive import Reactive
from textual.strip import Strip
from textual.widget import Widget

from progdiff.report.document import Span, printable
from progdiff_tui import palette

if TYPE_CHECKING:
    from typing_extensions import Self


class Canvas(Widget):
    ALLOW_SELECT = False
    SURFACE = "page"
    # Textual does not scroll a canvas, so a new size needs no second layout.
    virtual_size = Reactive(Size(0, 0), repaint=False)

    def __init__(self, id: str | None = None) -> None:
        self._drawn: dict[int, Strip] = {}
        super().__init__(id=id)
        #: The size that the lines are drawn for.
        self.area = Size()
        self.set_dark(self.app.current_theme.dark)

    def on_mount(self) -> None:
        self.app.theme_changed_signal.subscribe(self, lambda theme: self.set_dark(theme.dark), immediate=True)

    def set_dark(self, is_dark: bool) -> None:
        self.is_dark, self.plain = is_dark, palette.surface(self.SURFACE, is_dark)
        self.refresh()

    def refresh(self, *regions: Region, **options: Any) -> "Self":
        for y in [y for region in regions for y in region.line_range] if regions else list(self._drawn):
            self._drawn.pop(y, None)
        return super().refresh(*regions, **options)

    def render_lines(self, crop: Region) -> list[Strip]:
        if (size := self.size) != self.area:
            self.area, self._drawn = size, {}
        if missing := [y for y in crop.line_range if y not in self._drawn]:
            # These carry out NO_COLOR. The palette has no ANSI colours to convert.
            filters = [found for found in self.get_line_filters() if not isinstance(found, ANSIToTruecolor)]
            background = Color.from_rich_color(self.plain.bgcolor)
            for y in missing:
                self._drawn[y] = self.render_line(y)
                for found in filters:
                    self._drawn[y] = self._drawn[y].apply_filter(found, background)
        return [self._drawn[y].crop(*crop.column_span) for y in crop.line_range]

    def fit(self, spans: list[Span], width: int, base: Style, shift: int = 0) -> list[Segment]:
        """Exactly `width` cells, after the first `shift`. An ellipsis ends a line that is cut off."""
        if width <= 0:
            return []
        whole = "".join([text for text, _ in spans])
        if not whole.isprintable():
            spans = [(printable(text), style) for text, style in spans]
            whole = "".join([text for text, _ in spans])
        styles, length = palette.styles_on(base, self.is_dark), cell_len(whole)
        segments = [Segment(text, styles[style]) for text, style in spans if text]
        if shift:
            segments = list(Segment.divide(segments, [shift, length]))[1] if shift < length else []
            length = max(length - shift, 0)
        if length > width:
            return [*Segment.adjust_line_length(segments, width - 1, base), Segment("…", base)]
        return [*segments, Segment(" " * (width - length), base)] if length < width else segments
