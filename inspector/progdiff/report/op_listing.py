"""A diff op by op, with what changed in each."""

from progdiff.diff.attributes import describe_nested
from progdiff.diff.result import Change, Entry, ProgramDiff
from progdiff.ir import operands
from progdiff.ir.program import variables
from progdiff.report import words
from progdiff.report.document import Line, line
from progdiff.report.op_row import op_spans


def marked_parts(entry: Entry) -> frozenset[str]:
    """What to point out within a changed op."""
    wholes = {"type": "type", "role": "role", "variable": "outputs", "output": "outputs"}
    return frozenset(wholes.get(change.aspect, change.subject) for change in entry.changes)


def describe_change(change: Change) -> list[str]:
    before, after = change.before, change.after
    if (
        change.aspect == "attribute"
        and isinstance(before, (list, dict))
        and type(before) is type(after)
        and len(str(before)) > 40
    ):
        return [f"{change.subject}{detail}" for detail in describe_nested(before, after)[:8]]
    if change.aspect in ("attribute", "variable"):
        return [
            f"{'output ' * (change.aspect == 'variable')}{change.subject}: {words.value(before)} → {words.value(after)}"
        ]
    if change.aspect in ("input", "output"):
        return [f"{change.summary} ({change.subject}: {words.value(before)} → {words.value(after)})"]
    return [change.summary]


def listing(program: ProgramDiff, with_same: bool) -> list[Line]:
    lines, known = [], [variables(side) if side else {} for side in (program.a, program.b)]
    for entry in program.entries:
        if entry.status == "same" and not with_same:
            continue
        places = [",".join(map(words.op_place, ops[:2])) + ",…" * (len(ops) > 2) for ops in (entry.a, entry.b)]
        notes = [
            entry.cause,
            entry.original and f"copy of {words.op_place(entry.original)}",
            entry.status != "same" and operands.source_line(entry.op),
        ]
        told = "  ".join(str(note) for note in notes if note)
        head = [(words.STATUS_SYMBOLS[entry.status], entry.status), (f" {places[0]:>7} {places[1]:>7}  ", "dim")]
        lines.append(
            line(
                *head,
                *op_spans(entry.op, marked_parts(entry), known[bool(entry.b)]),
                (told and f"  # {told}", "dim"),
                hang=None,
            )
        )
        lines += [line(" " * 21 + text, hang=None) for change in entry.changes for text in describe_change(change)]
    return lines + [line(f"renamed {old} → {new}", hang=None) for old, new in program.renames.items()]
