"""The tables that describe one program, alone or beside others."""

from collections.abc import Sequence

from progdiff.checks.findings import CheckResult, rank_list
from progdiff.diff.fold import Filter
from progdiff.ir import operands
from progdiff.ir.flow import flow_of
from progdiff.ir.inventory import TrafficRow, role_counts, traffic_table
from progdiff.ir.job import Job
from progdiff.ir.kinds import Kind
from progdiff.ir.names import (
    is_recomputed,
)
from progdiff.ir.program import Program, variables
from progdiff.report import check_report, cost_report, words
from progdiff.report.document import Document, Line, Span, Table, line
from progdiff.report.op_row import op_spans
from progdiff.strategies.marks import detect, marks_in

_BUFFERS_SHOWN = 6

#: Of a job with more different programs than this, only a few are described.
_MOST_GROUPS, _FEW_GROUPS = 6, 2


def live_op_count(program: Program | None) -> int:
    return sum(len(block.ops) for block in program.blocks if block.live) if program else 0


def traffic_of(job: Job, program: Program | None) -> list[TrafficRow]:
    return traffic_table(program, job.program("startup", program.rank)) if program else []


def communication_table(sides: Sequence[list[TrafficRow]], titles: Sequence[str]) -> Table:
    cells: dict[tuple[str, int | None, str], list[str]] = {}
    for at, rows in enumerate(sides):
        for row in rows:
            total = (
                ""
                if row.kind.startswith("sync")
                else ", size varies"
                if row.bytes is None
                else f", {words.size(row.bytes)}"
            )
            cells.setdefault((row.kind, row.ring, row.when), ["–"] * len(sides))[at] = f"{row.count:,}{total}"
    ordered = sorted(cells, key=lambda key: key[0].startswith("sync"))
    return Table(
        ["", "ring", "runs", *titles],
        [[kind, "" if ring is None else str(ring), when, *cells[kind, ring, when]] for kind, ring, when in ordered],
        repeats=3,
    )


def never_run(program: Program | None, whose: str = "") -> list[Line]:
    dead = [block for block in program.blocks if not block.live] if program else []
    if program is None or not dead:
        return []
    listed = " and ".join(", ".join(str(block.index) for block in part) for part in (dead[:-1], dead[-1:]) if part)
    is_leftover = any(is_recomputed(name) for block in dead for op in block.ops for name in op.output_names)
    ops = words.count(sum(len(block.ops) for block in dead), "op")
    return [
        line(
            f"block{'s' * (len(dead) > 1)} {listed}{whose} ({ops})",
            ", left over from recompute" if is_leftover else ", which no op refers to",
        )
    ]


def buffer_lines(program: Program) -> list[Line]:
    """Each fused buffer's members, size and padding."""
    flow, lines = flow_of(program), []
    for position in flow.of_kind(Kind.COALESCE):
        op = flow.ops[position]
        members, buffer = operands.result(op, "members"), next(iter(operands.result(op, "buffer")), "")
        used, whole = sum(flow.var(name).bytes or 0 for name in members), flow.var(buffer).bytes or 0
        padding = f", of which {words.size(whole - used)} padding" if whole >= used else ""
        listed = ", ".join(members[:3]) + ", …" * (len(members) > 3)
        lines.append(
            line(
                f"{buffer}: {words.count(len(members), 'member')}, {words.size(max(used, whole))}{padding}",
                (f"  {listed}", "dim"),
                target=op,
                hang=2,
            )
        )
    return lines[:_BUFFERS_SHOWN] + [line((f"and {len(lines) - _BUFFERS_SHOWN} more", "dim"))] * (
        len(lines) > _BUFFERS_SHOWN
    )


def partial_lines(*jobs: Job) -> list[Line]:
    return [
        line((f"{program.source} was read only up to {program.partial}", "warning"))
        for job in jobs
        for program in job.programs
        if program.partial
    ]


