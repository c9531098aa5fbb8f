"""The JSON documents. Keys are added, never removed or changed in meaning; docs/formats.md lists them."""

import json
from dataclasses import asdict
from math import isfinite
from typing import Any

from progdiff.checks.findings import CheckResult, Finding
from progdiff.checks.run import check
from progdiff.cost.estimate import cost_of
from progdiff.diff.result import Diff, Entry, ProgramDiff
from progdiff.ir import operands
from progdiff.ir.inventory import memory_table, role_counts
from progdiff.ir.job import Job
from progdiff.ir.program import Op, Program
from progdiff.report import values_report
from progdiff.report.program_report import live_op_count, traffic_of
from progdiff.strategies.marks import detect

SCHEMA = 1
Json = dict[str, Any]


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, float) and not isfinite(value) else value


def render(document: Json) -> str:
    try:
        return json.dumps(document, allow_nan=False) + "\n"
    except ValueError:  # JSON has no infinity, which attributes such as clip's bounds can hold
        return json.dumps(_plain(document)) + "\n"


def _totals(job: Job, program: Program) -> Json:
    return {
        "ops": live_op_count(program),
        "roles": {role: types.total() for role, types in role_counts(program).items()},
        "communication": [asdict(row) for row in traffic_of(job, program)],
        "memory": memory_table(program) if program.name == "main" else None,
        "cost": cost_of(job, program).as_record() if program.name != "startup" else None,
        "never_run": [{"block": block.index, "ops": len(block.ops)} for block in program.blocks if not block.live],
        "partial": program.partial,
    }


def _op(op: Op) -> Json:
    inputs, outputs = ({slot: list(names) for slot, names in slots.items()} for slots in (op.inputs, op.outputs))
    found = {"type": op.type, "role": op.role, "inputs": inputs, "outputs": outputs, "attrs": op.attrs}
    extras = {
        "role_inferred": op.role_inferred,
        "sub_blocks": list(op.sub_blocks),
        "source": op.callstack and operands.source_line(op),
    }
    return found | {key: value for key, value in extras.items() if value}


def show_document(job: Job, result: CheckResult | None) -> Json:
    programs = [
        {
            "rank": program.rank,
            "name": program.name,
            "format": program.format,
            "label": program.label,
            "partial": program.partial,
            "summary": _totals(job, program),
            "blocks": [
                {
                    "index": block.index,
                    "parent": block.parent,
                    "live": block.live,
                    "vars": [
                        {
                            "name": var.name,
                            "dtype": var.dtype,
                            "shape": None if var.shape is None else list(var.shape),
                            "persistable": var.persistable,
                        }
                        for var in block.vars.values()
                    ],
                    "ops": [_op(op) for op in block.ops],
                }
                for block in program.blocks
            ],
        }
        for program in job.programs
    ]
    is_partial = any(program.partial for program in job.programs)
    document = {"schema": SCHEMA, "partial": is_partial, "strategies": detect(job), "programs": programs}
    return document | _checked(result)


def _reference(op: Op) -> Json:
    return {"block": op.block, "index": op.index, "type": op.type}


def _entry(entry: Entry) -> Json:
    found: Json = {
        "status": entry.status,
        "cause": entry.cause,
        "pass": entry.made_by,
        "a": [*map(_reference, entry.a)],
        "b": [*map(_reference, entry.b)],
    }
    if entry.status != "same":
        extras = {
            "purpose": entry.purpose,
            "original": entry.original and _reference(entry.original),
            "changes": [change._asdict() for change in entry.changes],
            "source": operands.source_line(entry.op),
        }
        found |= {key: value for key, value in extras.items() if value}
    return found | ({"matcher": entry.matcher} if entry.matcher else {})


def _program_diff(diff: Diff, found: ProgramDiff) -> Json:
    sides = {"a": found.a and _totals(diff.a, found.a), "b": found.b and _totals(diff.b, found.b)}
    renames = (
        ("parameter", found.renamed_parameters),
        ("optimizer state", found.renamed_state),
        ("input", found.renamed_inputs),
    )
    return {
        "rank": found.program.rank,
        "name": found.program.name,
        "summary": {**found.counts, **sides},
        "renames": [{"a": old, "b": new, "kind": kind} for kind, names in renames for old, new in names.items()],
        "variables": [change._asdict() for change in found.var_changes],
        "not_compared": found.not_compared,
        "ops": [_entry(entry) for entry in found.entries],
    }


def diff_document(diff: Diff, result: CheckResult | None = None) -> Json:
    return {
        "schema": SCHEMA,
        "a": diff.a.name,
        "b": diff.b.name,
        "same": diff.same,
        "partial": any(program.partial for program in diff.a.programs + diff.b.programs),
        "strategies": {"a": diff.strategies_a, "b": diff.strategies_b},
        **_checked(result),
        "values": None if diff.a.run is diff.b.run else values_report.as_record(diff.values),
        "programs": [_program_diff(diff, found) for found in diff.programs],
    }


def finding_record(finding: Finding) -> Json:
    ops = [{"rank": place.rank, "program": place.program, **_reference(place.op)} for place in finding.places]
    fields = {
        name: getattr(finding, name)
        for name in ("rule", "severity", "message", "effect", "fix", "ranks", "variables", "evidence")
    }
    return fields | {"ops": ops, "pass": finding.blame and finding.blame.name}


def _checked(result: CheckResult | None) -> Json:
    return (
        {"findings": [*map(finding_record, result.findings)], "coverage": result.coverage.as_record()} if result else {}
    )


def check_document(result: CheckResult) -> Json:
    skipped = [{"reason": reason, "rules": rules} for reason, rules in result.skipped.items()]
    return {"schema": SCHEMA, **_checked(result), "skipped": skipped, "verdict": (result.job.run or {}).get("verdict")}


def document_for(result: Job | Diff | CheckResult) -> Json:
    if isinstance(result, Job):
        return show_document(result, None if result.is_sequence else check(result))
    return diff_document(result) if isinstance(result, Diff) else check_document(result)
