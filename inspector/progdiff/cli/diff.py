"""progdiff diff"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import click

from progdiff.artifacts.either import programs_or_files
from progdiff.artifacts.result import FileDiff
from progdiff.checks.findings import CheckResult, Coverage, Finding
from progdiff.checks.run import check, introduced
from progdiff.cli import output
from progdiff.cli.aside import aside
from progdiff.diff.compare import compare
from progdiff.diff.fold import filtered
from progdiff.errors import ProgdiffError
from progdiff.ir.job import Job
from progdiff.readers.load import attach_callstacks
from progdiff.readers.variants import load_all, only_rank
from progdiff.report.diff_report import diff_document, with_findings
from progdiff.report.ranks_report import chosen_ranks, job_document, pairs_within

_Judged = list[tuple[list[Finding], Coverage]]
#: From this size on, checking takes long enough to be worth a second process.
_MANY_OPS = 1000


def _what_each_introduces(pairs: list[tuple[Job, Job]]) -> _Judged:
    """The pairs share their A, which is checked only if a B has findings."""
    checked = cache(check)
    results = [(a, checked(b)) for a, b in pairs]
    return [(result.findings and introduced(checked(a), result), result.coverage) for a, result in results]


def _start_checking(jobs: list[Job], pairs: list[tuple[Job, Job]], may_fork: bool) -> Callable[[], list[CheckResult]]:
    """The returned function gives a result for each pair. One job's findings go with its first pair."""
    if len(jobs) == 1:

        def of_one_job() -> list[CheckResult]:
            whole = CheckResult(jobs[0], [], {}) if jobs[0].is_sequence else check(jobs[0])
            return [whole, *(replace(whole, findings=[]) for _ in pairs[1:])]

        return of_one_job
    judge: Callable[[], _Judged] = partial(_what_each_introduces, pairs)
    if may_fork and sum(len(block.ops) for block in jobs[1].programs[0].blocks) > _MANY_OPS:
        judge = aside(judge)
    return lambda: [CheckResult(b, found, {}, coverage) for (_, b), (found, coverage) in zip(pairs, judge())]


def _print_files(diff: FileDiff, output_format: str | None, is_full: bool) -> int:
    from progdiff.report import files_report

    if output_format == "json":
        output.print_json(files_report.as_record(diff))
    else:
        document = files_report.files_document(diff, is_full, with_plot=output_format != "html")
        output.print_documents(output_format, [document], curves=diff.curves)
    return int(not diff.same)


@click.command("diff")
@click.argument(
    "paths", nargs=-1, required=True, metavar="A B [C...]", type=click.Path(allow_dash=True, readable=False)
)
@output.format_option
@click.option("--ops", "--full", "with_ops", is_flag=True, help="List every op, with its changes and its source line.")
@click.option("--rank", type=int, help="Compare only this rank of each job; in one job, with the first rank.")
@click.option("--ranks", type=(int, int), help="Compare two ranks of one job.")
@output.filter_options
@click.option("--ignore-attr", multiple=True, metavar="PATTERN", help="Ignore this attribute; '*' ignores all.")
@output.exact_option
@output.partial_option
@output.batch_size_option
def command(
    paths: tuple[str, ...],
    output_format: str | None,
    with_ops: bool,
    rank: int | None,
    ranks: tuple[int, int] | None,
    ignore_attr: tuple[str, ...],
    exact: bool,
    partial: bool,
    batch_size: int | None,
    **filters: Any,
) -> int:
    """Compare dumps, job folders, logs of losses or of ops, or checkpoints. Exit 0 if they are the same, 1 if not.

    On a terminal this opens the TUI. Three or more, or a folder of variants, make one table. One job is compared
    rank against rank, and a log of several programs each against the next. FILE#2 or FILE#LABEL picks one of those.
    """
    keep = output.make_filter(**filters)
    if ranks and len(paths) > 1:
        raise ProgdiffError("--ranks compares two ranks of one job; for two jobs use --rank")
    if output_format is None and not with_ops and "-" not in paths and output.is_interactive():
        from progdiff_tui.app import browse
        from progdiff_tui.workspace import Inputs

        return browse(Inputs(paths, partial, ignore_attr, rank, ranks, batch_size, exact), keep)
    jobs = programs_or_files(paths, lambda: load_all(paths, partial, batch_size=batch_size))
    if isinstance(jobs, FileDiff):
        return _print_files(jobs, output_format, with_ops)
    ranks = chosen_ranks(jobs[0], rank, ranks) if len(jobs) == 1 else None
    pairs = pairs_within(jobs[0], ranks) if len(jobs) == 1 else [(jobs[0], job) for job in jobs[1:]]
    if not pairs and (with_ops or keep or output_format == "json"):
        raise ProgdiffError(
            f"{jobs[0].name}: one rank is nothing to compare; name a second dump, or use `progdiff show`"
        )
    if rank is not None and len(jobs) > 1:
        pairs = [(only_rank(a, rank), only_rank(b, rank)) for a, b in pairs]
    for job in jobs if with_ops else ():
        for program in job.programs:
            attach_callstacks(job, program)
    is_table = len(jobs) > 2 and not with_ops and output_format != "json"
    findings = _start_checking(jobs, pairs, may_fork=not is_table)
    diffs = [filtered(compare(a, b, ignore_attr, exact), keep) for a, b in pairs]
    if is_table:
        from progdiff.report.variants_report import comparison_document

        output.print_documents(output_format, [comparison_document(diffs, [check(job) for job in jobs])], jobs)
    elif output_format == "json":
        from progdiff.report import as_json

        documents = [as_json.diff_document(*found) for found in zip(diffs, findings())]
        output.print_json(documents[0] if len(documents) == 1 else {"diffs": documents})
    else:
        if len(jobs) == 1 and not (ranks or with_ops or keep or jobs[0].is_sequence):
            reports = [job_document(findings()[0], diffs)]
        else:
            reports = [diff_document(diff, with_ops) for diff in diffs]  # while the other process still checks
            reports = [with_findings(*found) for found in zip(reports, findings())]
        output.print_documents(output_format, reports, jobs, diffs[0] if len(diffs) == 1 else None)
    return int(not all(diff.same for diff in diffs))
