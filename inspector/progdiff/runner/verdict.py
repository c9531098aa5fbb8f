"""A run's problems, and the one word for them."""

from progdiff.checks.findings import ERROR, WARNING
from progdiff.checks.run import check
from progdiff.ir.job import Job
from progdiff.ir.run import FAILURES, Problem, RunRecord

#: From worst to best. A run's verdict is that of its worst problem.
VERDICTS = (*FAILURES, "faulty", "dropped", "diverged", "ok")
#: The rules whose errors are the verdict "diverged", with their problems' keys.
_DIVERGED = {"replica-drift": "drift", "not-finite": "not finite", "equivalence": "equivalence"}
#: The status and the dropped strategies are problems already.
_TOLD_ALREADY = ("strategy-not-applied", "hang", "run-failed")


def judge(record: RunRecord, job: Job | None) -> None:
    """Add the run's problems, warnings and verdict. A problem's key tells when two runs have the same one."""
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
    problems.sort(key=lambda problem: VERDICTS.index(problem["verdict"]))
    record |= {"problems": problems, "warnings": warnings, "verdict": problems[0]["verdict"] if problems else "ok"}
