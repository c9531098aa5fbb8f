"""Several variants at once: compared in one table, or judged after a run."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from progdiff.checks.findings import NOTE, CheckResult
from progdiff.diff.result import STATUSES, Diff
from progdiff.ir.inventory import MEMORY_KINDS, memory_table, role_counts
from progdiff.ir.job import Job
from progdiff.ir.program import ROLE_NAMES
from progdiff.ir.run import Equivalence, Outside, Problem, RunRecord, steps_watched
from progdiff.report import check_report, cost_report, fit_report, program_report, stats, words
from progdiff.report.document import Document, Line, Span, Table, line


def comparison_document(diffs: Sequence[Diff], checks: Sequence[CheckResult]) -> Document:
    """Each diff is of the first variant against another. The figures are for the first rank's main program."""
    jobs = [diffs[0].a, *(diff.b for diff in diffs)]
    names = stats.short_names(jobs)
    programs = [job.programs[0] for job in jobs]
    document = Document(
        f"{len(jobs)} variants, each against {names[0]}", f"{programs[0].name} program, rank {programs[0].rank}"
    )
    document.add("Partial", *program_report.partial_lines(*jobs))
    document.add(
        "Findings",
        *(
            check_report.headline(finding, name)
            for name, result in zip(names, checks)
            for finding in result.findings
            if finding.severity != NOTE
        ),
    )
    strategies = [diffs[0].strategies_a, *(diff.strategies_b for diff in diffs)]
    figures: dict[str, list[Any]] = {
        name: ["yes" * (name in found) for found in strategies] for found in strategies for name in found
    }
    figures["ops"] = [program_report.live_op_count(program) for program in programs]
    figures |= {
        f"  {role}": [sum(role_counts(program).get(role, {}).values()) for program in programs] for role in ROLE_NAMES
    }
    figures |= {status: ["", *(diff.programs[0].counts[status] for diff in diffs)] for status in STATUSES[1:]}
    figures["verified"] = [
        result.coverage.parameters and f"{result.coverage.verified:,} of {result.coverage.parameters:,}"
        for result in checks
    ]
    memory = [memory_table(program) for program in programs]
    figures |= {kind: [sizes[kind] and words.size(sizes[kind]) for sizes in memory] for kind in MEMORY_KINDS[:-1]}
    costs = cost_report.largest_records(jobs)
    figures |= dict(zip(cost_report.COLUMNS, map(list, zip(*map(cost_report.cells, costs))))) if any(costs) else {}
    rows: list[list[str | Span]] = [
        [name, *(f"{cell:,}" if cell and isinstance(cell, int) else cell or "–" for cell in cells)]
        for name, cells in figures.items()
        if any(cells)
    ]
    document.add("", Table(["", *names], rows, repeats=1), *[cost_report.basis_line(costs)] * any(costs))
    traffic = [program_report.traffic_of(job, program) for job, program in zip(jobs, programs)]
    if any(traffic):
        document.heading("Communication")
        document.add("", program_report.communication_table(traffic, names))
    stats.add_runtime(document, jobs)
    return document


def requested_in(record: RunRecord) -> list[str]:
    """Its switches and strategies. Under switches alone, the strategies are the script's own doing."""
    switches = record.get("switches", [])
    if set(record.get("variant", "").split("+")) <= {*switches, "as-written"} and "switches" in record:
        return switches
    return [*record.get("strategies", {}).get("requested", ()), *switches]


def verdict_span(record: RunRecord) -> Span:
    verdict = str(record.get("verdict", "ok"))
    if verdict == "ok" and (record.get("status") in ("built", "built, not run") or not record.get("device")):
        return "ok (shapes only)" if record.get("shapes_only") else "ok (built, not run)", "ok"
    return verdict + " (emulated)" * bool(record.get("emulated")), stats.VERDICT_STYLES.get(verdict, "error")


def _first_few(names: list[str], total: int) -> str:
    return ", ".join(names[:3]) + (f" and {total - 3:,} more" if total > 3 else "")


def _written_lines(record: RunRecord) -> Iterator[str]:
    if (written := record.get("written")) is None:
        return
    if written["count"]:
        yield (
            f"the script wrote {_first_few(written['paths'], written['count'])} ({words.size(written['bytes'])}): see "
            f"{record.get('folder', record['variant'])}/files. Your own files are unchanged"
        )
    if withheld := written.get("withheld"):
        yield f"left out of the job folder, for the secrets in them: {_first_few(withheld, len(withheld))}"
    if removed := written["removed"]:
        yield f"the script removed {_first_few(removed, len(removed))}, in its own view only"
    if denied := written["denied"]:
        yield f"denied, to keep your files as they are: {_first_few(denied, len(denied))}. --in-place allows that"


