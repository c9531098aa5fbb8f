"""Each side's findings, each leading to its op."""

from progdiff.report import check_report
from progdiff.report.document import Document, line
from progdiff_tui.views.report_view import ReportView
from progdiff_tui.workspace import Workspace


class Findings(ReportView):
    def report(self, workspace: Workspace) -> Document:
        document = Document("Findings")
        for result in reversed(workspace.comparison.checks):
            document.heading(f"{result.job.name}: {check_report.tally(result.findings)}")
            for finding in result.findings:
                document.add("", *check_report.finding_lines(result.job, finding), line())
            check_report.add_limits(document, result)
        return document
