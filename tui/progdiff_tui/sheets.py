"""What the dialogs show."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from progdiff.diff.fold import Filter
from progdiff.diff.result import Entry
from progdiff.ir.program import ROLE_NAMES, Op, Var
from progdiff.report import op_report, words
from progdiff.report.document import DeferredLine, Document, Line, Table, line
from progdiff.report.layer_tree import Layer
from progdiff.report.op_listing import marked_parts
from progdiff.report.op_row import op_spans
from progdiff_tui import keys
from progdiff_tui.views.diff import MAP_SYMBOLS
from progdiff_tui.workspace import Workspace


def choices(title: str, options: Iterable[tuple[str, Any]]) -> Document:
    document = Document(title)
    document.add("", *(line(label, target=target, hang=None) for label, target in options))
    return document


#: A dialog's frame and margins, and an op's sign and number.
_AROUND_OP = 22


def role_choices(keep: Filter) -> Document:
    options = [(name, replace(keep, roles=(name,))) for name in ROLE_NAMES[:4]]
    return choices("Role", [("any", replace(keep, roles=())), *options])


def cause_choices(keep: Filter, causes: list[str | None]) -> Document:
    options = [(name or "unknown", replace(keep, causes=(name,))) for name in causes]
    return choices("Cause", [("any", replace(keep, causes=())), *options])


def _op_choice(op: Op) -> Line:
    return line(*op_spans(op), target=op, hang=None)


def op_choices(title: str, ops: list[Op]) -> Document:
    document = Document(title)
    document.add("", *(DeferredLine(_op_choice, op) for op in ops))
    return document


def journeys(workspace: Workspace, parameter: str) -> Document:
    """One parameter's way on each side, under the name that it has there."""
    renamed = workspace.program.renamed_parameters
    names = (
        next((old for old, new in renamed.items() if new == parameter), parameter),
        renamed.get(parameter, parameter),
    )
    document = Document(parameter, "from gradient to update")
    for (job, program), name in zip(workspace.sides(), names):
        document.heading(job.name)
        document.add("", *op_report.journey(job, program, name))
    return document


def layer_ops(layer: Layer, known: Mapping[str, Var], screen_width: int) -> Document:
    def write(entry: Entry) -> Line:
        sign = (f"{words.STATUS_SYMBOLS[entry.status]} {words.op_place(entry.op):>8} ", entry.status)
        return line(
            sign, *op_spans(entry.op, marked_parts(entry), known, screen_width - _AROUND_OP), target=entry.op, hang=None
        )

    document = Document(layer.name, words.count(len(layer.entries), "op"))
    for role in ROLE_NAMES:
        if entries := [entry for entry in layer.entries if entry.op.phase == role]:
            document.heading(role)
            document.add("", *(DeferredLine(write, entry) for entry in entries))
    return document


def key_help() -> Document:
    document = Document("Keys", "Click a line twice to open it")
    table = Table(["key", "does"], [[(key.shown, "title"), key.meaning] for key in (*keys.GLOBAL, *keys.MOVING)])
    table.rows.append([("^p", "title"), "Command palette"])
    document.add("", table, line())
    document.add("Roles", line(*((f"{symbol} {name}  ", name) for name, symbol in words.ROLE_SYMBOLS.items())))
    document.add(
        "Changes",
        line(*((f"{symbol} {name}  ", name) for name, symbol in words.STATUS_SYMBOLS.items() if name != "same")),
    )
    document.add("Change map", line(*((f"{symbol} {name}  ", name) for name, symbol in MAP_SYMBOLS.items())))
    return document
