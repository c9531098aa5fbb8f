"""progdiff passes"""

import click

from progdiff.checks.run import check
from progdiff.cli import output
from progdiff.errors import ProgdiffError
from progdiff.readers.load import Loader
from progdiff.readers.passes import history_of
from progdiff.report import passes_report


@click.command("passes")
@click.argument("path", metavar="JOB", type=click.Path(readable=False))
@output.format_option
@click.option("--rank", type=int, help="[default: the first]")
@click.option("--pass", "name", metavar="NAME", help="Only this pass, with its ops.")
@click.option("--ops", "with_ops", is_flag=True, help="List the ops that each pass added, changed and removed.")
def command(path: str, output_format: str | None, rank: int | None, name: str | None, with_ops: bool) -> int:
    """List what each of Paddle's passes did to a job's main program, and the findings that each brought in."""
    job = Loader().load(path)
    rank = job.ranks[0] if rank is None else rank
    if rank not in job.ranks:
        raise ProgdiffError(f"{job.name}: has no rank {rank}")
    if (history := history_of(job, rank)) is None:
        raise ProgdiffError(f"{job.name}: {passes_report.NOT_RECORDED}")
    result = check(job)
    if output_format == "json":
        output.print_json(passes_report.as_record(result, history, name, with_ops))
    else:
        output.print_documents(output_format, [passes_report.passes_document(result, history, rank, name, with_ops)])
    return 0