def _outside_lines(outside: Outside) -> Iterator[str]:
    if answered := outside["answered"]:
        yield f"answered here, and not sent: {_first_few(answered, len(answered))}. --network sends them"
    if denied := outside["denied"]:
        yield f"denied, as it could change a server: {_first_few(denied, len(denied))}. --network allows that"
    if signals := outside["signals"]:
        yield f"not sent, as it would leave the run: {_first_few(signals, len(signals))}"


def _given_line(compared: Equivalence) -> str | None:
    if "given" not in compared:
        return None
    left = f". Not covered: {'; '.join(compared['not_covered'])}" if compared["not_covered"] else ""
    return f"was given {', '.join(compared['given']) or 'nothing'}{left}"


def _data_line(batches: list[list[int]]) -> str:
    if len(batches) == 1:
        return "all ranks work on one batch"
    if len(batches[0]) == 1:
        return f"each of the {len(batches)} ranks takes a batch of its own"
    shown = " | ".join(", ".join(map(str, ranks)) for ranks in batches[:4]) + (" | …" if batches[4:] else "")
    return f"{len(batches)} different batches, each shared by {len(batches[0])} ranks ({shown})"


def _verdict_lines(record: RunRecord) -> list[Line]:
    strategies = record["strategies"]
    lines = [
        line(
            (record["variant"], "title"),
            "  ",
            verdict_span(record),
            (f"  applied: {', '.join(strategies['detected']) or 'nothing'}", "dim"),
            hang=2,
        )
    ]

    def add(label: Span, text: str) -> None:
        lines.append(line((f"  {label[0]:<10} ", label[1]), text, hang=13))

    if record["status"] in ("build failed", "crashed", "hung"):
        add((record["status"] or "", "error"), f"{record['reason']} (logs and dumps are kept in its folder)")
    elif record["status"] == "ran" and record["verdict"] == "ok":
        add(
            ("ran", "note"),
            f"the script has no optimizer, and completed {record['measured']['collectives']:,} collectives",
        )
    for dropped in strategies["dropped"]:
        add(("dropped", "warning"), f"{dropped['name']}: {dropped['reason']}. {dropped['fix']}")
    for problem in record["problems"]:
        if problem["verdict"] in ("faulty", "diverged"):
            add((problem["verdict"], "error"), problem["message"])
        elif problem["verdict"] == "inconclusive":
            add(("because", "warning"), problem["message"])
    if 0 < (watched := steps_watched(record)) < (record["steps"] or 0) and record["status"] == "trained":
        add(("steps", "warning"), f"only {watched} of {record['steps']} steps were watched, as the script then ended")
    elif (planned := record.get("planned_steps", 0)) > watched > 0:
        add(("steps", "dim"), f"{watched:,} of about {planned:,} were watched")
    for warning in record["warnings"]:
        add(("warning", "warning"), warning)
    for setting in strategies.get("without_effect", ()):
        add(("no effect", "warning"), f"{setting.removeprefix('fleet.')} changed nothing in the program")
    if record["equivalence"] and record["equivalence"]["equal"] is not False:
        add(("training", "dim"), record["equivalence"]["summary"])
    if given := _given_line(record["equivalence"] or {}):
        add(("one card", "dim"), given)
    if (resume := record.get("resume")) and resume["equal"] is not False:
        add(("restart", "dim"), resume["summary"])
    if (evaluation := record.get("evaluation")) and evaluation["equal"] is not False:
        add(("evaluation", "dim"), evaluation["summary"])
    if batches := record["measured"].get("data", {}).get("batches"):
        add(("data", "dim"), _data_line(batches))
    if (coverage := record.get("coverage")) and coverage["parameters"]:
        add(("coverage", "dim"), check_report.coverage_line(coverage).text)
    if fit := record.get("fit"):
        add(("fits", "ok") if fit["fits"] else ("too large", "error"), fit_report.fit_text(fit))
    for reason in record.get("not_judged", ()):
        add(("not judged", "dim"), reason)
    for told in _written_lines(record):
        add(("files", "note"), told)
    for told in _outside_lines(record["outside"]) if "outside" in record else ():
        add(("outside", "note"), told)
    for note in record["notes"]:
        add(("note", "note"), note)
    return lines


def _said_once(variants: list[list[Line]]) -> list[Line]:
    """What is no finding and is the same for every variant goes below them all."""
    texts = [{own.text for own in lines[1:] if own.spans[0][1] in ("dim", "note")} for lines in variants]
    common = set.intersection(*texts) if len(variants) > 1 else set()
    shared = [line(("every variant", "title")), *(own for own in variants[0] if own.text in common)]
    return [*(own for lines in variants for own in lines if own.text not in common), *shared * bool(common)]


