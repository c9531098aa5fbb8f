"""The one-screen answer, findings first."""

from progdiff.report.document import Document
from progdiff_tui.views.report_view import ReportView
from progdiff_tui.workspace import Workspace


class Overview(ReportView):
    def report(self, workspace: Workspace) -> Document:
        return workspace.comparison.overview
