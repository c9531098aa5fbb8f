"""What is open, and which part of it is selected."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from progdiff.checks.findings import CheckResult, Finding
from progdiff.checks.run import check, introduced
from progdiff.diff.align import align, foldable_spans
from progdiff.diff.compare import compare
from progdiff.diff.fold import Filter
from progdiff.diff.result import Diff, Entry, ProgramDiff
from progdiff.errors import ProgdiffError
from progdiff.ir.flow import flow_of
from progdiff.ir.job import Job
from progdiff.ir.program import Op, Program
from progdiff.readers.variants import load_all, only_rank, steps_of, variant_records
from progdiff.report.diff_report import diff_document
from progdiff.report.document import Document
from progdiff.report.program_report import show_document
from progdiff_tui.listing import Listing


@dataclass(frozen=True)
class Inputs:
    paths: Sequence[str]
    partial: bool = False
    ignore_attrs: Collection[str] = ()
    rank: int | None = None
    ranks: tuple[int, int] | None = None


@dataclass
class Comparison:
    """Two jobs, or one job and itself, with all that the views need of them."""

    diff: Diff
    checks: list[CheckResult]
    overview: Document
    _listings: dict[int, Listing] = field(default_factory=dict)

    @property
    def is_single(self) -> bool:
        return self.diff.a is self.diff.b

    @property
    def jobs(self) -> list[Job]:
        return [result.job for result in self.checks]

    @property
    def is_large(self) -> bool:
        """Whether a view made on demand would keep a key waiting."""
        return len(self.diff.programs[0].entries) > 10_000

    def listing(self, program: ProgramDiff) -> Listing:
        if id(program.entries) not in self._listings:
            rows = align(program)
            self._listings[id(program.entries)] = Listing(program, rows, [] if self.is_single else foldable_spans(rows))
        return self._listings[id(program.entries)]


def _against_itself(job: Job) -> Diff:
    programs = [
        ProgramDiff(found, found, [Entry("same", (op,), (op,)) for op in flow_of(found).ops]) for found in job.programs
    ]
    return Diff(job, job, programs, {}, {})


class Workspace:
    def __init__(self, inputs: Inputs, keep: Filter, on_progress: Callable[[str], None]) -> None:
        self.inputs, self.filter = inputs, keep
        self.jobs = load_all(inputs.paths, inputs.partial, lambda path: on_progress(f"Reading {path}"))
        self.records: list[dict[str, Any]] = variant_records(inputs.paths[0]) if len(inputs.paths) == 1 else []
        if len(self.jobs) == 1 and self.jobs[0].is_sequence:
            self.jobs = steps_of(self.jobs[0])
        elif inputs.ranks:
            self.jobs = [only_rank(self.jobs[0], rank) for rank in inputs.ranks]
        elif inputs.rank is not None:
            self.jobs = [only_rank(job, inputs.rank) for job in self.jobs]
        self._comparisons: dict[tuple[int, int], Comparison] = {}
        self._checks: dict[int, CheckResult] = {}
        self.pair = (0, min(1, len(self.jobs) - 1))
        self.comparison = self.prepare(self.pair, on_progress)
        self.program = self.comparison.diff.programs[0]

    def prepare(self, pair: tuple[int, int], on_progress: Callable[[str], None]) -> Comparison:
        """The slow part of choosing variants. It changes nothing on screen, so a thread can do it."""
        if pair not in self._comparisons:
            a, b = (self.jobs[index] for index in pair)
            on_progress("Matching ops")
            diff = _against_itself(a) if a is b else compare(a, b, self.inputs.ignore_attrs)
            on_progress("Checking for faults")
            for index in set(pair) - self._checks.keys():
                self._checks[index] = check(self.jobs[index])
            checks = [self._checks[index] for index in dict.fromkeys(pair)]
            findings: list[Finding] = checks[0].findings if a is b else introduced(*checks)
            overview = show_document(a, findings=findings) if a is b else diff_document(diff, findings)
            comparison = self._comparisons[pair] = Comparison(diff, checks, overview)
            if comparison.is_large:
                on_progress("Aligning the programs")
                comparison.listing(diff.programs[0])
        return self._comparisons[pair]

    def choose(self, pair: tuple[int, int], comparison: Comparison) -> None:
        shown = self.program.program
        self.pair, self.comparison = pair, comparison
        self.program = comparison.diff.programs[0]
        self.select(shown.name, shown.rank)

    def select(self, name: str, rank: int) -> bool:
        for found in self.comparison.diff.programs:
            if any(side and (side.name, side.rank) == (name, rank) for side in (found.a, found.b)):
                self.program = found
                return True
        return False

    @property
    def ranks(self) -> list[int]:
        return sorted({found.program.rank for found in self.comparison.diff.programs})

    def sides(self) -> list[tuple[Job, Program]]:
        """The selected program of A and of B, as far as they exist and differ."""
        diff = self.comparison.diff
        pairs = ((diff.a, self.program.a), (diff.b, self.program.b))[self.comparison.is_single :]
        return [(job, program) for job, program in pairs if program]

    def side_of(self, op: Op) -> tuple[Job, Program]:
        for job, program in reversed(self.sides()):
            if holds(program, op):
                return job, program
        raise ProgdiffError("that op is not in the programs on show")

    def select_holder(self, op: Op) -> bool:
        """Select a program that has the op, the current one if it does."""
        for found in (self.program, *self.comparison.diff.programs):
            if any(side and holds(side, op) for side in (found.a, found.b)):
                self.program = found
                return True
        return False


def holds(program: Program, op: Op) -> bool:
    return op.block < len(program.blocks) and program.blocks[op.block].ops[op.index : op.index + 1] == [op]