def _listing(job: Job, program: Program, keep: Filter, result: CheckResult | None) -> list[Line]:
    claims, position, lines = marks_in(job, program).claims, flow_of(program).position, []
    for block in program.blocks:
        lines.append(
            line(
                (
                    f"block {block.index}"
                    + (f", inside block {block.parent}" * (block.index > 0) if block.live else ", never run"),
                    "title",
                )
            )
        )
        for op in filter(keep.admits_op, block.ops):
            cause = next(iter(claims.get(position.get(op, -1), ())), None)
            if not keep.causes or cause in keep.causes:
                placed = "; ".join(dict.fromkeys(result.placements(program, op).values())) if result else ""
                notes = "  ".join(filter(None, (placed, cause, operands.source_line(op))))
                lines.append(
                    line(
                        (f"{f'#{op.index}':>7} ", "dim"),
                        *op_spans(op, known=variables(program)),
                        (notes and f"  # {notes}", "dim"),
                        hang=None,
                    )
                )
    return lines


def distinct_programs(job: Job) -> list[tuple[Program, list[int]]]:
    """One program for each set of ranks whose totals agree."""
    groups: dict[object, tuple[Program, list[int]]] = {}
    for at, program in enumerate(job.programs):
        content = id(program.cache) if program.name == "main" else tuple(op.type for op in program.live_ops())
        groups.setdefault(at if job.is_sequence else (program.name, content), (program, []))[1].append(program.rank)
    return sorted(
        groups.values(), key=lambda group: 0 if job.is_sequence else {"main": 0, "startup": 1}.get(group[0].name, 2)
    )


def show_document(
    job: Job, with_ops: bool = False, keep: Filter | None = None, result: CheckResult | None = None
) -> Document:
    held = words.count(len(job.programs), "program") if job.is_sequence else words.count(len(job.ranks), "rank")
    document = Document(job.name, f"{held}, {job.programs[0].format} format")
    document.add("Partial", *partial_lines(job))
    if result is not None:
        document.add("Findings", *map(check_report.headline, result.findings))
        document.add("Coverage", check_report.coverage_line(result.coverage.as_record()))
    document.add(
        "Strategies", line(", ".join(words.strategy(*found) for found in detect(job).items()) or "none", target="roles")
    )
    groups = distinct_programs(job)
    shown = groups if with_ops or job.is_sequence or len(groups) <= _MOST_GROUPS else groups[:_FEW_GROUPS]
    for at, (program, ranks) in enumerate(shown, 1):
        title = (
            f"#{at} {program.label or program.name}"
            if job.is_sequence
            else f"{program.name} program, {rank_list(ranks)}"
        )
        document.heading(f"{title}: {words.count(live_op_count(program), 'op')}")
        rows: list[list[str | Span]] = [
            [(role, role), f"{types.total():,}", words.histogram(types, 5)]
            for role, types in role_counts(program).items()
        ]
        document.add("Roles", Table(["", "ops", "mostly"], rows, ["roles"] * len(rows)))
        if any(op.role_inferred for op in program.live_ops()):
            document.sections[-1].content.append(line(("inferred from the dataflow where ops have no op_role", "dim")))
        if traffic := traffic_of(job, program):
            table = communication_table([traffic], ["ops"])
            table.targets = ["communication"] * len(table.rows)
            document.add("Communication", table)
        if program.name == "main":
            document.add("Cost", *cost_report.cost_lines([(job, program)]))
            document.add("Buffers", *buffer_lines(program))
        document.add("Never run", *never_run(program))
        if with_ops:
            document.add("", *_listing(job, program, keep or Filter(), result))
    if len(shown) < len(groups):
        document.heading(f"{len(groups) - len(shown)} more groups of ranks (--rank picks one)")
    if job.run:
        document.heading("Runtime")
        from progdiff.report import stats

        document.add("", stats.device_line([job.run]), *filter(None, [stats.runtime_table([job])]))
        document.add("By rank", *filter(None, [stats.rank_table(job)]))
        document.add("Slowest ops", *filter(None, [stats.slowest_ops(job, job.ranks[0], 5)]))
    return document
