"""One self-contained page: the summary, the plots and a foldable diff. It has no script and loads nothing."""

from collections.abc import Sequence
from functools import partial
from html import escape

from progdiff.cost.estimate import Cost, cost_of
from progdiff.diff.align import Row, align, foldable_spans
from progdiff.diff.fold import group_ranks
from progdiff.diff.result import Diff, ProgramDiff
from progdiff.ir.job import Job
from progdiff.ir.program import Op, variables
from progdiff.report import stats, values_report, words
from progdiff.report.cost_report import peak_table
from progdiff.report.diff_report import group_title
from progdiff.report.document import Document, Section, Span, Table, line, printable
from progdiff.report.memory_plot import points_of
from progdiff.report.op_listing import marked_parts
from progdiff.report.op_row import op_spans

_STYLE = """
:root { color-scheme: light dark; --line: #8884; }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1500px; margin: 2em auto; padding: 0 1.5em; }
h1 { font-size: 1.4em; margin-bottom: 0; overflow-wrap: anywhere; }
h2 { font-size: 1.1em; border-bottom: 1px solid var(--line); margin-top: 1.6em; }
section { display: grid; grid-template-columns: 9.5em minmax(0, 1fr); margin: .45em 0; }
section.wide { display: block; }
section div, .row, .diff summary { font: 13px/1.6 ui-monospace, monospace; white-space: pre-wrap; }
table { border-collapse: collapse; }
td, th { padding: .1em 1.4em .1em 0; text-align: left; vertical-align: top; border-bottom: 1px solid var(--line); }
.dim { opacity: .65; } .title, .label { font-weight: 600; }
span.added, span.ok { color: light-dark(#16752f, #56d364); }
span.removed, span.error { color: light-dark(#c21f2b, #ff7b72); } span.error { font-weight: 700; }
span.changed, span.warning, span.optimize { color: light-dark(#8a5d00, #e3b341); }
span.moved, span.fused, span.split, span.note, span.lr { color: light-dark(#0a6e78, #56d4dd); }
span.forward { color: light-dark(#0b5cc4, #79c0ff); } span.backward { color: light-dark(#7b3fd4, #d2a8ff); }
span.mark { background: #e3b34155; text-decoration: underline; }
.row { display: grid; grid-template-columns: 1fr 1.5em 1fr; }
.row > div { white-space: pre-wrap; overflow-wrap: anywhere; }
.row > div:nth-child(odd) { padding-left: 12ch; text-indent: -12ch; }
.row.added { background: #2ea04322; } .row.removed { background: #f8514922; } .row.changed { background: #e3b34118; }
.row.moved, .row.fused, .row.split { background: #56d4dd1c; }
summary { cursor: pointer; } .diff summary { opacity: .7; background: #8881; }
svg { width: 460px; max-width: 100%; margin-right: 2em; font-size: 11px; } svg text { fill: currentColor; }
svg.memory { width: 1000px; } circle { opacity: .35; } circle:hover { opacity: 1; }
:target { outline: 2px solid #2f81f7; scroll-margin-top: 30vh; }
"""
_SERIES_COLOURS = ("#2f81f7", "#e8743b", "#19a979", "#c34fd1", "#b89b00", "#e5484d")
_ROW_CELLS, _PLOT_POINTS, _TENSORS_SHOWN = 136, 160, 30
_SERIES_DASHES = ("none", "6 4", "2 3")


def _text(text: str) -> str:
    return escape(printable(text))


def _spans(spans: Sequence[Span]) -> str:
    return "".join(f'<span class="{style}">{_text(text)}</span>' if style else _text(text) for text, style in spans)


def _section(section: Section) -> str:
    if section.is_heading:
        return f"<h2>{_text(section.label)}</h2>"
    parts = []
    for item in section.content:
        if isinstance(item, Table):
            rows = ("<tr>" + "".join(f"<td>{_spans([cell])}</td>" for cell in row) + "</tr>" for row in item.cells())
            parts.append(f"<table>{''.join(rows)}</table>")
        else:
            parts.append(f"<div>{_spans(item.spans)}</div>")
    return (
        f'<section class="{"" if section.label else "wide"}"><b>{_text(section.label)}</b><div>'
        f"{''.join(parts)}</div></section>"
    )


