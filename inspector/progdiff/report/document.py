"""A report before it has a format."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

#: Text and its style: a status, a severity, a role, "title", "label", "dim", "mark", or "" for none.
Span = tuple[str, str]

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out whatever a terminal or a page would act on, such as an escape code inside a name."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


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

    def cells(self) -> list[list[Span]]:
        rows: list[list[str | Span]] = [[(title, "dim") for title in self.header], *self.rows]
        return [
            [(printable(cell), "") if isinstance(cell, str) else (printable(cell[0]), cell[1]) for cell in row]
            for row in rows
        ]

    def lines(self) -> list[Line]:
        cells = self.cells()
        widths = [max(len(text) for text, _ in column) for column in zip(*cells)][:-1]
        targets = [None, *self.targets, *[None] * len(cells)]
        return [
            Line(
                [*((text.ljust(width + 2), style) for (text, style), width in zip(row, widths)), row[-1]],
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

    def lines(self) -> list[Line]:
        return [found for item in self.content for found in (item.lines() if isinstance(item, Table) else [item])]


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
