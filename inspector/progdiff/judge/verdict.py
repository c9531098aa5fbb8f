"""A run's problems, and the one word for them."""

from collections import Counter

from progdiff.checks.findings import ERROR, WARNING
from progdiff.checks.measured import why_no_update
from progdiff.checks.run import check
from progdiff.ir.job import Job
from progdiff.ir.run import FAILURES, Problem, RunRecord
from progdiff.judge.one_card import why_it_differs_on_purpose
from progdiff.recording.records import Facts

#: From worst to best. A run's verdict is that of its worst problem.
VERDICTS = (*FAILURES, "faulty", "dropped", "diverged", "inconclusive", "ok")
#: The rules whose errors are the verdict "diverged", with their problems' keys.
_DIVERGED = {"replica-drift": "drift", "not-finite": "not finite", "equivalence": "equivalence", "restart": "restart"}
#: The status and the dropped strategies are problems already.
_TOLD_ALREADY = ("strategy-not-applied", "hang", "run-failed", "run-incomplete")
#: The key of the problem that progdiff could not finish its comparisons.
UNFINISHED = "unfinished"
_NOT_IN_SHAPES = (
    "whatever depends on values, as only shapes were computed: NaNs, drift, routing to experts, branches on data, and "
    "the comparison with one card"
)
_NOTHING_HAPPENED = "the script ended before it trained or communicated. Its workerlog may say why"


def _lack_of_evidence(record: RunRecord, was_asked_to_train: bool) -> str | None:
    """Why a run in which nothing was found cannot be called ok, and what to try."""
    if record["status"] == "built, not run":
        return f"no step could run: {record['reason']}. --build-only checks the programs alone"
    if record["status"] == "ran":
        return None if record["measured"].get("collectives") else _NOTHING_HAPPENED
    if was_asked_to_train and (why := why_no_update(record)):
        return why
    coverage = record.get("coverage")
    if coverage is None:
        return _NOTHING_HAPPENED
    # Where one card should be the measure and could not be, only a proof of the whole step makes up for it.
    needs_all = record["equivalence"] is not None and not why_it_differs_on_purpose(record)
    is_verified = coverage["verified"] >= coverage["parameters"] * (1 if needs_all else 0.5) > 0
    answer = record["equivalence"] or {}
    if answer.get("equal") or answer.get("first_step_only") or is_verified:
        return None
    if not coverage["parameters"]:
        return "the programs show no trained parameter to verify. `progdiff show` tells what they hold"
    reason = Counter(found["reason"] for found in coverage["unverified"]).most_common(1)[0][0]
    compared = record["equivalence"]["summary"] if record["equivalence"] else "not compared with one card"
    advice = "`progdiff check` lists them" if record["equivalence"] else "A run with the comparison may settle it"
    return (
        f"only {coverage['verified']:,} of {coverage['parameters']:,} parameters were verified ({reason}), and the "
        f"training was {compared}. {advice}"
    )


def add_verdict(record: RunRecord, job: Job | None, facts: Facts, cut_short: str | None) -> None:
    """Add the run's problems, warnings and verdict. A problem's key tells when two runs have the same one.

    `cut_short` says why progdiff could not finish its comparisons.
    """
    problems: list[Problem] = []
    warnings = []

    def add(verdict: str, key: str, message: str) -> None:
        problems.append({"verdict": verdict, "key": key, "message": message})

    if (status := record["status"] or "") in FAILURES:
        add(status, status, record["reason"] or status)
    for dropped in record["strategies"]["dropped"]:
        add("dropped", dropped["name"], f"{dropped['name']} was dropped: {dropped['reason']}")
    result = check(job, ignore=_TOLD_ALREADY) if job and status not in ("build failed", "interrupted") else None
    if result is not None:
        record["coverage"] = result.coverage.as_record()
        record["not_judged"] = [f"{reason} ({', '.join(rules)})" for reason, rules in result.skipped.items()]
    if record.get("shapes_only"):
        record["not_judged"] = list(dict.fromkeys([*record.get("not_judged", ()), _NOT_IN_SHAPES]))
    for finding in result.findings if result else ():
        message = f"{finding.what} ({finding.rule})"
        if finding.severity == ERROR:
            add(
                "diverged" if finding.rule in _DIVERGED else "faulty",
                _DIVERGED.get(finding.rule, finding.rule),
                message,
            )
        elif finding.severity == WARNING:
            warnings.append(message)
    if cut_short:
        add("inconclusive", UNFINISHED, cut_short)
    if not problems and (why := _lack_of_evidence(record, facts.is_to_be_compared is not None)):
        add("inconclusive", "no evidence", why)
    problems.sort(key=lambda problem: VERDICTS.index(problem["verdict"]))
    record |= {"problems": problems, "warnings": warnings, "verdict": problems[0]["verdict"] if problems else "ok"}
