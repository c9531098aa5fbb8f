"""progdiff run"""

from typing import Any

import click

from progdiff.cli import output, running
from progdiff.diff.compare import compare
from progdiff.errors import ProgdiffError
from progdiff.report import as_json
from progdiff.report.diff_report import diff_document
from progdiff.report.variants_report import run_document
from progdiff.runner import job_folder, session
from progdiff.runner.launcher import Cluster


@click.command("run")
@click.argument("variants", nargs=-1, metavar="VARIANT...", shell_complete=running.complete_variant)
@running.training_options
@click.option("--out", type=click.Path(), default="runs", show_default=True, help="Gets a job folder for each variant.")
@running.rank_options
@click.option("--nnodes", type=click.IntRange(min=1), default=1, help="Machines. Run the same command on each.")
@click.option("--master", metavar="HOST:PORT", help="Where the machines meet.")
@click.option("--node-rank", type=click.IntRange(min=0), help="This machine's number, if the order matters.")
@click.option("--host", metavar="ADDRESS", help="The address at which the others reach this machine.")
@click.option("--tui", is_flag=True, help="Watch the run in the TUI.")
def command(
    variants: tuple[str, ...],
    output_format: str | None,
    nnodes: int,
    master: str | None,
    node_rank: int | None,
    host: str | None,
    tui: bool,
    **chosen: Any,
) -> int:
    """Build, dump, train and compare variants. Exit 1 if one fails, loses a strategy or is faulty.

    A variant is `baseline`, or strategies joined by +, each with any settings: gm:k_steps=8,avg=false+recompute
    """
    plan = running.plan_from(list(variants), cluster=Cluster(nnodes, master, node_rank, host), **chosen)
    session.check_targets(plan)
    if tui and output_format is None:
        if not output.is_interactive():
            raise ProgdiffError("--tui needs a terminal")
        from progdiff_tui.app import watch

        with running.ending_cleanly():
            records = watch(lambda progress: session.run(plan, progress))
    else:
        with running.live_progress(plan.options.steps) as progress:
            records = session.run(plan, progress)
    jobs = [running.job_of(plan.options.out, record) for record in records]
    built = [job for job, record in zip(jobs, records) if job.programs and record["status"] != "build failed"]
    diffs = [compare(built[0], job) for job in built[1:]]
    if output_format == "json":
        output.print_json(
            {"runs": job_folder.json_safe(records), "diffs": [as_json.diff_document(diff) for diff in diffs]}
        )
    else:
        documents = [run_document(records, jobs), *(diff_document(diff, [], with_runtime=False) for diff in diffs)]
        output.print_documents(output_format, documents, jobs, diffs[0] if len(diffs) == 1 else None)
    return int(any(record["problems"] for record in records))
