"""Curves over steps. The legend has lines of its own, so that it hides no curve."""

from rich.text import Text
from textual.app import ComposeResult
from textual.color import Color
from textual.containers import Vertical
from textual.widgets import Static
from textual_plotext import PlotextPlot

from progdiff.report.document import printable
from progdiff_tui import palette

Curves = dict[str, list[tuple[int, float]]]

#: Curves differ in marker as well as colour, so that equal ones both show.
_LOOKS = (("braille", "forward"), ("+", "added"), ("x", "removed"), ("o", "note"), ("*", "backward"))


class Chart(Vertical):
    DEFAULT_CSS = "Chart > Static { height: auto; text-align: center; }"

    def __init__(self, title: str) -> None:
        super().__init__()
        self.title, self.curves = title, Curves()
        self._legend, self._plot = Static(), PlotextPlot()

    def compose(self) -> ComposeResult:
        yield from (self._legend, self._plot)

    def on_mount(self) -> None:
        self.app.theme_changed_signal.subscribe(self, lambda theme: self.show(self.curves))

    def show(self, curves: Curves) -> None:
        self.curves, plot, legend = curves, self._plot.plt, Text(self.title, "bold")
        plot.clear_data()
        for at, (name, curve) in enumerate(curves.items()):
            marker, look = _LOOKS[at % len(_LOOKS)]
            style = palette.text_style(look, self.app.current_theme.dark)
            (plot.scatter if at else plot.plot)(
                *zip(*curve), marker=marker, color=Color.from_rich_color(style.color).rgb
            )
            legend.append(f"  {marker if marker[1:] == '' else '⠒'} {printable(name)}", style)
        if steps := [step for curve in curves.values() for step, _ in (curve[0], curve[-1])]:
            plot.xticks(list(range(min(steps), max(steps) + 1, max(max(steps) // 5, 1))))
        self._legend.update(legend)
        self._plot.refresh()
