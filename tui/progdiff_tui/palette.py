"""The reports' style names as colours, for dark and light themes."""

from functools import cache

from rich.style import Style

_COLOURS = {
    "added ok": ("#56d364", "#16752f"),
    "removed error": ("#ff7b72", "#c21f2b"),
    "changed warning optimize": ("#e3b341", "#8a5d00"),
    "moved fused split note lr": ("#56d4dd", "#0a6e78"),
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


def _lookup(table: dict[str, tuple[str, str]], name: str, is_dark: bool) -> str | None:
    return next((colours[not is_dark] for names, colours in table.items() if name in names.split()), None)


@cache
def text_style(name: str, is_dark: bool) -> Style:
    is_bold = name in ("title", "label", "error", "mark")
    return Style(color=_lookup(_COLOURS, name, is_dark), bold=is_bold or None, underline=name == "mark" or None)


@cache
def tint(name: str, is_dark: bool) -> Style:
    return Style(bgcolor=_lookup(_TINTS, name, is_dark))