def _anchor(side: int, op: Op) -> str:
    return f"{'ab'[side]}{op.block}-{op.index}"


def _row(program: ProgramDiff, has_anchors: bool, row: Row) -> str:
    marked, entry, sides = marked_parts(row.entry), row.entry, ["<div></div>"] * 2
    for side, (op, owner) in enumerate(((row.a, program.a), (row.b, program.b))):
        if op and owner:
            spans = [(f"{words.op_place(op):>7} ", "dim"), *op_spans(op, marked, variables(owner), _ROW_CELLS)]
            sides[side] = "<div" + f' id="{_anchor(side, op)}"' * has_anchors + f">{_spans(spans)}</div>"
    told = "; ".join(filter(None, (entry.cause, entry.purpose, *(change.summary for change in entry.changes))))
    symbol = words.STATUS_SYMBOLS[entry.status]
    cells = f"{sides[0]}<div>{symbol}</div>{sides[1]}"
    return f'<div class="row {entry.status}" title="{_text(told)}">{cells}</div>'


def _side_by_side(diff: Diff) -> str:
    parts = ["<h2>Ops, side by side</h2>"]
    for at, (program, ranks) in enumerate(group_ranks(diff)):
        rows, done, body = align(program), 0, list[str]()
        written = partial(_row, program, program is diff.programs[0])
        for span in foldable_spans(rows):
            body += map(written, rows[done : span.start])
            folded = "".join(map(written, rows[span.start : span.end]))
            body.append(f"<details><summary>{span.label}</summary>{folded}</details>")
            done = span.end
        body += map(written, rows[done:])
        title = _text(group_title(program, ranks))
        parts.append(
            f'<details{" open" * (at == 0)}><summary><b>{title}</b></summary><div class="diff">'
            f"{''.join(body)}</div></details>"
        )
    return "\n".join(parts)


def _plot(title: str, series: dict[str, list[tuple[int, float]]]) -> str:
    points = [point for found in series.values() for point in found]
    if not points:
        return ""
    first, last = min(x for x, _ in points), max(x for x, _ in points)
    low, high = min(y for _, y in points), max(y for _, y in points)
    parts = [
        f'<text x="55" y="12" font-weight="600">{title}</text><path d="M55 20V200H445" fill="none" stroke="#888"/>'
    ]
    parts += [f'<text x="50" y="{y}" text-anchor="end">{number:.4g}</text>' for y, number in ((28, high), (200, low))]
    parts.append(f'<text x="55" y="214">{first}</text><text x="445" y="214" text-anchor="end">step {last}</text>')
    for at, (name, found) in enumerate(series.items()):
        stroke = (
            f'fill="none" stroke="{_SERIES_COLOURS[at % 6]}" stroke-width="2" '
            f'stroke-dasharray="{_SERIES_DASHES[at % 3]}"'
        )
        path = " ".join(
            f"{55 + 390 * (x - first) / max(last - first, 1):.1f},{198 - 174 * (y - low) / (high - low or 1):.1f}"
            for x, y in found
        )
        parts.append(f'<polyline points="{path}" {stroke}/><path d="M55 {228 + 15 * at}h24" {stroke}/>')
        parts.append(f'<text x="85" y="{232 + 15 * at}">{_text(name)}</text>')
    return f'<svg viewBox="0 0 460 {228 + 15 * len(series)}" role="img" aria-label="{title}">{"".join(parts)}</svg>'


