"""progdiff check"""

import click

from progdiff.checks.findings import SEVERITIES
from progdiff.checks.run import all_rules, check, expected
from progdiff.cli import output
from progdiff.judge.run import judge_again
from progdiff.readers.load import Loader
from progdiff.report.check_report import check_document


def _rule_names(context: click.Context, parameter: click.Parameter, incomplete: str) -> list[str]:
    return [name for name in all_rules() if name.startswith(incomplete)]


@click.command("check")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=click.Path(allow_dash=True, readable=False))
@output.format_option
@click.option("--expect", metavar="VARIANT", help="The strategies that were asked for, as in gm+recompute.")
@click.option("--select", multiple=True, metavar="RULE", shell_complete=_rule_names, help="Run only these rules.")
@click.option("--ignore", multiple=True, metavar="RULE", shell_complete=_rule_names, help="Leave these rules out.")
@click.option(
    "--fail-on",
    type=click.Choice(SEVERITIES),
    default="error",
    show_default=True,
    help="The mildest finding that exits 1.",
)
@output.partial_option
def command(
    paths: tuple[str, ...],
    output_format: str | None,
    expect: str | None,
    select: tuple[str, ...],
    ignore: tuple[str, ...],
    fail_on: str,
    partial: bool,
) -> int:
    """Find hangs and silent wrong results in dumps, or the cause in a launch's logs. Exit 1 on an error.

    Several paths are the log folders of one launch's nodes.
    """
    chosen, left_out = ([name for given in names for name in given.split(",")] for names in (select, ignore))
    request = expected(expect)
    job = Loader.load_nodes(paths) if len(paths) > 1 else Loader(partial).load(paths[0], logs_suffice=True)
    judge_again(job)
    result = check(job, request, chosen, left_out)
    if output_format == "json":
        from progdiff.report import as_json

        output.print_json(as_json.check_document(result))
    else:
        output.print_documents(output_format, [check_document(result)])
    return int(any(SEVERITIES.index(finding.severity) <= SEVERITIES.index(fail_on) for finding in result.findings))
