"""A Document as lines for a terminal or a pipe."""

import re
from typing import Any

import click

from progdiff.report.document import Document, Line, Span, printable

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


def wrap(given: Line, width: int) -> list[list[Span]]:
    if given.hang is None or len(given.text) <= width:
        return [given.spans]
    hang = given.hang if given.hang < width - 24 else 4
    rows: list[list[Span]] = [[]]
    used = 0
    for text, style in given.spans:
        for word in re.findall(r"\S+\s*|\s+", text):
            if used > hang and used + len(word.rstrip()) > width:
                rows[-1][-1] = (rows[-1][-1][0].rstrip(), rows[-1][-1][1])
                rows.append([(" " * hang, "")])
                used = hang
            rows[-1].append((word, style))
            used += len(word)
    return rows


def layout(document: Document, width: int) -> list[Line]:
    """Labels in the margin, and long lines wrapped. The pieces of a line keep its target."""
    title = printable(document.title)
    gap = " " * max(width - len(title) - len(document.subtitle), 2)
    heading = Line([(title, "title"), *([(gap + printable(document.subtitle), "dim")] if document.subtitle else [])])
    lines = [*map(Line, wrap(heading, width)), Line([])]
    for section in document.sections:
        if section.is_heading:
            lines += [
                *([Line([])] if lines[-1].spans else []),
                Line([(f"── {section.label} ".ljust(min(width, 60), "─"), "title")]),
            ]
        margin = MARGIN if section.label else 0
        label = section.label
        for found in section.lines():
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
