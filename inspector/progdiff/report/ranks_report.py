"""What one job alone is compared with: its own other ranks. The command line and the TUI share this."""

from itertools import pairwise

from progdiff.checks.findings import CheckResult
from progdiff.diff.result import Diff
from progdiff.ir.job import Job
from progdiff.readers.variants import only_rank, steps_of
from progdiff.report.diff_report import diff_document
from progdiff.report.document import Document
from progdiff.report.program_report import show_document

#: So many ranks' differences from the first are described.
RANKS_COMPARED = 7


def chosen_ranks(job: Job, rank: int | None, ranks: tuple[int, int] | None) -> tuple[int, int] | None:
    """One rank is compared with the job's first."""
    if ranks or rank is None or job.is_sequence:
        return ranks
    only_rank(job, rank)  # it refuses a rank that the job lacks
    others = [other for other in job.ranks if other != rank]
    return (min(others[0], rank), max(others[0], rank)) if others else None


def pairs_within(job: Job, ranks: tuple[int, int] | None) -> list[tuple[Job, Job]]:
    if job.is_sequence:
        return list(pairwise(steps_of(job)))
    if ranks:
        return [(only_rank(job, ranks[0]), only_rank(job, ranks[1]))]
    others = sorted({main.rank for main in job.distinct_mains()} - {job.ranks[0]}) or job.ranks[1:2]
    return [(only_rank(job, job.ranks[0]), only_rank(job, rank)) for rank in others]


def job_document(result: CheckResult, diffs: list[Diff]) -> Document:
    """The job itself, and then how its ranks differ."""
    document = show_document(result.job, result=result)
    for diff in diffs[:RANKS_COMPARED]:
        document.heading(f"rank {diff.a.ranks[0]} → rank {diff.b.ranks[0]}")
        sections = diff_document(diff, with_runtime=False).sections
        document.sections += [section for section in sections if section.label != "Partial"]
    if len(pairs_within(result.job, None)) > RANKS_COMPARED:
        document.heading("More ranks differ (--rank picks one)")
    return document
