"""The grid of combinations. Enter opens the diff that explains one."""

from dataclasses import dataclass, replace

from progdiff.ir.run import RunRecord
from progdiff.report import variants_report
from progdiff.report.document import Document, Span, Table, line
from progdiff_tui.views.report_view import ReportView
from progdiff_tui.workspace import Workspace


@dataclass(frozen=True)
class Combination:
    record: RunRecord


def _grid(records: list[RunRecord]) -> Table:
    requested = [variants_report.requested_in(record) for record in records]
    names = list(dict.fromkeys(name for found in requested for name in found))
    rows: list[list[str | Span]] = []
    for record, asked in zip(records, requested):
        applied = record.get("strategies", {}).get("applied", [])
        marks = (
            ("●", "ok") if name in applied else ("✗", "error") if name in asked else ("·", "dim") for name in names
        )
        rows.append([record["variant"], *marks])
    return Table(["combination", *names], rows, [Combination(record) for record in records], repeats=1)


class Matrix(ReportView):
    def report(self, workspace: Workspace) -> Document:
        records = workspace.records
        document = Document("Combinations", "Enter opens the diff that explains one" * bool(records))
        if not records:
            document.add(
                "", line("Open a folder that `progdiff run` or `progdiff matrix` wrote to see its variants here.")
            )
            return document
        table = variants_report.matrix_table(records)
        table.targets = [Combination(record) for record in records]
        # The reason has a line of its own, so that it is never cut, and a wrapped one breaks no column.
        rows = replace(table, header=table.header[:-1], rows=[row[:-1] for row in table.rows], repeats=1)
        if table.width <= self.text_width:
            document.add("", table)
        for part in rows.parts(self.text_width) if table.width > self.text_width else ():
            title, *lines = part.lines()
            document.add("", title)
            for found, (*_, why) in zip(lines, table.rows):
                is_told = why[0] and part.header[1] == "verdict"
                document.add("", found, *[line("  ╰ ", why, target=found.target, hang=4)] * bool(is_told))
        document.add("", line(), *variants_report.cost_note(records), line(), _grid(records))
        document.add("", line(("● applied   ✗ asked for, but not applied", "dim")))
        return document
