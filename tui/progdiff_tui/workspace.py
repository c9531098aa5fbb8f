"""What is open, and which part of it is selected."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace

from progdiff.checks.findings import CheckResult
from progdiff.checks.run import check, introduced
from progdiff.diff.align import align, foldable_spans
from progdiff.diff.compare import compare
from progdiff.diff.fold import Filter
from progdiff.diff.result import Diff, Entry, ProgramDiff
from progdiff.errors import ProgdiffError
from progdiff.ir.flow import flow_of
from progdiff.ir.inventory import role_counts
from progdiff.ir.job import Job
from progdiff.ir.program import Op, Program
from progdiff.readers.variants import load_all, only_rank, steps_of, variant_records
from progdiff.report import cost_report
from progdiff.report.diff_report import diff_document, with_findings
from progdiff.report.document import Document
from progdiff.report.lanes import lanes_of
from progdiff.report.layer_tree import Layer, layer_tree
from progdiff.report.op_report import op_document
from progdiff.report.program_report import traffic_of
from progdiff.report.ranks_report import RANKS_COMPARED, chosen_ranks, job_document, pairs_within
from progdiff_tui.listing import Listing

#: Is told what is being done.
Progress = Callable[[str], object]

_QUICK_ENTRIES = 1_000


@dataclass(frozen=True)
class Inputs:
    paths: Sequence[str]
    partial: bool = False
    ignore_attrs: Collection[str] = ()
    rank: int | None = None
    ranks: tuple[int, int] | None = None
    batch_size: int | None = None
    exact: bool = False


@dataclass
class Comparison:
    """Two jobs, or one job and itself, with all that the views need of them."""

    diff: Diff
    checks: list[CheckResult]
    overview: Document
    #: Whether there are no differences. For one job, that is between its ranks.
    is_same: bool
    _listings: dict[int, Listing] = field(default_factory=dict)
    _layers: dict[int, Layer] = field(default_factory=dict)

    @property
    def is_single(self) -> bool:
        return self.diff.a is self.diff.b

    @property
    def jobs(self) -> list[Job]:
        return [result.job for result in self.checks]

    def check_of(self, job: Job) -> CheckResult:
        return next(result for result in self.checks if result.job is job)

    def program(self, name: str, rank: int) -> ProgramDiff | None:
        for found in self.diff.programs:
            if any(side and (side.name, side.rank) == (name, rank) for side in (found.a, found.b)):
                return found
        return None

    def holder(self, op: Op, preferred: ProgramDiff) -> ProgramDiff | None:
        """A program that has the op. Ranks with equal programs share their ops."""
        for found in (preferred, *self.diff.programs):
            if any(side and holds(side, op) for side in (found.a, found.b)):
                return found
        return None

    def is_slow_to_show(self, program: ProgramDiff) -> bool:
        """Whether preparing the program on demand would keep a key waiting."""
        return len(program.entries) > _QUICK_ENTRIES and id(program.entries) not in self._listings

    def layers(self, program: ProgramDiff) -> Layer:
        if id(program.entries) not in self._layers:
            self._layers[id(program.entries)] = layer_tree(program, self.diff.b if program.b else self.diff.a)
        return self._layers[id(program.entries)]

    def listing(self, program: ProgramDiff) -> Listing:
        """The program's rows. The first call also derives the facts that the other views need."""
        if id(program.entries) not in self._listings:
            for job in self.jobs:
                lanes_of(job, program.program.name)
            for job, side in ((self.diff.a, program.a), (self.diff.b, program.b)):
                if side is not None:
                    _derive_facts(self.check_of(job), side)
            self.layers(program)
            rows = align(program)
            self._listings[id(program.entries)] = Listing(program, rows, [] if self.is_single else foldable_spans(rows))
        return self._listings[id(program.entries)]


def _derive_facts(result: CheckResult, program: Program) -> None:
    """Each of these is kept with the program once it has been asked for."""
    role_counts(program)
    traffic_of(result.job, program)
    cost_report.cost_lines([(result.job, program)])
    for op in flow_of(program).ops[:1]:
        op_document(result, program, op, None)


def _against_itself(job: Job) -> Diff:
    programs = [
        ProgramDiff(found, found, [Entry("same", (op,), (op,)) for op in flow_of(found).ops]) for found in job.programs
    ]
    return Diff(job, job, programs, {}, {})


class Workspace:
    def __init__(
        self,
        inputs: Inputs,
        keep: Filter,
        on_progress: Progress,
        preview: CheckResult | None = None,
        on_outline: Callable[[Document], object] | None = None,
    ) -> None:
        """A `preview` is shown in place of what the inputs hold. `on_outline` gets a large diff early."""
        self.inputs, self.filter, self._on_outline = inputs, keep, on_outline
        self.jobs = (
            [preview.job]
            if preview
            else load_all(inputs.paths, inputs.partial, lambda path: on_progress(f"Reading {path}"), inputs.batch_size)
        )
        self.records = variant_records(inputs.paths[0]) if len(inputs.paths) == 1 else []
        if len(self.jobs) == 1 and self.jobs[0].is_sequence:
            self.jobs = steps_of(self.jobs[0])
        elif len(self.jobs) == 1 and (ranks := chosen_ranks(self.jobs[0], inputs.rank, inputs.ranks)):
            self.jobs = [only_rank(self.jobs[0], rank) for rank in ranks]
        elif inputs.rank is not None:
            self.jobs = [only_rank(job, inputs.rank) for job in self.jobs]
        self._comparisons: dict[tuple[int, int], Comparison] = {}
        self._checks: dict[int, CheckResult] = {0: preview} if preview else {}
        self.pair = (0, min(1, len(self.jobs) - 1))
        self.program = self.prepare(self.pair, on_progress).diff.programs[0]
        self._on_outline = None

    def prepare(self, pair: tuple[int, int], on_progress: Progress) -> Comparison:
        """The slow part of choosing variants. It changes nothing on screen, so a thread can do it."""
        if pair not in self._comparisons:
            a, b = (self.jobs[index] for index in pair)
            on_progress("Matching ops")
            diff = _against_itself(a) if a is b else compare(a, b, self.inputs.ignore_attrs, self.inputs.exact)
            on_progress("Checking for faults")
            if self._on_outline and a is not b and len(diff.programs[0].entries) > _QUICK_ENTRIES:
                self._on_outline(diff_document(diff, with_runtime=False, is_brief=True))
            for index in set(pair) - self._checks.keys():
                self._checks[index] = check(self.jobs[index])
            checks = [self._checks[index] for index in dict.fromkeys(pair)]
            if a is b:
                diffs = [compare(*ranks, self.inputs.ignore_attrs) for ranks in pairs_within(a, None)[:RANKS_COMPARED]]
                overview = job_document(checks[0], diffs)
            else:
                diffs, overview = (
                    [diff],
                    with_findings(diff_document(diff), replace(checks[1], findings=introduced(*checks))),
                )
            comparison = Comparison(diff, checks, overview, all(found.same for found in diffs))
            self._comparisons[pair] = comparison
            on_progress("Aligning the programs")
            comparison.listing(diff.programs[0])
        return self._comparisons[pair]

    @property
    def comparison(self) -> Comparison:
        return self._comparisons[self.pair]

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


def holds(program: Program, op: Op) -> bool:
    return op.block < len(program.blocks) and program.blocks[op.block].ops[op.index : op.index + 1] == [op]
