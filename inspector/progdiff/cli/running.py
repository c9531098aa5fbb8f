"""What `run`, `matrix` and `capture` share: their options, live progress, and ending cleanly."""

import os
import re
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import click

from progdiff.cli import output
from progdiff.ir.run import USUAL_STEPS
from progdiff.protocol.catalogue import MODELS, MODES, OPTIMIZERS
from progdiff.protocol.events import Event
from progdiff.report.document import printable
from progdiff.runner.cluster import Cluster
from progdiff.runner.plan import USUAL_RANKS, Options
from progdiff.runner.variant import AS_WRITTEN
from progdiff.runner.workers import Progress
from progdiff.strategies.registry import all_strategies

_POSITIVE = click.IntRange(min=1)


def _variant_names() -> list[str]:
    requestable = (found for found in all_strategies().values() if found.requestable)
    return ["baseline", AS_WRITTEN, *(name for found in requestable for name in (*found.aliases, found.name))]


class ScriptCommand(click.Command):
    """What follows `--` is a script and its arguments. The command gets them as `script`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        at = args.index("--") if "--" in args else len(args)
        script = args[at + 1 :]
        if script and not os.path.isfile(script[0]) and re.split("[+:]", script[0])[0] in _variant_names():
            at, script = len(args), []  # variants may follow `--` too, as any argument may
        rest = super().parse_args(ctx, args[:at])
        ctx.params["script"] = script
        return rest


def complete_variant(context: click.Context, parameter: click.Parameter, incomplete: str) -> list[str]:
    done, plus, last = incomplete.rpartition("+")
    return [done + plus + name for name in _variant_names() if name.startswith(last)]


def _complete_model(context: click.Context, parameter: click.Parameter, incomplete: str) -> list[str]:
    return [name for name in MODELS if name.startswith(incomplete)]


def _size(context: click.Context, parameter: click.Parameter, text: str | None) -> int | None:
    """A GPU that is sold as 80 GB has 80 GiB."""
    if text is None:
        return None
    if not (given := re.fullmatch(r"(\d+(?:\.\d+)?) ?([MGT])(?:i?B)?", text.strip(), re.IGNORECASE)) or not float(
        given[1]
    ):
        raise click.BadParameter(f"'{text}' is no size; give it with its unit, as in 80G or 512M")
    return int(float(given[1]) * 1024 ** ("MGT".index(given[2].upper()) + 2))


rank_options: Callable[[Any], Any] = output.options(
    click.option("--ranks", type=_POSITIVE, help=f"Ranks in all. [default: the launcher's, or {USUAL_RANKS}]"),
    click.option(
        "--mode", type=click.Choice(MODES), help="Static Fleet, Paddle 3's PIR, or eager. [default: one that works]"
    ),
    click.option("--python", metavar="PATH", help="The Python, or virtual environment, whose Paddle to use."),
    click.option(
        "--timeout",
        type=click.FloatRange(min=0, max=1e6, min_open=True),
        default=Options.timeout,
        show_default=True,
        help="Seconds without progress after which ranks count as hung.",
    ),
    click.option("--shapes-only", is_flag=True, help="Step an eager script at its real size, with no real values."),
    click.option(
        "--gpu-memory", metavar="SIZE", callback=_size, help="Say whether it fits a GPU of this size, as in 80G."
    ),
    click.option("--overwrite", is_flag=True, help="Replace job folders that progdiff wrote before."),
    click.option("--in-place", is_flag=True, help="Let the script change your files, as it would on its own."),
    click.option("--network", is_flag=True, help="Let the script change what is on servers, at each of its starts."),
    output.format_option,
)
training_options: Callable[[Any], Any] = output.options(
    click.option(
        "--model",
        default=Options.model,
        show_default=True,
        shell_complete=_complete_model,
        help=f"{', '.join(MODELS)}, or file.py:function.",
    ),
    click.option("--steps", type=_POSITIVE, help=f"[default: {USUAL_STEPS}, and more while they are quick]"),
    click.option(
        "--batch-size",
        type=_POSITIVE,
        default=Options.batch_size,
        show_default=True,
        help="Samples for each rank and step.",
    ),
    click.option(
        "--optimizer",
        type=click.Choice(OPTIMIZERS, case_sensitive=False),
        help="[default: Adam, or Momentum if a variant needs it]",
    ),
    click.option("--dropout", type=click.FloatRange(0, 1, max_open=True), help="A built-in model's dropout rate."),
    click.option("--seed", type=click.IntRange(0, 2**30), default=Options.seed, show_default=True),
    click.option(
        "--set", "shared", multiple=True, metavar="NAME=VALUE", help="A setting for every variant that has it."
    ),
    click.option(
        "--switch",
        multiple=True,
        metavar="NAME=ARGS",
        help="A name for some of the script's arguments, to use in variants.",
    ),
    click.option("--config", type=click.Path(dir_okay=False), help="A TOML or YAML file of variants and settings."),
    click.option("--device", type=click.Choice(["auto", "gpu", "cpu"]), default="auto", show_default=True),
    click.option("--build-only", is_flag=True, help="Build, dump and check, but do not train."),
    click.option("--profile/--no-profile", default=True, help="Time each op, in extra steps after training."),
    click.option("--equivalence/--no-equivalence", default=True, help="Compare with one card, and with a restart."),
    click.option("--one-card", default="", metavar="ARGS", help="More of the script's arguments, to run on one card."),
    click.option("--resume-with", default="", metavar="ARGS", help="The script's arguments that make it resume."),
)


def options_from(
    shared: tuple[str, ...],
    switch: tuple[str, ...],
    config: str | None,
    cluster: Cluster | None = None,
    **chosen: Any,
) -> Options:
    flags = [part for setting in shared for part in ("--set", setting)] + (["--config", config] if config else [])
    flags += [part for text in switch for part in ("--switch", text)]
    return Options(**chosen, cluster=cluster or Cluster(), setting_flags=flags)


@contextmanager
def ending_cleanly() -> Iterator[None]:
    """Treat `kill` and a closed terminal like Ctrl-C, and let nothing interrupt the clean-up that follows."""
    signals = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

    def interrupt(number: int, frame: object) -> None:
        for found in signals:
            signal.signal(found, signal.SIG_IGN)
        raise KeyboardInterrupt

    # nohup has asked for hang-ups to be ignored.
    wanted = [number for number in signals if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, interrupt) for number in wanted}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _show(text: str) -> None:
    """The run goes on if nobody reads its progress any more."""
    try:
        sys.stderr.write(text)
        sys.stderr.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


@contextmanager
def live_progress(steps: int) -> Iterator[Progress]:
    """Progress goes to stderr: one line that rewrites itself on a terminal, a few lines in a log."""
    is_terminal = sys.stderr.isatty()
    shown: dict[str, int] = {}

    def say(text: str, stays: bool = False) -> None:
        _show(f"\r\x1b[K{printable(text)[:110]}" + "\n" * stays if is_terminal else printable(text) + "\n")

    def progress(name: str, event: Event | None) -> None:
        if event is None:
            return
        kind = event["kind"]
        if kind == "published":
            say(f"{name}: {event['record']['verdict']} → {event['folder']}", stays=True)
        elif kind == "outdated":
            say(f"{name}: running again, since {event['reason']}", stays=True)
        elif kind == "comparing":
            say(f"{name}: comparing with one card")
        elif kind == "started" and is_terminal:
            say(f"{name}: building rank {event['rank']}")
        elif kind == "step" and "loss" in event and event["rank"] <= shown.get(name, event["rank"]):
            shown[name] = event["rank"]  # the first of the ranks that compute a loss
            if is_terminal or (event["step"] % max(steps // 4, 1) == 0 and event["step"] <= steps):
                metrics = "".join(
                    f"  {label.replace('_', ' ')} {value:.4g}" for label, value in event.get("metrics", {}).items()
                )
                say(
                    f"{name}: step {event['step']}/{max(steps, event['step'])}  "
                    f"rank {event['rank']} loss {event['loss']:.4f}{metrics}"
                )

    if is_terminal:
        say("starting Paddle")
    try:
        with ending_cleanly():
            yield progress
    finally:
        _show("\r\x1b[K" * is_terminal)
