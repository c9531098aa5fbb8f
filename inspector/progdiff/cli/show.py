"""progdiff show"""

from typing import Any

import click

from progdiff.checks.run import check
from progdiff.cli import output
from progdiff.readers.load import Loader, attach_callstacks
from progdiff.readers.variants import only_rank
from progdiff.report.program_report import show_document


@click.command("show")
@click.argument("path", type=click.Path(allow_dash=True, readable=False))
@output.format_option
@click.option("--ops", "--full", "with_ops", is_flag=True, help="List every op. A filter implies this.")
@click.option("--rank", type=int, help="Show only this rank.")
@output.filter_options
@output.partial_option
@output.batch_size_option
def command(
    path: str,
    output_format: str | None,
    with_ops: bool,
    rank: int | None,
    partial: bool,
    batch_size: int | None,
    **filters: Any,
) -> None:
    """Describe one dump or job folder. `progdiff PATH` opens it in the TUI."""
    keep, job = output.make_filter(**filters), Loader(partial, batch_size=batch_size).load(path)
    result = None if job.is_sequence else check(job)
    if rank is not None:
        job = only_rank(job, rank)
    for program in job.programs if with_ops or keep else ():
        attach_callstacks(job, program)
    if output_format == "json":
        from progdiff.report import as_json

        output.print_json(as_json.show_document(job, result))
    else:
        output.print_documents(output_format, [show_document(job, with_ops or bool(keep), keep, result)], [job])
