"""Each rank's collectives and syncs in order, side by side, with faults where they happen."""

from dataclasses import dataclass
from itertools import zip_longest

from progdiff.checks.findings import Finding, Place, rank_list
from progdiff.ir import operands
from progdiff.ir.flow import flow_of
from progdiff.ir.job import Job
from progdiff.ir.kinds import COMMUNICATION, SYNCS, Kind
from progdiff.ir.program import Op, Program
from progdiff.ir.traffic import Message, messages_of
from progdiff.report import words
from progdiff.report.document import Line, Span, line

MIN_LANE_WIDTH = 36


@dataclass
class Lane:
    program: Program
    ranks: list[int]
    ops: list[Op]
    messages: dict[Op, Message]

    def cell(self, op: Op) -> Span:
        if op.kind is Kind.SYNC_COMPUTE:
            return f"      {op.kind.value}", "dim"
        ring = f"r{operands.ring_of(op):<4} "
        if op not in self.messages:
            return f"{ring}{op.kind.value}", "dim"
        message = self.messages[op]
        towards = {Kind.SEND: f" →{operands.peer_of(op)}", Kind.RECV: f" ←{operands.peer_of(op)}"}.get(op.kind, "")
        return f"{ring}{op.kind.value}{towards} {words.size(message.bytes)} {message.tensor}", op.phase


def lanes_of(job: Job, name: str) -> list[Lane]:
    """Ranks that communicate alike share a lane."""
    lanes: dict[object, Lane] = {}
    for rank, program in job.named(name).items():
        flow = flow_of(program)
        lane = Lane(
            program,
            [],
            [flow.ops[at] for at in flow.of_kind(*COMMUNICATION, *SYNCS)],
            {found.op: found for found in messages_of(program)},
        )
        key = (*((*lane.cell(op), op.type, op.block, operands.root_of(op)) for op in lane.ops),)
        lanes.setdefault(key, lane).ranks.append(rank)
    return list(lanes.values())


def _fit(span: Span, width: int) -> Span:
    text = span[0] if len(span[0]) <= width else span[0][: width - 1] + "…"
    return text.ljust(width), span[1]


def lane_lines(lanes: list[Lane], findings: list[Finding], width: int) -> list[Line]:
    lane_width = max(width // max(len(lanes), 1) - 2, 8)
    faults: dict[tuple[int, int, int], list[Finding]] = {}
    for finding in findings:
        for place in finding.places:
            if lanes and place.program == lanes[0].program.name:
                faults.setdefault((place.rank, place.op.block, place.op.index), []).append(finding)
    lines = [
        line(
            *(span for lane in lanes for span in (("│ ", "dim"), _fit((rank_list(lane.ranks), "title"), lane_width))),
            hang=None,
        )
    ]
    told: set[int] = set()
    for ops in zip_longest(*(lane.ops for lane in lanes)):
        found = [faults.get((lane.ranks[0], op.block, op.index), []) if op else [] for lane, op in zip(lanes, ops)]
        spans: list[Span] = []
        for lane, op, own in zip(lanes, ops, found):
            text, style = lane.cell(op) if op else ("", "")
            spans += [
                ("✗ ", own[0].severity) if own else ("│ ", "dim"),
                _fit((text, own[0].severity if own else style), lane_width),
            ]
        lane, op, _ = max((item for item in zip(lanes, ops, found) if item[1]), key=lambda item: bool(item[2]))
        lines.append(line(*spans, target=Place(lane.ranks[0], lane.program.name, op), hang=None))
        for finding in (finding for own in found for finding in own if id(finding) not in told):
            told.add(id(finding))
            lines.append(line((f"╰─ {finding.what}. {finding.effect}", finding.severity), target=finding, hang=3))
    return lines