def _memory_plot(sides: list[tuple[str, Cost]], is_linked: bool) -> str:
    """Each point links to its op in the rows below."""
    high = max(cost.peak_bytes for _, cost in sides) or 1
    parts = ['<path d="M70 10V210H990" fill="none" stroke="#888"/><text x="70" y="226">first op</text>']
    parts.append('<text x="990" y="226" text-anchor="end">last op</text>')
    parts += [f'<text x="64" y="{y}" text-anchor="end">{words.size(size)}</text>' for y, size in ((20, high), (210, 0))]
    for side, (name, cost) in enumerate(sides):
        points, colour = points_of(cost, min(_PLOT_POINTS, len(cost.flow.ops))), _SERIES_COLOURS[side]
        places = [
            (70 + 920 * at / max(len(points) - 1, 1), 210 - 194 * point.bytes / high) for at, point in enumerate(points)
        ]
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in places)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>')
        for point, (x, y) in zip(points, places):
            told = _text(f"{words.size(point.bytes)} at {words.op_place(point.op)} {point.op.type}")
            dot = f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3" fill="{colour}"><title>{told}</title></circle>'
            parts.append(f'<a href="#{_anchor(side, point.op)}">{dot}</a>' if is_linked else dot)
        parts.append(f'<path d="M70 {240 + 15 * side}h24" stroke="{colour}" stroke-width="2"/>')
        parts.append(f'<text x="100" y="{244 + 15 * side}">{_text(name)}</text>')
    return f'<svg class="memory" viewBox="0 0 1000 268" role="img" aria-label="Live memory">{"".join(parts)}</svg>'


def _memory(jobs: Sequence[Job], diff: Diff | None) -> str:
    shown = (
        [(diff.a, diff.programs[0].a), (diff.b, diff.programs[0].b)]
        if diff
        else [(job, job.programs[0]) for job in jobs[:1] if job.programs]
    )
    names = stats.short_names([job for job, _ in shown])
    sides = [(name, cost_of(job, main)) for name, (job, main) in zip(names, shown) if main and main.name != "startup"]
    if not sides or len(sides) < len(shown) or not all(cost.flow.ops for _, cost in sides):
        return ""
    peaks = (
        f"<details><summary>The peak of {_text(name)}: {words.size(cost.peak_bytes)}</summary>"
        f"{_section(Section('', [peak_table(cost, _TENSORS_SHOWN)]))}</details>"
        for name, cost in sides
    )
    return f"<h2>Live memory over the step, estimated</h2>{_memory_plot(sides, diff is not None)}{''.join(peaks)}"


def _plots(jobs: Sequence[Job]) -> str:
    runs = {name: job.run for name, job in zip(stats.short_names(jobs), jobs) if job.run}
    plots = _plot("Loss", {name: stats.loss_curve(run) for name, run in runs.items()})
    plots += _plot("Step time in ms, without warm-up", {name: stats.time_curve(run) for name, run in runs.items()})
    return f"<h2>Plots</h2>{plots}" if plots else ""


def _values(jobs: Sequence[Job], diff: Diff | None) -> str:
    """Each run beside one card, and the two of a diff beside each other."""
    names = stats.short_names(jobs)
    shown = [(f"{name} beside one card", [job]) for name, job in zip(names, jobs)]
    if diff and diff.a.run is not diff.b.run:
        shown.insert(0, (" beside ".join(stats.short_names([diff.b, diff.a])), [diff.a, diff.b]))
    parts: list[str] = []
    for title, sides in shown:
        values = values_report.values_of(sides)
        if lines := values_report.summary_lines(values):
            step = values_report.step_to_show(values)
            table = Section("", [line(f"Gaps and tolerances in step {step}"), values_report.layer_table(values, step)])
            plot = _plot("Largest gap over its tolerance, as a power of ten", values_report.curves(values))
            parts.append(
                f"<details{'' if parts else ' open'}><summary><b>{_text(title)}</b></summary>"
                f"{_section(Section('', list(lines)))}{plot}{_section(table) if values.tensors else ''}</details>"
            )
    return f"<h2>Values</h2>{''.join(parts)}" if parts else ""


def render(
    document: Document,
    jobs: Sequence[Job] = (),
    diff: Diff | None = None,
    curves: dict[str, list[tuple[int, float]]] | None = None,
) -> str:
    head = (
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"<title>{_text(document.title)}</title><style>{_STYLE}</style>"
    )
    body = [
        f'<h1>{_text(document.title)}</h1><p class="dim">{_text(document.subtitle)}</p>',
        *map(_section, document.sections),
    ]
    body += [
        _plot("Loss", curves or {}),
        _values(jobs, diff),
        _memory(jobs, diff),
        _plots(jobs),
        _side_by_side(diff) if diff else "",
    ]
    return '<!doctype html>\n<html lang="en"><head>' + head + "</head><body>\n" + "\n".join(body) + "\n</body></html>\n"
