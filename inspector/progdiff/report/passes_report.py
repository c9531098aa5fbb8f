"""Paddle's passes in the order in which they ran, and what each did."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from progdiff.checks.findings import CheckResult, Finding
from progdiff.errors import ProgdiffError, unknown_name
from progdiff.ir.passes import PASS_STATUSES, Delta, History
from progdiff.report import as_json, check_report, words
from progdiff.report.document import DeferredLine, Document, Line, Span, Table, line

_TYPES_SHOWN = 4
NOT_RECORDED = "has no record of passes. `progdiff run` or `capture` makes one"


def _findings_by_pass(result: CheckResult, history: History) -> dict[int | None, list[Finding]]:
    """A pass may have several turns. Those that did not run are under None."""
    by_turn: dict[int | None, list[Finding]] = {}
    for finding in (finding for finding in result.findings if finding.blame):
        turns = [at for at, name in enumerate(history.names) if finding.blame and name == finding.blame.name]
        touched = [one for place in finding.places[:1] for one, _ in history.touches(place.op)]
        own = [at for at in turns if any(history.passes[at] is one for one in touched)]
        by_turn.setdefault(next(iter(own or turns), None), []).append(finding)
    return by_turn


def summary(deltas: Sequence[Delta]) -> dict[str, int]:
    return dict.fromkeys(PASS_STATUSES, 0) | Counter(delta.status for delta in deltas)


def _commonest(deltas: Sequence[Delta]) -> str:
    counts = Counter((words.STATUS_SYMBOLS[delta.status], delta.op.type.removeprefix("pd_op.")) for delta in deltas)
    listed = [f"{sign}{name} ×{count:,}" for (sign, name), count in counts.most_common(_TYPES_SHOWN)]
    return ", ".join(listed + ["…"] * (len(counts) > _TYPES_SHOWN))


def _delta_line(delta: Delta) -> Line:
    op, before = delta.op, set(delta.before.text.split()) if delta.before else None
    spans: list[Span] = [
        (f"{word} ", "mark" if before is not None and word not in before else "") for word in op.text.split()
    ]
    moved = f"[from block {delta.before.block}] " if delta.before and delta.before.block != op.block else ""
    sign = f"{words.STATUS_SYMBOLS[delta.status]} "
    return line((sign, delta.status), (moved, "mark"), (op.type, op.phase), *spans, (op.source or "", "dim"), hang=None)


def delta_lines(deltas: Sequence[Delta]) -> list[Line]:
    return [DeferredLine(_delta_line, delta) for delta in deltas]


def chosen_turns(history: History, name: str | None) -> list[int]:
    if name is not None and name not in history.names:
        raise ProgdiffError(str(unknown_name("pass", name, history.names)))
    return [at for at, own in enumerate(history.names) if name in (None, own)]


def passes_document(result: CheckResult, history: History, rank: int, name: str | None, with_ops: bool) -> Document:
    document = Document(result.job.name, f"rank {rank}: {words.count(len(history.passes), 'pass')}")
    turns, findings = chosen_turns(history, name), _findings_by_pass(result, history)
    table = Table(["", "pass", *PASS_STATUSES, "mostly"], [])
    for at in turns:
        counts = (f"{count:,}" if count else "" for count in summary(history.deltas[at]).values())
        title: Span = history.names[at], findings[at][0].severity if at in findings else ""
        table.rows.append([str(at + 1), title, *counts, (_commonest(history.deltas[at]), "dim")])
    document.add("", table, line())
    sources = {one.name: one.source for one in reversed([history.passes[at] for at in turns]) if one.source}
    document.add("Sources", *(line(own, (f"  {source}", "dim"), hang=2) for own, source in reversed(sources.items())))
    dropped = (result.job.run or {}).get("strategies", {}).get("dropped", ())
    document.add("Dropped", *(line((own["name"], "warning"), f": {own['reason']}", hang=2) for own in dropped))
    document.add("Findings", *(check_report.headline(own) for at in (*turns, None) for own in findings.get(at, ())))
    for at in turns if with_ops or name else ():
        document.heading(f"{at + 1}. {history.names[at]}")
        document.add("", *delta_lines(history.deltas[at]))
    return document


def as_record(result: CheckResult, history: History, name: str | None, with_ops: bool) -> dict[str, Any]:
    findings, passes = _findings_by_pass(result, history), []
    for at in chosen_turns(history, name):
        one, deltas = history.passes[at], history.deltas[at]
        record = {"name": one.name, "source": one.source, "summary": summary(deltas)}
        ops = {"ops": [{"status": delta.status, **delta.op._asdict()} for delta in deltas]} if with_ops else {}
        passes.append(record | {"findings": list(map(as_json.finding_record, findings.get(at, ())))} | ops)
    dropped = (result.job.run or {}).get("strategies", {}).get("dropped", [])
    return {"passes": passes, "dropped": dropped, "findings": list(map(as_json.finding_record, findings.get(None, ())))}