def run_document(records: Sequence[RunRecord], jobs: Sequence[Job]) -> Document:
    first = records[0]
    document = Document(
        ", ".join(filter(None, (first["model"], first["optimizer"]))), words.count(len(records), "variant")
    )
    document.add("", *_said_once([_verdict_lines(record) for record in records]))
    stats.add_runtime(document, jobs)
    for record, job in zip(records, jobs):
        if record["status"] == "built":
            fit_report.add_ranks(document, record, job)
    fit_report.add_ranking(document, records)
    if not any(section.is_heading for section in document.sections):
        document.add("", line(), stats.device_line(records))
    return document


def verdicts_document(records: Sequence[RunRecord]) -> Document:
    document, table = Document("Verdicts"), matrix_table(records)
    document.add("", *cost_note(records), replace(table, header=["variant", *table.header[1:]]))
    return document


def smallest_failing(record: RunRecord, records: Sequence[RunRecord]) -> list[tuple[Problem, RunRecord]]:
    """Each of a combination's problems, with the smallest part of the combination that has it too."""
    own = set(requested_in(record))
    parts = [other for other in records if own.issuperset(requested_in(other))]
    parts.sort(key=lambda other: len(requested_in(other)))
    return [
        (
            problem,
            next(
                (
                    other
                    for other in parts
                    if any(known["key"] == problem["key"] for known in other.get("problems", ()))
                ),
                record,
            ),
        )
        for problem in record.get("problems", ())
    ]


def explaining_pair(record: RunRecord, records: Sequence[RunRecord]) -> tuple[RunRecord, RunRecord]:
    """The variant to compare this one with: the largest part of it that works, else the first variant."""
    own = set(requested_in(record))
    parts = [other for other in records if set(requested_in(other)) < own]
    dropped = {found.get("name") for found in record.get("strategies", {}).get("dropped", ())}

    def usefulness(other: RunRecord) -> tuple[bool, bool, int]:
        requested = requested_in(other)
        return not other.get("problems"), not dropped.isdisjoint(requested), len(requested)

    return max(parts, key=usefulness, default=records[0]), record


def matrix_table(records: Sequence[RunRecord]) -> Table:
    rows: list[list[str | Span]] = []
    has_costs = any("cost" in record for record in records)
    for record in records:
        causes = smallest_failing(record, records)
        told = [
            f"{problem['key']} dropped" if problem["verdict"] == "dropped" else problem["key"] for problem, _ in causes
        ]
        smallest = dict.fromkeys(other["variant"] for _, other in causes if other is not record)
        why: Span = (", ".join(told) + (f"; as in {', '.join(smallest)}" if smallest else ""), "")
        if not told and record.get("warnings"):
            why = (f"warning: {record['warnings'][0]}", "warning")
        elif not told and 0 < (watched := steps_watched(record)) < (record.get("steps") or 0):
            why = (f"only {watched} of {record['steps']} steps", "warning")
        rows.append([record["variant"], verdict_span(record), *cost_report.cells(record.get("cost")) * has_costs, why])
    return Table(["combination", "verdict", *cost_report.COLUMNS * has_costs, "why"], rows, list(records))


def cost_note(records: Sequence[RunRecord]) -> list[Line]:
    costs = [record.get("cost") for record in records]
    return [cost_report.basis_line(costs)] * any(costs)


def matrix_document(records: Sequence[RunRecord], folder: str) -> Document:
    failed = [record for record in records if record["problems"]]
    document = Document(
        ", ".join(filter(None, (records[0]["model"], records[0]["optimizer"]))),
        f"{words.count(len(records) - 1, 'combination')} and the baseline, {len(failed)} failing"
        if len(records) > 1
        else "no strategies to combine",
    )
    trained = [record for record in records if record["device"]]
    document.add("", matrix_table(records), line(), *cost_note(records), stats.device_line(trained or records))
    if reused := sum(record.get("reused", False) for record in records):
        told = f"Reused {reused} of {len(records)} results from an earlier run with the same inputs"
        document.add("", line((f"{told}; --overwrite runs them again.", "note")))
    if any(record["written"]["count"] for record in records if "written" in record):
        told = "What the script wrote is in each job folder, under files. Your own files are unchanged."
        document.add("", line((told, "note")))
    notes = dict.fromkeys(note for record in records for note in record.get("notes", ()))
    document.add("", *(line((f"Note: {note}", "dim"), hang=2) for note in notes))
    fit_report.add_ranking(document, records)
    if failed:
        document.heading("Smallest failing sets")
    for record in failed:
        if own := [problem for problem, smallest in smallest_failing(record, records) if smallest is record]:
            fixes = {dropped["name"]: f". {dropped['fix']}" for dropped in record["strategies"]["dropped"]}
            reasons = (line("  ", problem["message"], fixes.get(problem["key"], ""), hang=4) for problem in own)
            document.add(
                "", line((record["variant"], "title")), *reasons, line((f"  $ {record['command']}", "dim"), hang=None)
            )
    document.add("", line(), line((f"Browse the grid with: progdiff {shlex.quote(folder)}", "dim")))
    return document
