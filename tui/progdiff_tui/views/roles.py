"""Ops by role and type on each side, with the differences."""

from collections import Counter

from progdiff.diff.fold import Filter
from progdiff.ir.inventory import role_counts
from progdiff.ir.program import ROLE_NAMES
from progdiff.report import stats
from progdiff.report.document import Document, Span, Table
from progdiff.report.words import ROLE_SYMBOLS
from progdiff_tui.views.report_view import ReportView
from progdiff_tui.workspace import Workspace


def _cells(label: Span, numbers: list[int]) -> list[str | Span]:
    change = numbers[-1] - numbers[0]
    difference = [(f"{change:+,}", "added" if change > 0 else "removed") if change else ("=", "dim")] * (
        len(numbers) > 1
    )
    return [label, *(f"{number:,}" for number in numbers), *difference]


class Roles(ReportView):
    def report(self, workspace: Workspace) -> Document:
        sides = workspace.sides()
        table = Table(["", *stats.short_names([job for job, _ in sides]), *["difference"] * (len(sides) > 1)], [])
        for role in ROLE_NAMES:
            counts = [role_counts(program).get(role, Counter()) for _, program in sides]
            if any(counts):
                table.rows.append(_cells((f"{ROLE_SYMBOLS[role]} {role}", role), [found.total() for found in counts]))
                table.targets.append(Filter(roles=[role]))
            for name in sorted(
                counts[0] | counts[-1],
                key=lambda name: (-abs(counts[-1][name] - counts[0][name]), -counts[-1][name], name),
            ):
                table.rows.append(_cells((f"    {name}", ""), [found[name] for found in counts]))
                table.targets.append(Filter(roles=[role], types=[name]))
        document = Document("Ops by role and type")
        document.add("", table)
        return document
