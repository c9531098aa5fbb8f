"""Curves over steps, drawn by plotext."""

from rich.style import Style
from rich.text import Text
from textual.color import Color
from textual.geometry import Size
from textual.strip import Strip
from textual_plotext import Plot

from progdiff.report.document import printable
from progdiff_tui import palette
from progdiff_tui.canvas import Canvas

Curves = dict[str, list[tuple[int, float]]]

#: Curves differ in marker as well as colour, so that equal ones both show.
_LOOKS = (("braille", "forward"), ("+", "added"), ("x", "removed"), ("o", "note"), ("*", "backward"))


def _ink(style: Style) -> tuple[int, int, int]:
    return Color.from_rich_color(style.color).rgb


class Chart(Canvas):
    def __init__(self, title: str) -> None:
        super().__init__()
        self.title, self.curves = title, Curves()
        self._picture: list[Text] = []
        self._drawn_for: tuple[Size, bool, Curves] | None = None

    def show(self, curves: Curves) -> None:
        self.curves = curves
        self.refresh()

    def _draw(self) -> list[Text]:
        plot = Plot()
        plot.theme("clear")
        plot._limit_size(False, False)  # type: ignore[attr-defined]
        plot.plotsize(*self.area)
        plot.title(self.title)
        for at, (name, curve) in enumerate(self.curves.items()):
            marker, style = _LOOKS[at % len(_LOOKS)]
            colour = _ink(palette.text_style(style, self.is_dark))
            (plot.scatter if at else plot.plot)(*zip(*curve), label=printable(name)[-18:], marker=marker, color=colour)
        if steps := [step for curve in self.curves.values() for step, _ in (curve[0], curve[-1])]:
            plot.xticks(list(range(min(steps), max(steps) + 1, max(max(steps) // 5, 1))))
        return list(Text.from_ansi(plot.build()).split())

    def render_line(self, y: int) -> Strip:
        if self._drawn_for != (state := (self.area, self.is_dark, self.curves)):
            self._drawn_for, self._picture = state, self._draw()
        text = self._picture[y] if y < len(self._picture) else Text()
        return Strip(text.render(self.app.console)).adjust_cell_length(self.area.width).apply_style(self.plain)
