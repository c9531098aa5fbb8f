"""The reports' style names as colours, for dark and light themes."""

from collections import defaultdict
from functools import cache

from rich.style import Style

_COLOURS = {
    "added ok": ("#56d364", "#16752f"),
    "removed error": ("#ff7b72", "#c21f2b"),
    "changed warning optimize": ("#e3b341", "#8a5d00"),
    "moved fused split note lr": ("#56d4dd", "#0a6e78"),
    "border": ("#0178d4", "#004578"),
    "key": ("#ffa62b", "#9a5700"),
    "forward": ("#79c0ff", "#0b5cc4"),
    "backward": ("#d2a8ff", "#7b3fd4"),
    "dim": ("#8b949e", "#62686f"),
}
_TINTS = {
    "added": ("#14281a", "#d3ecd8"),
    "removed": ("#331a1b", "#f3d9d9"),
    "changed": ("#2a2414", "#efe8cc"),
    "moved fused split": ("#13282b", "#d2e9ec"),
    "cursor": ("#264f78", "#b3d3f5"),
}
_TEXT = ("#e0e0e0", "#1f1f1f")
_SURFACES = {"page": ("#121212", "#e0e0e0"), "bar": ("#242f38", "#d0d0d0")}


def _lookup(table: dict[str, tuple[str, str]], name: str, is_dark: bool) -> str | None:
    return next((colours[not is_dark] for names, colours in table.items() if name in names.split()), None)


@cache
def text_style(name: str, is_dark: bool) -> Style:
    is_bold = name in ("title", "label", "error", "mark", "key")
    return Style(color=_lookup(_COLOURS, name, is_dark), bold=is_bold or None, underline=name == "mark" or None)


@cache
def styles_on(base: Style, is_dark: bool) -> dict[str, Style]:
    """Every text style over one background. Adding styles for each span would take a third of a frame."""
    names = [name for names in _COLOURS for name in names.split()] + ["title", "label", "mark"]
    return defaultdict(lambda: base, {name: base + text_style(name, is_dark) for name in names})


@cache
def tint(name: str, is_dark: bool) -> Style:
    return Style(bgcolor=_lookup(_TINTS, name, is_dark))


@cache
def surface(name: str, is_dark: bool) -> Style:
    return Style(color=_TEXT[not is_dark], bgcolor=_SURFACES[name][not is_dark])
