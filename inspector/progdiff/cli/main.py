"""The `progdiff` command. `progdiff A B` is short for `progdiff diff A B`."""

import gc
import importlib
import io
import os
import sys

import click

import progdiff
from progdiff.errors import ProgdiffError, unknown_name
from progdiff.garbage import collect_seldom
from progdiff.report.document import printable

COMMANDS = ("diff", "show", "check", "passes", "run", "matrix", "capture", "doctor", "completion")
BAD_INPUT, INTERNAL_ERROR, INTERRUPTED, CLOSED_PIPE = 2, 70, 130, 141


class Commands(click.Group):
    """Imports only the command that is used."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"progdiff.cli.{cmd_name}").command
        return command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        first = args[0] if args else "--help"
        if args and first not in (*COMMANDS, "--help", "-h", "--version"):
            if (
                first.isalpha()
                and not os.path.exists(first)
                and "did you mean" in str(error := unknown_name("command", first, COMMANDS))
            ):
                raise ProgdiffError(f"{first}: no such file or directory, and {error}")
            args = ["diff", *args]
        return super().parse_args(ctx, args if args or ctx.resilient_parsing else [first])

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list["click.shell_completion.CompletionItem"]:
        from click.shell_completion import CompletionItem

        return super().shell_complete(ctx, incomplete) or [CompletionItem(incomplete, type="file")]


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(progdiff.__version__, message="progdiff %(version)s")
def cli() -> None:
    """See what PaddlePaddle's Fleet did to a training program.

    \b
    progdiff gm.txt gm_recompute.txt            compare two dumps or job folders
    progdiff run gm gm+recompute -- train.py    train a script under each variant, and compare
    progdiff check runs/gm                      find hangs and silent wrong results
    """


def _fail(message: str, status: int) -> int:
    click.echo(f"progdiff: {printable(message)}", err=True)
    return status


def run(arguments: list[str] | None = None) -> int:
    try:
        status = cli.main(arguments, prog_name="progdiff", standalone_mode=False) or 0
        sys.stdout.flush()
    except ProgdiffError as error:
        return _fail(str(error), BAD_INPUT)
    except click.ClickException as error:
        return _fail(" ".join(error.format_message().split()), BAD_INPUT)
    except (click.Abort, KeyboardInterrupt):
        return _fail("interrupted", INTERRUPTED)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return CLOSED_PIPE
    except MemoryError:
        return _fail("there is too little memory for this input", BAD_INPUT)
    except OSError as error:
        return _fail(f"{error.filename or 'output'}: {error.strerror or error}", BAD_INPUT)
    return int(status)


def main() -> None:
    collect_seldom()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        status = run()
    except Exception as error:
        if os.environ.get("PROGDIFF_DEBUG"):
            raise
        status = _fail(f"internal error: {error!r}; PROGDIFF_DEBUG=1 shows where", INTERNAL_ERROR)
    gc.freeze()
    sys.exit(status)
