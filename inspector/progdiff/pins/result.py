"""What `progdiff run` and `progdiff.run` come to."""

from dataclasses import dataclass, field
from functools import cached_property

from progdiff.diff.compare import compare
from progdiff.diff.result import Diff
from progdiff.ir.job import Job
from progdiff.ir.run import RunRecord
from progdiff.pins.compare import Held


@dataclass(repr=False)
class RunResult:
    records: list[RunRecord]
    jobs: list[Job]
    #: What the variants were held to, and how each did.
    against: str | None = None
    held: list[Held] = field(default_factory=list)
    #: What became of the pin, in words.
    pinned: str | None = None

    @cached_property
    def diffs(self) -> list[Diff]:
        """Of the first variant that was built against each other."""
        built = [job for job, own in zip(self.jobs, self.records) if job.programs and own["status"] != "build failed"]
        return [compare(built[0], job) for job in built[1:]]

    @property
    def reasons(self) -> list[str]:
        """Why it is not ok. Held to something, a job may have the problems that that has."""
        if self.against:
            return [
                *(change.message for own in self.held for change in own.changes),
                *(own.doubt for own in self.held if own.doubt),
            ]
        return [problem["message"] for record in self.records for problem in record["problems"]]

    @property
    def ok(self) -> bool:
        return not self.reasons

    @property
    def exit_status(self) -> int:
        return 2 if self.against and not self.ok and not any(own.changes for own in self.held) else int(not self.ok)

    def __repr__(self) -> str:
        return f"<progdiff run: {next(iter(self.reasons), 'ok')}>"
