"""The base of the views that are a report on the workspace."""

from progdiff.report.document import Document
from progdiff_tui.line_list import DocumentList
from progdiff_tui.workspace import Workspace


class ReportView(DocumentList):
    def report(self, workspace: Workspace) -> Document:
        raise NotImplementedError

    def present(self, workspace: Workspace) -> None:
        self.show(self.report(workspace))
