"""progdiff capture"""

import os
from pathlib import Path
from typing import Any

import click

from progdiff.cli import output, running
from progdiff.report.program_report import show_document
from progdiff.report.run_report import as_printed
from progdiff.report.variants_report import run_document
from progdiff.runner import session
from progdiff.runner.gate import job_of
from progdiff.runner.plan import Options, carry_out
from progdiff.runner.variant import Variant


@click.command("capture", context_settings={"allow_interspersed_args": False})
@click.option("--out", type=click.Path(), required=True, help="The job folder to write.")
@running.rank_options
@click.argument("script", nargs=-1, required=True, metavar="-- SCRIPT.py [ARGS...]", type=click.UNPROCESSED)
def command(script: tuple[str, ...], out: str, output_format: str | None, **chosen: Any) -> int:
    """Dump the programs of an unchanged training script, with no GPU. Exit 1 if the script fails.

    The script runs as each rank up to its first training step.
    """
    target = Path(os.path.abspath(out) if Path(out).name in ("", "..") else out)
    options = Options(list(script), out=str(target.parent), steps=0, build_only=True, is_capture=True, **chosen)
    with running.live_progress(1) as progress:
        (record,) = carry_out(
            options, [Variant(target.name, keeps_written=True)], lambda plan: session.run(plan, progress)
        )
    job = job_of(record)
    if output_format == "json":
        output.print_json(as_printed(record))
    else:
        job.run = None  # nothing was measured
        output.print_documents(
            output_format, [run_document([record], [job]), *([show_document(job)] if job.programs else [])]
        )
    return int(record["status"] != "built")
