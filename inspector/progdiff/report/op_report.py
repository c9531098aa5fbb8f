"""One op in detail, and one parameter's way from gradient to update."""

from progdiff.checks.findings import CheckResult, rank_list
from progdiff.diff.result import Diff, Entry
from progdiff.ir import operands
from progdiff.ir.flow import ENTRY, flow_of
from progdiff.ir.gradients import gradients_of
from progdiff.ir.job import Job
from progdiff.ir.kinds import COMMUNICATION, REDUCTIONS, Kind
from progdiff.ir.lineage import lineage_of
from progdiff.ir.program import Op, Program, variables
from progdiff.ir.schedule import schedules
from progdiff.report import lanes, stats, words
from progdiff.report.diff_report import blame
from progdiff.report.document import Document, Line, line
from progdiff.report.op_listing import describe_change
from progdiff.report.op_row import op_spans
from progdiff.strategies.marks import marks_in

_SHOWN = 12
_STEP_NAMES = {
    Kind.ADD: "accumulate",
    Kind.SCALE: "scale",
    Kind.CAST: "cast",
    Kind.UNSCALE: "unscale",
    Kind.MULTIPLY: "clip",
}


def _link(op: Op, *before: str) -> Line:
    return line(
        *((text, "dim") for text in before),
        (f"{words.op_place(op)} ", "dim"),
        *op_spans(op),
        target=op,
        hang=None,
    )


def producers(program: Program, op: Op) -> list[Op]:
    flow = flow_of(program)
    return [flow.ops[at] for at in dict.fromkeys(flow.suppliers(flow.position[op]))] if op in flow.position else []


def consumers(program: Program, op: Op) -> list[Op]:
    flow = flow_of(program)
    return [flow.ops[at] for at in dict.fromkeys(flow.users(flow.position[op]))] if op in flow.position else []


def original_of(program: Program, op: Op) -> Op | None:
    flow = flow_of(program)
    original = lineage_of(program).original.get(flow.position.get(op, ENTRY))
    return None if original is None else flow.ops[original]


def _tensor_lines(result: CheckResult, program: Program, op: Op, is_input: bool) -> list[Line]:
    flow, known = flow_of(program), variables(program)
    position = flow.position[op]
    values = (flow.reads if is_input else flow.writes)[position]
    slots = (flow.read_slots if is_input else flow.write_slots)[position]
    lines = []
    for slot, value in list(zip(slots, values))[:_SHOWN]:
        name = flow.name[value]
        others = [flow.producer[value]] if is_input else flow.consumers.get(value, [])
        linked = [flow.ops[at] for at in others if at != ENTRY]
        writer = flow.producer[value]
        placed = "" if writer == ENTRY else result.placements(program, flow.ops[writer]).get(name, "")
        lines.append(
            line(
                (f"{slot} ", "dim"),
                (name, "title"),
                f"  {words.tensor_type(known.get(name))}",
                (placed and f"  {placed}", "note"),
                target=next(iter(linked), None),
                hang=None,
            )
        )
        lines += [_link(other, "  ← " if is_input else "  → ") for other in linked[:4]]
    return lines + [line((f"and {len(values) - _SHOWN:,} more", "dim"))] * (len(values) > _SHOWN)


def op_document(
    result: CheckResult, program: Program, op: Op, entry: Entry | None, diff: Diff | None = None
) -> Document:
    job = result.job
    role = f"{op.phase} ({'inferred' if op.role_inferred else op.role})"
    document = Document(op.type, f"{job.name}, rank {program.rank}, block {op.block}, op {op.index}")
    claims = marks_in(job, program).claims.get(flow_of(program).position[op], {})
    facts = [line("role ", (role, op.phase))]
    if entry is not None and diff is not None:
        cause = "" if entry.status == "same" else f" {blame(diff, entry.cause)}" if entry.cause else ", cause unknown"
        facts.insert(0, line((entry.status, entry.status), cause, f": {entry.purpose}" * bool(entry.purpose)))
    if claims and not (entry and entry.purpose):
        facts.append(line("inserted by {}: {}".format(*next(iter(claims.items())))))
    if op.block:
        facts.append(line(f"runs {schedules(program, job.program('startup', program.rank))[op.block].description}"))
    if op.kind in COMMUNICATION and (found := result.communicators.of(program.rank, operands.ring_of(op))):
        partner = lanes.partner(result.communicators, program.rank, op)
        facts.append(line(f"on ring {operands.ring_of(op)}, of {rank_list(found.ranks)}", partner and f"; {partner}"))
    document.add("Op", *facts)
    if entry is not None:
        document.add(
            "Changes",
            *(
                line(text, (f"  [{change.cause}]" * bool(change.cause), "dim"), hang=2)
                for change in entry.changes
                for text in describe_change(change)
            ),
        )
        document.add(
            "Other side",
            *(_link(other) for other in (entry.a if op in entry.b else entry.b)[:_SHOWN] if other is not op),
        )
    document.add("Copy of", *map(_link, filter(None, [original_of(program, op)])))
    document.add("Inputs", *_tensor_lines(result, program, op, True))
    document.add("Outputs", *_tensor_lines(result, program, op, False))
    seconds = stats.op_seconds(job, program.rank).get(op)
    document.add(
        "Time",
        *(
            []
            if seconds is None
            else [line(f"{words.duration(seconds)} in each step, on {(job.run or {}).get('device')}")]
        ),
    )
    document.add("Source", *map(line, filter(None, [operands.source_line(op)])))
    document.add(
        "Attributes",
        *(line((f"{name} ", "dim"), words.value(given, 200), hang=2) for name, given in sorted(op.attrs.items())),
    )
    return document


def parameter_of(program: Program, op: Op) -> str | None:
    """A parameter that the op uses, or whose gradient it handles."""
    flow, gradients = flow_of(program), gradients_of(program)
    position = flow.position[op]
    read = (flow.name[lineage_of(program).root[value]] for value in flow.reads[position])
    on_route = (
        route.parameter
        for route in gradients.routes
        if position in route.steps or any(branch.source == position for branch in route.branches)
    )
    return next((name for name in read if name in gradients.parameters), None) or next(on_route, None)


def journey(job: Job, program: Program, parameter: str) -> list[Line]:
    flow, gradients = flow_of(program), gradients_of(program)
    when = schedules(program, job.program("startup", program.rank))
    stops = dict.fromkeys(gradients.computed.get(parameter, ()), "gradient")
    stops |= {at: "reduce" for at, carried in gradients.carried.items() if parameter in carried}
    for route in (route for route in gradients.routes if route.parameter == parameter):
        stops |= {
            at: "reduce" if flow.ops[at].kind in REDUCTIONS else _STEP_NAMES.get(flow.ops[at].kind, "pass on")
            for at in route.steps
        }
        stops[route.update] = "update"
        stops |= {at: "afterwards" for at in flow.writers.get(parameter, ()) if at > route.update}
    lines = [
        _link(flow.ops[at], f"{stops[at]:<11}", f"{when[flow.ops[at].block].description:<15} ") for at in sorted(stops)
    ]
    missing = [step for step in ("reduce", "update") if step not in stops.values()]
    return lines + [line((f"no {' and no '.join(missing)} on this rank", "warning"))] * bool(missing)
