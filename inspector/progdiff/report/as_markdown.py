"""A Document for a pull request. Whatever came from a dump stands inside code, where it can only be text."""

import re

from progdiff.report.as_text import wrap
from progdiff.report.document import Document, Line, Table, printable

_WIDTH = 110


def _ticks(text: str, at_least: int) -> str:
    return "`" * max(at_least, *(len(run) + 1 for run in re.findall("`*", text)))


def _inline(text: str) -> str:
    if re.fullmatch(r"[A-Za-z0-9 ,.()%+=/×→–µ-]*", text) and "www." not in text:
        return text
    padding = " " * ("`" in text)
    return f"{_ticks(text, 1)}{padding}{text}{padding}{_ticks(text, 1)}"


def _table(table: Table) -> str:
    header, *rows = ([_inline(text).replace("|", "\\|") for text, _ in row] for row in table.cells())
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _fenced(lines: list[Line]) -> str:
    body = "\n".join("".join(text for text, _ in spans).rstrip() for found in lines for spans in wrap(found, _WIDTH))
    return f"{_ticks(body, 3)}text\n{body}\n{_ticks(body, 3)}"


def render(document: Document) -> str:
    blocks = [f"## {_inline(printable(document.title))}", _inline(printable(document.subtitle))]
    for section in document.sections:
        blocks.append(
            f"### {_inline(section.label)}" if section.is_heading else f"**{section.label}**" * bool(section.label)
        )
        lines: list[Line] = []
        for item in (*section.content, None):
            if isinstance(item, Line):
                lines.append(item)
            else:
                blocks += [_fenced(lines) if lines else "", _table(item) if item else ""]
                lines = []
    return "\n\n".join(filter(None, blocks)) + "\n"
