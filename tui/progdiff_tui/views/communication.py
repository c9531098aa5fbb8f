"""A lane for each rank, with its collectives and syncs in order."""

from progdiff.report import lanes, program_report, stats
from progdiff.report.document import Document, line
from progdiff_tui.views.report_view import ReportView
from progdiff_tui.workspace import Workspace


class Communication(ReportView):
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
                document.add("", *lanes.lane_lines(every[first : first + room], result.findings, self.text_width))
            else:
                document.add("", line(("No rank communicates.", "warning" if len(result.job.ranks) > 1 else "dim")))
        return document
