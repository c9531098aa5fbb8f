"""The options and the printing that the commands share."""

import os
import shutil
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click

from progdiff.diff.fold import Filter
from progdiff.diff.result import Diff
from progdiff.ir.job import Job
from progdiff.ir.program import ROLE_NAMES
from progdiff.report.document import Document
from progdiff.strategies.registry import strategy_named

Command = TypeVar("Command", bound=Callable[..., Any])
_PIPE_WIDTH, _MAX_WIDTH = 120, 140


def options(*decorators: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def apply(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


format_option = click.option(
    "--format",
    "output_format",
    type=click.Choice(["text", "json", "markdown", "html"]),
    help="Print a report in this format.",
)
partial_option = click.option(
    "--partial", is_flag=True, help="Read what there is of a damaged dump, and mark the result partial."
)
exact_option = click.option("--exact", is_flag=True, help="Compare the values of runs bit for bit.")
batch_size_option = click.option(
    "--batch-size", type=click.IntRange(1, 2**31), help="What open batch dimensions are taken to be in the estimates."
)
filter_options: Callable[[Any], Any] = options(
    click.option("--role", multiple=True, type=click.Choice(ROLE_NAMES), help="Only ops of this role."),
    click.option(
        "--type",
        "--op-type",
        "op_type",
        multiple=True,
        metavar="PATTERN",
        help="Only ops of this type; * matches anything.",
    ),
    click.option("--cause", multiple=True, metavar="STRATEGY", help="Only ops due to this strategy, or to 'unknown'."),
    click.option("--block", multiple=True, type=int, help="Only ops of this block."),
    click.option("--collectives", is_flag=True, help="Only communication and sync ops."),
)


def make_filter(
    role: tuple[str, ...], op_type: tuple[str, ...], cause: tuple[str, ...], block: tuple[int, ...], collectives: bool
) -> Filter:
    causes = [None if name == "unknown" else strategy_named(name, requestable=False).name for name in cause]
    return Filter(role, op_type, causes, block, collectives)


def is_interactive() -> bool:
    return sys.stdin is not None and sys.stdin.isatty() and sys.stdout.isatty() and os.environ.get("TERM") != "dumb"


def print_json(document: dict[str, Any]) -> None:
    from progdiff.report import as_json

    sys.stdout.write(as_json.render({"schema": as_json.SCHEMA, **document}))


def print_documents(
    output_format: str | None,
    documents: Sequence[Document],
    jobs: Sequence[Job] = (),
    diff: Diff | None = None,
    curves: dict[str, list[tuple[int, float]]] | None = None,
) -> None:
    if output_format == "html":
        from progdiff.report import as_html

        whole = Document(documents[0].title, documents[0].subtitle, list(documents[0].sections))
        for document in documents[1:]:
            whole.heading(f"{document.title}   {document.subtitle}")
            whole.sections += document.sections
        sys.stdout.write(as_html.render(whole, jobs, diff, curves).encode("ascii", "xmlcharrefreplace").decode())
    elif output_format == "markdown":
        from progdiff.report import as_markdown

        sys.stdout.write("\n".join(map(as_markdown.render, documents)))
    else:
        from progdiff.report import as_text

        is_terminal = sys.stdout.isatty()
        width = min(shutil.get_terminal_size().columns, _MAX_WIDTH) if is_terminal else _PIPE_WIDTH
        colour = is_terminal and not os.environ.get("NO_COLOR")
        sys.stdout.write("\n".join(as_text.render(document, width, colour) for document in documents))
