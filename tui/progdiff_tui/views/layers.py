"""The model as a tree of layers."""

from progdiff.report.document import Document, line
from progdiff.report.layer_tree import Layer, layer_table
from progdiff_tui.views.report_view import ReportView
from progdiff_tui.workspace import Workspace


class Layers(ReportView):
    def __init__(self, id: str) -> None:
        super().__init__(id)
        self._root, self._title = Layer(""), ""
        self._opened: set[Layer] = set()

    def _document(self) -> Document:
        document = Document(self._title, "Enter opens a layer")
        told = "diff: ops that differ. comm: collectives. at peak: activations held. Costs are estimates"
        document.add("", layer_table(self._root, self._opened, self.text_width), line(), line((told, "dim")))
        return document

    def report(self, workspace: Workspace) -> Document:
        self._root = workspace.comparison.layers(workspace.program)
        self._title = f"Layers of {workspace.sides()[-1][0].name}"
        return self._document()

    def action_open(self) -> None:
        layer = self.target()
        if isinstance(layer, Layer) and layer.children:
            self._opened ^= {layer}
            self.show(self._document())
        else:
            super().action_open()
