"""A lane for each rank, with its collectives and syncs in order."""

from progdiff.checks.findings import CheckResult
from progdiff.report import lanes, program_report, stats
from progdiff.report.document import Document, Line, line
from progdiff_tui.views.report_view import ReportView
from progdiff_tui.workspace import Workspace


class Communication(ReportView):
    def __init__(self, id: str) -> None:
        super().__init__(id)
        #: The lanes last drawn for each job, and what for. Most steps to another rank leave them as they are.
        self._lanes: dict[int, tuple[object, list[Line]]] = {}

    def _lane_lines(self, result: CheckResult, name: str, shown: list[lanes.Lane]) -> list[Line]:
        state = (name, shown[0].ranks, self.text_width)
        if self._lanes.get(id(result), (None,))[0] != state:
            self._lanes[id(result)] = state, lanes.lane_lines(shown, name, result, self.text_width)
        return self._lanes[id(result)][1]

    def report(self, workspace: Workspace) -> Document:
        shown, sides = workspace.program.program, workspace.sides()
        document = Document(f"Communication in the {shown.name} program")
        traffic = [program_report.traffic_of(*side) for side in sides]
        if any(traffic):
            document.add("", program_report.communication_table(traffic, stats.short_names([job for job, _ in sides])))
        for result in reversed(workspace.comparison.checks):
            every = lanes.lanes_of(result.job, shown.name)
            room = max(self.text_width // lanes.MIN_LANE_WIDTH, 1)
            first = min(
                next((at for at, lane in enumerate(every) if shown.rank in lane.ranks), 0), max(len(every) - room, 0)
            )
            document.heading(
                result.job.name + (f": {room} of {len(every)} lanes, < > for others" if len(every) > room else "")
            )
            if any(lane.ops for lane in every):
                document.add("", *self._lane_lines(result, shown.name, every[first : first + room]))
            else:
                document.add("", line(("No rank communicates.", "warning" if len(result.job.ranks) > 1 else "dim")))
        return document
