"""progdiff run"""

from typing import Any

import click
from click.core import ParameterSource

from progdiff.cli import output, running
from progdiff.errors import ProgdiffError
from progdiff.ir.run import RunRecord
from progdiff.report import run_report
from progdiff.runner import session
from progdiff.runner.cluster import Cluster
from progdiff.runner.gate import Gate
from progdiff.runner.plan import Plan
from progdiff.runner.variant import AS_WRITTEN, read_variants

#: It is written over, so that `git bisect run` can repeat the command.
_OUT_OF_A_GATE = "runs/against"


@click.command("run", cls=running.ScriptCommand)
@click.argument(
    "variants", nargs=-1, metavar="[VARIANT...] [-- SCRIPT.py [ARGS...]]", shell_complete=running.complete_variant
)
@running.training_options
@click.option("--out", type=click.Path(), default="runs", show_default=True, help="Gets a job folder for each variant.")
@running.rank_options
@click.option("--nnodes", type=click.IntRange(min=1), default=1, help="Machines. Run the same command on each.")
@click.option("--master", metavar="HOST:PORT", help="Where the machines meet.")
@click.option("--node-rank", type=click.IntRange(min=0), help="This machine's number, if the order matters.")
@click.option("--host", metavar="ADDRESS", help="The address at which the others reach this machine.")
@click.option("--resume-as", metavar="VARIANT", help="Restart the job as this variant, and compare that.")
@click.option("--resume-ranks", type=click.IntRange(min=1), help="Restart the job on this many ranks.")
@click.option("--pin", metavar="FILE", help="Write the job's ops, values and findings into a small file to commit.")
@click.option("--against", metavar="FILE|JOB|REVISION", help="Exit 1 if the job differs from that, and 2 if in doubt.")
@output.exact_option
@click.option("--tui", is_flag=True, help="Watch the run in the TUI.")
@click.pass_context
def command(
    context: click.Context,
    /,
    variants: tuple[str, ...],
    output_format: str | None,
    nnodes: int,
    master: str | None,
    node_rank: int | None,
    host: str | None,
    pin: str | None,
    against: str | None,
    exact: bool,
    tui: bool,
    **chosen: Any,
) -> int:
    """Train a script, or a built-in model, once for each variant. Exit 1 if one fails, loses a strategy or is faulty.

    A variant is `baseline`, or strategies joined by +, each with any settings: gm:k_steps=8,avg=false+recompute.
    A script's own strategy is `as-written`, the default, and as-written+recompute adds to it.
    """
    if scripts := [name for name in variants if name.endswith(".py")]:
        raise ProgdiffError(f"put -- before the script, as in `progdiff run gm -- {scripts[0]}`")
    named = read_variants(
        list(variants),
        chosen["config"],
        list(chosen["shared"]),
        AS_WRITTEN if chosen["script"] else None,
        chosen["switch"],
    )
    if resumed := chosen["resume_as"]:
        chosen["resume_as"] = read_variants([resumed], chosen["config"], [], AS_WRITTEN, chosen["switch"])[0]
    is_watched = tui and output_format is None
    if is_watched and not output.is_interactive():
        raise ProgdiffError("--tui needs a terminal")
    if is_watched and against:
        raise ProgdiffError("--against prints its answer, so leave --tui out")

    def train(plan: Plan) -> list[RunRecord]:
        if not is_watched:
            with running.live_progress(plan.steps) as progress:
                return session.run(plan, progress)
        from progdiff_tui.app import watch

        with running.ending_cleanly():
            return watch(lambda progress: session.run(plan, progress))

    if against and context.get_parameter_source("out") is ParameterSource.DEFAULT:
        chosen |= {"out": _OUT_OF_A_GATE, "overwrite": True}
    options = running.options_from(cluster=Cluster(nnodes, master, node_rank, host), **chosen)
    result = Gate(options, named, train).run(pin, against, exact)
    if output_format == "json":
        output.print_json(run_report.as_record(result))
    else:
        only_diff = result.diffs[0] if len(result.diffs) == 1 else None
        output.print_documents(output_format, run_report.documents_of(result), result.jobs, only_diff)
    return result.exit_status
