"""A Document as lines for a terminal or a pipe."""

import re
from typing import Any

import click

from progdiff.report.document import Document, Line, Span, cell_count, printable

MARGIN = 15
#: The terminal's own palette, so that light and dark backgrounds both work.
_STYLES: dict[str, dict[str, Any]] = {
    **{name: {"bold": True} for name in ("title", "label")},
    **{name: {"fg": "green"} for name in ("added", "ok")},
    **{name: {"fg": "yellow"} for name in ("changed", "warning")},
    **{name: {"fg": "cyan"} for name in ("moved", "fused", "split", "note", "lr")},
    "removed": {"fg": "red"},
    "error": {"fg": "red", "bold": True},
    "dim": {"dim": True},
    "mark": {"underline": True, "bold": True},
    "forward": {"fg": "blue"},
    "backward": {"fg": "magenta"},
    "optimize": {"fg": "yellow"},
}


def _pieces(text: str, room: int) -> list[str]:
    """Its words. One that no line has room for, such as a path, is broken."""
    pieces = []
    for word in re.findall(r"\S+\s*|\s+", text):
        step = room if word.isascii() else room // 2
        is_long = cell_count(word.rstrip()) > room
        pieces += [word[at : at + step] for at in range(0, len(word), step)] if is_long else [word]
    return pieces


def wrap(given: Line, width: int) -> list[list[Span]]:
    if given.hang is None or cell_count(given.text.rstrip()) <= width:
        return [given.spans]
    hang = given.hang if given.hang < width - 24 else 4
    rows: list[list[Span]] = [[]]
    used = 0
    for text, style in given.spans:
        for word in _pieces(text, max(width - hang, 8)):
            if used > hang and used + cell_count(word.rstrip()) > width:
                rows[-1][-1] = (rows[-1][-1][0].rstrip(), rows[-1][-1][1])
                rows.append([(" " * hang, "")])
                used = hang
            rows[-1].append((word, style))
            used += cell_count(word)
    return rows


def layout(document: Document, width: int) -> list[Line]:
    """Labels in the margin, and long lines wrapped. The pieces of a line keep its target."""
    title = printable(document.title)
    gap = " " * max(width - cell_count(title) - cell_count(document.subtitle), 2)
    heading = Line([(title, "title"), *([(gap + printable(document.subtitle), "dim")] if document.subtitle else [])])
    lines = [*map(Line, wrap(heading, width)), Line([])]
    for section in document.sections:
        if section.is_heading:
            rule = min(width, 60) - cell_count(section.label) - 4
            lines += [
                *([Line([])] if lines[-1].spans else []),
                *map(Line, wrap(Line([(f"── {section.label} " + "─" * rule, "title")], hang=3), width)),
            ]
        margin = MARGIN if section.label else 0
        label = section.label
        for found in section.lines(width - margin):
            if found.hang is None and not margin:
                lines.append(found)
                continue
            for spans in wrap(found, width - margin):
                lines.append(Line([(label.ljust(margin), "label"), *spans], found.target))
                label = ""
    return lines


def render(document: Document, width: int, colour: bool) -> str:
    def styled(text: str, style: str) -> str:
        return click.style(text, **_STYLES[style]) if colour and style in _STYLES and text.strip() else text

    return (
        "\n".join("".join(styled(*span) for span in found.spans).rstrip() for found in layout(document, width)) + "\n"
    )
