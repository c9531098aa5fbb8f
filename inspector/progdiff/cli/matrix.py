"""progdiff matrix"""

from functools import partial
from typing import Any

import click

from progdiff.cli import output, running
from progdiff.errors import ProgdiffError
from progdiff.ir.run import RunRecord, json_safe
from progdiff.report.variants_report import matrix_document, smallest_failing
from progdiff.runner.matrix import combinations_of, run_matrix
from progdiff.runner.plan import Plan, carry_out
from progdiff.runner.variant import AS_WRITTEN, read_switches, read_variants


@click.command("matrix", cls=running.ScriptCommand)
@click.argument(
    "strategies", nargs=-1, metavar="[STRATEGY...] [-- SCRIPT.py [ARGS...]]", shell_complete=running.complete_variant
)
@running.training_options
@click.option(
    "--out", type=click.Path(), default="matrix", show_default=True, help="Gets a job folder for each combination."
)
@click.option("--max-size", type=click.IntRange(min=1), help="The most strategies in one combination.")
@running.rank_options
def command(strategies: tuple[str, ...], output_format: str | None, max_size: int | None, **chosen: Any) -> int:
    """Try every combination of these strategies or switches, or of a script's own, and explain those that fail.

    Each is built and checked; those with no known problem are then trained. Run it again to resume.
    """
    if not strategies and not chosen["script"]:
        raise ProgdiffError(
            "name the strategies to combine, as in `progdiff matrix gm recompute`, or a script after --"
        )
    read = partial(read_variants, config=chosen["config"], shared=list(chosen["shared"]), switch=chosen["switch"])
    switches = read_switches(chosen["config"], chosen["switch"])
    parts = list(strategies or switches)
    first = AS_WRITTEN if set(parts) <= switches.keys() else "baseline"
    variants = read(combinations_of(parts, max_size, first)) if parts else []

    def try_all(plan: Plan) -> list[RunRecord]:
        with running.live_progress(plan.steps) as progress:
            return run_matrix(plan, progress, max_size, read)

    records = carry_out(running.options_from(records_inputs=True, **chosen), variants, try_all)
    if output_format == "json":
        rows = [
            {
                key: record[key]
                for key in ("variant", "verdict", "status", "reason", "strategies", "warnings", "command")
            }
            | {
                "cost": record.get("cost"),
                "reused": record.get("reused", False),
                "problems": [
                    problem | {"smallest": other["variant"], "command": other["command"]}
                    for problem, other in smallest_failing(record, records)
                ],
            }
            for record in records
        ]
        output.print_json({"combinations": json_safe(rows)})
    else:
        output.print_documents(output_format, [matrix_document(records, chosen["out"])])
    return int(any(record["problems"] for record in records))
