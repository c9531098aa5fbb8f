"""Findings in words."""

from collections import Counter

from progdiff.checks.findings import MEASURED, SEVERITIES, CheckResult, Finding
from progdiff.ir.job import Job
from progdiff.ir.program import variables
from progdiff.ir.run import CoverageRecord
from progdiff.report import words
from progdiff.report.document import Document, Line, Span, line
from progdiff.report.op_row import op_spans

#: Ops shown on each side of the first bad one.
NEIGHBOURS = 2


def _label(finding: Finding) -> Span:
    return f" [{finding.rule}{', measured' * (finding.evidence == MEASURED)}]", "dim"


def headline(finding: Finding, whose: str = "") -> Line:
    return line(
        whose and f"{whose}: ",
        (f"{finding.severity} ", finding.severity),
        finding.message + (f" Pass: {finding.blame}." if finding.blame else ""),
        _label(finding),
        target=finding,
        hang=2,
    )


def finding_lines(job: Job, finding: Finding) -> list[Line]:
    lines = [
        line(
            (f"{finding.severity} ", finding.severity),
            (finding.what, "title"),
            _label(finding),
            target=finding,
            hang=2,
        ),
    ]
    parts = {"where": finding.scope, "pass": finding.blame, "effect": finding.effect, "fix": finding.fix}
    lines += [line((f"  {name:<8}", "dim"), str(text), target=finding, hang=10) for name, text in parts.items() if text]
    for place in finding.places[:1]:
        program = job.program(place.program, place.rank)
        ops = program.blocks[place.op.block].ops if program else [place.op]
        known = variables(program) if program else None
        lines.append(
            line((f"  rank {place.rank}, {place.program} program, block {place.op.block}:", "dim"), target=finding)
        )
        for op in ops[max(place.op.index - NEIGHBOURS, 0) : place.op.index + NEIGHBOURS + 1]:
            pointer = ("  > ", finding.severity) if op.index == place.op.index else ("    ", "")
            lines.append(
                line(
                    pointer,
                    (f"{f'#{op.index}':>6} ", "dim"),
                    *op_spans(op, known=known),
                    target=place._replace(op=op),
                    hang=None,
                )
            )
    return lines


def tally(findings: list[Finding]) -> str:
    counts = Counter(finding.severity for finding in findings)
    return (
        ", ".join(words.count(counts[severity], severity) for severity in SEVERITIES if counts[severity])
        or "no findings"
    )


def skipped_lines(result: CheckResult) -> list[Line]:
    return [line(reason, (f": {', '.join(rules)}", "dim"), hang=2) for reason, rules in result.skipped.items()]


def verified_count(coverage: CoverageRecord) -> str:
    if not coverage["parameters"]:
        return "no trained parameter to verify"
    return f"{coverage['verified']:,} of {words.count(coverage['parameters'], 'parameter')} verified"


def unverified_lines(coverage: CoverageRecord) -> list[Line]:
    names: dict[str, list[str]] = {}
    for found in coverage["unverified"]:
        names.setdefault(found["reason"], []).append(found["name"])
    return [
        line(first + f" and {len(more):,} more" * bool(more), (f": {reason}", "dim"), hang=2)
        for reason, (first, *more) in names.items()
    ]


def coverage_line(coverage: CoverageRecord, whose: str = "") -> Line:
    """The count, with the commonest reason for the rest."""
    reasons = Counter(found["reason"] for found in coverage["unverified"]).most_common(1)
    return line(verified_count(coverage) + whose, *((f": {reason}", "dim") for reason, _ in reasons), hang=2)


def add_limits(document: Document, result: CheckResult) -> None:
    """How far the check got."""
    coverage = result.coverage.as_record()
    if not result.job.programs:
        silent = [
            line(("No log shows an error", "ok"), ". Ranks that were all killed at once would leave none either.")
        ]
        document.add(
            "",
            *silent * (not result.findings and result.job.launch is not None),
            *(
                line((f"{reason.capitalize()}.", "dim"))
                for reason, rules in result.skipped.items()
                if rules == ["run-failed"]
            ),
            line(("There are no dumps here, so no program was checked.", "dim")),
        )
        return
    if result.findings:
        document.add("Coverage", line(verified_count(coverage)))
    else:
        within = " in the checks that could be made" * bool(result.skipped)
        document.add("", line(("No faults found", "ok"), f"{within}; {verified_count(coverage)}."))
    document.add("Not verified", *unverified_lines(coverage))
    document.add(
        "Assumed", *(line(text, (f" ({name})", "dim"), hang=2) for name, text in result.coverage.assumptions.items())
    )
    document.add("Not checked", *skipped_lines(result))


def check_document(result: CheckResult) -> Document:
    ranks = len(result.job.ranks) or len(result.job.launch.logs if result.job.launch else ())
    verdict = (
        f"; the run's verdict is {run['verdict']}"
        if (run := result.job.run) and run.get("status") == "trained" and "verdict" in run
        else ""
    )
    document = Document(result.job.name, f"{words.count(ranks, 'rank')}: {tally(result.findings)}{verdict}")
    for finding in result.findings:
        document.add("", *finding_lines(result.job, finding), line())
    add_limits(document, result)
    return document
