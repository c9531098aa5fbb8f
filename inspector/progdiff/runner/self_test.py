"""Trains small sound and faulty jobs on the machine's own devices, and says whether each got its due verdict."""

import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from progdiff.errors import ProgdiffError
from progdiff.runner import session
from progdiff.runner.plan import Options, planned
from progdiff.runner.variant import AS_WRITTEN, parse_variant

_SCRIPT = Path(__file__).parents[1] / "worker" / "scripts" / "self_test.py"
#: What each of the script's jobs must come to: its verdict, and a word of its findings or of its comparison.
_JOBS = {
    "data parallel": ("ok", "equals one card"),
    "reduced by hand": ("ok", "equals one card"),
    "never reduced": ("faulty", "replica-drift"),
    "wrong on rank 1": ("diverged", "forward phase of step 1"),
    "crash": ("crashed", "planted"),
    "hang": ("hung", "rank"),
}
_SECONDS_TO_HANG, _SECONDS = 8, 120


@dataclass
class Trial:
    job: str
    device: str
    expected: str
    got: str
    passed: bool
    seconds: float
    #: All that the run said, for a trial that has failed.
    said: str


def try_job(job: str, python: str | None, device: str, out: str) -> Trial:
    (verdict, word), started = _JOBS[job], time.monotonic()
    options = Options([str(_SCRIPT), job], ranks=2, steps=4, out=out, device=device, python=python, overwrite=True)
    options.timeout = _SECONDS_TO_HANG if verdict == "hung" else _SECONDS
    options.equivalence = verdict in ("ok", "diverged")  # the other verdicts do not need its two launches
    try:
        with planned(options, [parse_variant(AS_WRITTEN, {})]) as plan:
            (record,) = session.run(plan, lambda variant, event: None)
    except ProgdiffError as error:
        return Trial(job, device, verdict, "error", False, time.monotonic() - started, str(error))
    told = [problem["message"] for problem in record["problems"]] + [(record["equivalence"] or {}).get("summary", "")]
    said = "; ".join(filter(None, told))
    if not record["written"]["count"]:
        said += "; the file that the job wrote was not kept from the disk"
    has_passed = record["verdict"] == verdict and word in said and bool(record["written"]["count"])
    return Trial(job, device, verdict, record["verdict"], has_passed, time.monotonic() - started, said)


def self_test(python: str | None, device: str) -> list[Trial]:
    with tempfile.TemporaryDirectory(prefix="progdiff-") as out:
        return [try_job(job, python, device, out) for job in _JOBS]
