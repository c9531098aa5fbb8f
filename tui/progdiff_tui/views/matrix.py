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


class Matrix(ReportView):
    def report(self, workspace: Workspace) -> Document:
        records = workspace.records
        document = Document("Combinations", "Enter opens the diff that explains one" * bool(records))
        if not records:
            document.add(
                "", line("Open a folder that `progdiff run` or `progdiff matrix` wrote to see its variants here.")
            )
            return document
        requested = [variants_report.requested_in(record) for record in records]
        names = list(dict.fromkeys(name for found in requested for name in found))
        verdicts = variants_report.matrix_table(records)
        rows: list[list[str | Span]] = []
        for record, asked, row in zip(records, requested, verdicts.rows):
            applied = record.get("strategies", {}).get("applied", [])
            rows.append(
                [
                    *(
                        ("●", "ok") if name in applied else ("✗", "error") if name in asked else ("·", "dim")
                        for name in names
                    ),
                    row[1],
                    row[0],
                    *row[2:],
                ]
            )
        header = [name.replace("gradient_merge", "gm")[:9] for name in names]
        grid = Table([*header, "verdict", "variant", "why"], rows, [Combination(record) for record in records])
        # A wrapped row would break the grid. `l` scrolls to the rest.
        document.add("", *(replace(row, hang=None) for row in grid.lines()))
        document.add("", line(), line(("● applied   ✗ asked for, but not applied", "dim")))
        return document
