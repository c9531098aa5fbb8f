"""A report before it has a format."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

#: Text and its style: a status, a severity, a role, "title", "label", "dim", "mark", or "" for none.
Span = tuple[str, str]

_UNPRINTABLE = "[\x00-\x1f\x7f-\x9f\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
#: Reports are mostly spared the import of the table of widths.
_MAYBE_NOT_ONE_CELL = re.compile("[^\x00-\u02ff\u2010-\u2027\u2190-\u22ff\u2500-\u25fc]")


def printable(text: str) -> str:
    """Spell out whatever a terminal or a page would act on, such as an escape code inside a name."""
    return text if text.isprintable() else re.sub(_UNPRINTABLE, lambda found: ascii(found[0])[1:-1], text)


def cell_count(text: str) -> int:
    """How many columns of a terminal it takes."""
    if text.isascii() or not _MAYBE_NOT_ONE_CELL.search(text):
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def padded(text: str, cells: int) -> str:
    return text + " " * (cells - cell_count(text))


@lru_cache(maxsize=4096)
def shortened(text: str, cells: int) -> str:
    """Without its middle, since names and paths differ at both ends."""
    kept = min(len(text), cells)
    result = text
    while cell_count(result) > cells and kept:
        kept -= 1
        result = f"{text[: kept // 2]}…{text[len(text) - (kept + 1) // 2 :]}"
    return result


@dataclass
class Line:
    spans: list[Span]
    #: What the line is about, for the TUI to lead to.
    target: Any = None
    #: How far a wrapped line's continuation is indented. None if it must not be wrapped.
    hang: int | None = 0

    @property
    def text(self) -> str:
        return "".join(text for text, _ in self.spans)


class DeferredLine(Line):
    """One of thousands, written only if it is looked at. It is never wrapped."""

    hang = None

    def __init__(self, write: Callable[[Any], Line], subject: Any) -> None:
        self._write, self._subject = write, subject

    @property
    def spans(self) -> list[Span]:  # type: ignore[override]
        return self._write(self._subject).spans

    @property
    def target(self) -> Any:
        return self._write(self._subject).target


def line(*parts: str | Span, target: Any = None, hang: int | None = 0) -> Line:
    spans = [(part, "") if isinstance(part, str) else part for part in parts]
    return Line([(printable(text), style) for text, style in spans if text], target, hang)


@dataclass
class Table:
    header: list[str]
    rows: list[list[str | Span]]
    targets: list[Any] = field(default_factory=list)
    #: If it is too wide, its columns are shown in several tables, each with this many of the first ones.
    repeats: int = 0

    @property
    def _widths(self) -> list[int]:
        return [max(cell_count(text) for text, _ in column) for column in zip(*self.cells())]

    @property
    def width(self) -> int:
        return sum(self._widths) + 2 * len(self.header) - 2

    def parts(self, width: int) -> list["Table"]:
        widths, groups = [size + 2 for size in self._widths], list[list[int]]()
        for column in range(self.repeats, len(widths)) if self.repeats else ():
            if not groups or sum(widths[at] for at in (*groups[-1], column)) > width + 2:
                groups.append(list(range(self.repeats)))
            groups[-1].append(column)
        return [
            Table([self.header[at] for at in group], [[row[at] for at in group] for row in self.rows], self.targets)
            for group in groups
        ] or [self]

    def cells(self) -> list[list[Span]]:
        rows: list[list[str | Span]] = [[(title, "dim") for title in self.header], *self.rows]
        return [
            [(printable(cell), "") if isinstance(cell, str) else (printable(cell[0]), cell[1]) for cell in row]
            for row in rows
        ]

    def lines(self) -> list[Line]:
        cells = self.cells()
        widths = self._widths[:-1]
        targets = [None, *self.targets, *[None] * len(cells)]
        return [
            Line(
                [*((padded(text, width + 2), style) for (text, style), width in zip(row, widths)), row[-1]],
                target,
                sum(widths) + 2 * len(widths),
            )
            for row, target in zip(cells, targets)
        ]


@dataclass
class Section:
    """A label in the margin beside its content. A heading has a label alone."""

    label: str
    content: list[Line | Table] = field(default_factory=list)
    is_heading: bool = False

    def lines(self, width: int) -> list[Line]:
        lines: list[Line] = []
        for item in self.content:
            if isinstance(item, Table):
                lines += [found for part in item.parts(width) for found in (Line([]), *part.lines())][1:]
            else:
                lines.append(item)
        return lines


@dataclass
class Document:
    title: str
    subtitle: str = ""
    sections: list[Section] = field(default_factory=list)

    def add(self, label: str, *content: Line | Table) -> None:
        if content:
            self.sections.append(Section(label, list(content)))

    def heading(self, text: str) -> None:
        self.sections.append(Section(printable(text), is_heading=True))
