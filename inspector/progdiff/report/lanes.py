"""Each rank's collectives and syncs in order, side by side, with faults where they happen."""

from dataclasses import dataclass, replace
from itertools import groupby

from rich.cells import set_cell_size

from progdiff.analysis.communicators import Communicators
from progdiff.analysis.ranks import Place
from progdiff.checks.findings import CheckResult, Finding, rank_list
from progdiff.ir import operands
from progdiff.ir.flow import flow_of
from progdiff.ir.job import Job
from progdiff.ir.kinds import COMMUNICATION, SYNCS, TRANSFERS, Kind
from progdiff.ir.program import Op, Program, derived
from progdiff.ir.traffic import Message, messages_of
from progdiff.report import words
from progdiff.report.document import DeferredLine, Line, Span, cell_count, line, padded

MIN_LANE_WIDTH, _SHORTEST_FOLD = 36, 4


@dataclass
class Lane:
    ops: list[Op]
    cells: list[Span]
    bytes: list[int]
    #: The row of the op at each block and index.
    row_of: dict[tuple[int, int], int]
    #: Equal for lanes that communicate alike.
    pattern: str
    ranks: list[int]


def partner(communicators: Communicators, rank: int, op: Op) -> str:
    """A transfer's peer or a collective's root. Dumps count them within the ring, and people within the job."""
    word = {Kind.SEND: "to", Kind.RECV: "from", Kind.BROADCAST: "from", Kind.REDUCE: "to"}.get(op.kind)
    place = operands.peer_of(op) if op.kind in TRANSFERS else operands.root_of(op)
    if word is None or place is None:
        return ""
    found = communicators.of(rank, operands.ring_of(op))
    member = found.members[place] if found and 0 <= place < len(found.members) else None
    return f"{word} place {place} of its ring" if member is None else f"{word} rank {member}"


def _cell(op: Op, message: Message | None) -> Span:
    if op.kind is Kind.SYNC_COMPUTE:
        return f"      {op.kind.value}", "dim"
    ring = f"r{operands.ring_of(op):<4} "
    if message is None:
        return f"{ring}{op.kind.value}", "dim"
    return f"{ring}{op.kind.value} {words.size(message.bytes)} {message.tensor}", op.phase


@derived
def _lane_of(program: Program) -> Lane:
    flow, messages = flow_of(program), {found.op: found for found in messages_of(program)}
    ops = [flow.ops[at] for at in flow.of_kind(*COMMUNICATION, *SYNCS)]
    cells = [_cell(op, messages.get(op)) for op in ops]
    pattern = repr(
        [(cell, op.type, op.block, operands.root_of(op), operands.peer_of(op)) for op, cell in zip(ops, cells)]
    )
    sizes = [(messages[op].bytes or 0) if op in messages else 0 for op in ops]
    return Lane(ops, cells, sizes, {(op.block, op.index): row for row, op in enumerate(ops)}, pattern, [])


def lanes_of(job: Job, name: str) -> list[Lane]:
    """Ranks that communicate alike share a lane."""
    lanes: dict[str, Lane] = {}
    for rank, program in job.named(name).items():
        lane = _lane_of(program)
        lanes.setdefault(lane.pattern, replace(lane, ranks=[])).ranks.append(rank)
    return list(lanes.values())


def _title(lane: Lane) -> str:
    return rank_list(lane.ranks) + f", as on rank {lane.ranks[0]}" * bool(lane.ranks[1:])


def _fit(span: Span, width: int) -> Span:
    return padded(set_cell_size(span[0], width - 1) + "…" if cell_count(span[0]) > width else span[0], width), span[1]


def _faults_by_row(lanes: list[Lane], name: str, findings: list[Finding]) -> dict[int, list[list[Finding]]]:
    """For each row that has a fault, the findings in each lane."""
    column_of = {lane.ranks[0]: column for column, lane in enumerate(lanes)}
    faults: dict[int, list[list[Finding]]] = {}
    for finding in findings:
        for place in finding.places:
            if place.program == name and (column := column_of.get(place.rank)) is not None:
                row = lanes[column].row_of.get((place.op.block, place.op.index))
                if row is not None:
                    faults.setdefault(row, [[] for _ in lanes])[column].append(finding)
    return faults


def _likeness(lanes: list[Lane], row: int) -> list[object]:
    ops = (lane.ops[row] if row < len(lane.ops) else None for lane in lanes)
    return [op and (op.kind, op.phase, operands.ring_of(op), operands.peer_of(op)) for op in ops]


def _folded(lanes: list[Lane], name: str, rows: list[int], width: int) -> Line:
    spans: list[Span] = []
    for lane in lanes:
        cell: Span = "", ""
        if rows[0] < len(lane.ops):
            op, total = lane.ops[rows[0]], sum(lane.bytes[row] for row in rows)
            told = (
                f"r{operands.ring_of(op):<4} {len(rows):,} × {op.kind.value}"
                + f", {words.size(total)} in all" * bool(total)
            )
            cell = told, lane.cells[rows[0]][1]
        spans += [("│ ", "dim"), _fit(cell, width)]
    first = next(lane for lane in lanes if rows[0] < len(lane.ops))
    return line(*spans, target=Place(first.ranks[0], name, first.ops[rows[0]]), hang=None)


def lane_lines(lanes: list[Lane], name: str, result: CheckResult, width: int) -> list[Line]:
    lane_width = max(width // max(len(lanes), 1) - 2, 8)
    faults = _faults_by_row(lanes, name, result.findings)

    def write(row: int) -> Line:
        found = faults.get(row) or [[] for _ in lanes]
        spans: list[Span] = []
        for lane, own in zip(lanes, found):
            text, style = lane.cells[row] if row < len(lane.ops) else ("", "")
            if text and (other := partner(result.communicators, lane.ranks[0], lane.ops[row])):
                text = text.replace(lane.ops[row].kind.value, f"{lane.ops[row].kind.value} {other}", 1)
            spans += [
                ("✗ ", own[0].severity) if own else ("│ ", "dim"),
                _fit((text, own[0].severity if own else style), lane_width),
            ]
        lane, _ = max(zip(lanes, found), key=lambda item: (bool(item[1]), row < len(item[0].ops)))
        return line(*spans, target=Place(lane.ranks[0], name, lane.ops[row]), hang=None)

    titles = (span for lane in lanes for span in (("│ ", "dim"), _fit((_title(lane), "title"), lane_width)))
    lines = [line(*titles, hang=None)]
    told: set[int] = set()
    rows = range(max((len(lane.ops) for lane in lanes), default=0))
    runs = [list(run) for _, run in groupby(rows, lambda row: row if row in faults else _likeness(lanes, row))]
    for run in (part for own in runs for part in ([own] if len(own) >= _SHORTEST_FOLD else ([row] for row in own))):
        row = run[0]
        lines.append(DeferredLine(write, row) if len(run) == 1 else _folded(lanes, name, run, lane_width))
        if row in faults:
            for finding in (finding for own in faults[row] for finding in own if id(finding) not in told):
                told.add(id(finding))
                lines.append(line((f"╰─ {finding.what}. {finding.effect}", finding.severity), target=finding, hang=3))
    return lines
