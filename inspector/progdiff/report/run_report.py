"""All that a run prints: its verdicts, its diffs, and how it compares with what it was held to."""

from pathlib import Path
from typing import Any

from progdiff.ir.run import RunRecord, json_safe
from progdiff.pins.compare import Held
from progdiff.pins.result import RunResult
from progdiff.report import as_json
from progdiff.report.diff_report import diff_document
from progdiff.report.document import Document, Span, line
from progdiff.report.files_report import setting_lines
from progdiff.report.variants_report import run_document, verdicts_document

_MOST_OF_A_KIND = 5
_MOST_SETTINGS = 12


def _held_document(held: Held, against: str) -> Document:
    document = Document(f"{held.variant} against {against}")
    verdict: Span = (
        ("differs", "error") if held.changes else ("cannot tell", "warning") if held.doubt else ("holds", "ok")
    )
    document.add("", line(verdict, f": {held.doubt}" if held.doubt else ""))
    for kind in dict.fromkeys(change.kind for change in held.changes):
        own = [change for change in held.changes if change.kind == kind]
        lines = [line(change.message, (f"  {change.line}" if change.line else "", "dim"), hang=2) for change in own]
        more = [line((f"and {len(own) - _MOST_OF_A_KIND:,} more", "dim"))] * (len(own) > _MOST_OF_A_KIND)
        document.add(kind.capitalize(), *lines[:_MOST_OF_A_KIND], *more)
    more = [line((f"and {len(held.settings) - _MOST_SETTINGS:,} more", "dim"))] * (len(held.settings) > _MOST_SETTINGS)
    document.add("Also changed", *setting_lines(held.settings[:_MOST_SETTINGS]), *more)
    document.add("Notes", *(line((note, "dim"), hang=2) for note in held.notes))
    return document


def documents_of(result: RunResult) -> list[Document]:
    are_many = len(result.records) > 2
    documents = [_held_document(held, result.against or "") for held in result.held]
    documents += [*[verdicts_document(result.records)] * are_many, run_document(result.records, result.jobs)]
    documents += [diff_document(diff, with_runtime=False, is_brief=are_many) for diff in result.diffs]
    if result.pinned:
        documents[-1].add("", line(), line((result.pinned, "note")))
    return documents


def as_printed(record: RunRecord) -> Any:
    """For `--format json`, where `folder` is a name inside `--out`."""
    return json_safe(record | RunRecord(folder=Path(record["folder"]).name))


def as_record(result: RunResult) -> dict[str, Any]:
    against = [
        {
            "variant": held.variant,
            "holds": None if held.doubt and not held.changes else not held.changes,
            "doubt": held.doubt,
            "notes": held.notes,
        }
        | {"changes": [own._asdict() for own in held.changes], "settings": [own._asdict() for own in held.settings]}
        for held in result.held
    ]
    runs, diffs = list(map(as_printed, result.records)), list(map(as_json.diff_document, result.diffs))
    return {"ok": result.ok, "runs": runs, "diffs": diffs} | ({"against": against} if result.against else {})
