"""Two logs or checkpoints in words: where they first part, and what may explain it."""

from typing import Any

from progdiff.artifacts.result import CHECKPOINT, DIFFERS, LOSSES, Difference, FileDiff, Setting
from progdiff.report import words
from progdiff.report.document import Document, Line, Span, line

MOST_SHOWN = 20
_BARS, _PLOT_CELLS = "▁▂▃▄▅▆▇█", 72


def _difference_line(own: Difference) -> Line:
    name: Span = own.name, "title"
    return line(
        name,
        " ",
        (own.how if own.how[:4] != "only" else f"is {own.how}", "changed"),
        own.detail and f": {own.detail}",
        hang=2,
    )


def cut_short(lines: list[Line], is_full: bool) -> list[Line]:
    if is_full or len(lines) <= MOST_SHOWN:
        return lines
    return [*lines[:MOST_SHOWN], line((f"and {len(lines) - MOST_SHOWN:,} more (--format json lists them)", "dim"))]


def setting_lines(settings: list[Setting]) -> list[Line]:
    return [line(own.name, f": {words.value(own.a)} → {words.value(own.b)}", hang=2) for own in settings]


def _plot(curves: dict[str, list[tuple[int, float]]]) -> list[Line]:
    """Both on one scale."""
    steps, losses = zip(*(point for curve in curves.values() for point in curve))
    first, span, low, high = min(steps), max(steps) - min(steps) + 1, min(losses), max(losses)
    cells, lines = min(_PLOT_CELLS, max(map(len, curves.values()))), []
    for side, curve in curves.items():
        bars = [" "] * cells
        for step, loss in curve:
            share = (loss / 2 - low / 2) / (high / 2 - low / 2 or 1)
            bars[(step - first) * cells // span] = _BARS[round(share * (len(_BARS) - 1))]
        ends = f"  {curve[0][1]:.6g} → {curve[-1][1]:.6g}"
        lines.append(line(f"{side} ", ("".join(bars), "forward" if side == "A" else "added"), (ends, "dim"), hang=None))
    return lines


def files_document(diff: FileDiff, is_full: bool = False, with_plot: bool = True) -> Document:
    counted = words.count(diff.compared, {LOSSES: "step", CHECKPOINT: "tensor"}.get(diff.kind, "result"))
    document = Document(f"{diff.a} → {diff.b}", f"{diff.kind}s, {counted} compared")
    lines = list(map(_difference_line, diff.differences))
    if diff.same:
        document.add("", line(("No differences", "ok"), "."))
    elif diff.kind != CHECKPOINT and diff.differences[0].how == DIFFERS:
        document.add("First part", lines.pop(0))
    document.add("Differences", *cut_short(lines, is_full))
    document.add("Loss", *(_plot(diff.curves) if diff.curves and with_plot else ()))
    document.add("Arguments", *cut_short(setting_lines(diff.settings), is_full))
    document.add("Notes", *(line((note, "dim"), hang=2) for note in diff.notes))
    return document


def as_record(diff: FileDiff) -> dict[str, Any]:
    record = {"kind": diff.kind, "a": diff.a, "b": diff.b, "same": diff.same, "compared": diff.compared}
    differences, settings = [own._asdict() for own in diff.differences], [own._asdict() for own in diff.settings]
    return record | {"differences": differences, "settings": settings, "notes": diff.notes, "curves": diff.curves}
