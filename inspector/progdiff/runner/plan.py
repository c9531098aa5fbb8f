"""Everything that is decided before a rank starts."""

import json
import os
import secrets
import shlex
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from progdiff.errors import ProgdiffError, StartsLauncher, unknown_name
from progdiff.ir.run import USUAL_STEPS, Settings
from progdiff.protocol.catalogue import MODELS
from progdiff.protocol.secrets import Secrets
from progdiff.protocol.task import SPARE_SECONDS, Task
from progdiff.runner import command_line, shell_script
from progdiff.runner.cluster import Cluster
from progdiff.runner.command_line import Command
from progdiff.runner.devices import choose_device
from progdiff.runner.downloads import own_cache
from progdiff.runner.environment import Environment, find_environment
from progdiff.runner.scratch import Scratch
from progdiff.runner.shell_script import Prepared
from progdiff.runner.variant import AS_WRITTEN, Variant
from progdiff.strategies.registry import all_strategies

Result = TypeVar("Result")
USUAL_RANKS = 2
_MAX_FOLDER_NAME = 200
_SHIPPED = Path(__file__).parents[1] / "worker" / "scripts"
_ARGUMENTS = ("one_card", "resume_with")
#: What a script decides for itself.
_MODEL_OPTIONS = ("model", "batch_size", "optimizer", "dropout", "seed")


@dataclass
class Options:
    """What the user chose. None means: choose for me."""

    #: The user's command. Without one, a script that we ship trains the model.
    script: list[str] = field(default_factory=list)
    #: Where it runs, if not here.
    directory: str | None = None
    model: str = "mlp"
    #: 0 takes them from the launcher's flags.
    ranks: int = 0
    steps: int | None = None
    batch_size: int = 8
    out: str = "runs"
    device: str = "auto"
    mode: str | None = None
    optimizer: str | None = None
    dropout: float | None = None
    seed: int = 0
    timeout: float = 180
    python: str | None = None
    build_only: bool = False
    shapes_only: bool = False
    #: In bytes, of one GPU.
    gpu_memory: int | None = None
    is_capture: bool = False
    #: Whether the command has been seen to start Paddle's launcher, so that it is followed as a shell script is.
    starts_launcher: bool = False
    overwrite: bool = False
    in_place: bool = False
    network: bool = False
    #: Whether a result is to say what it depends on, so that it can be reused.
    records_inputs: bool = False
    profile: bool = True
    equivalence: bool = True
    #: More of the script's arguments, for one card and for a restart.
    one_card: str = ""
    resume_with: str = ""
    #: The layout in which the job is restarted, if that is another.
    resume_as: Variant | None = None
    resume_ranks: int | None = None
    cluster: Cluster = field(default_factory=Cluster)
    #: The flags that gave settings, to repeat in a command that reproduces a failure.
    setting_flags: list[str] = field(default_factory=list)


@dataclass
class Plan:
    options: Options
    variants: list[Variant]
    environment: Environment
    mode: str
    model: str
    optimizer: str | None
    #: What the user's command comes to. It has no script if a built-in model is trained.
    prepared: Prepared
    #: What all of its tasks have in common.
    base: Task
    #: For what progdiff keeps between commands.
    cache: Path
    device: str = "cpu"
    #: Why the machine's GPUs are not used.
    why_not_gpus: str | None = None

    @property
    def job(self) -> Command:
        return self.prepared.command

    @property
    def steps(self) -> int:
        return USUAL_STEPS if self.options.steps is None else self.options.steps

    @cached_property
    def secrets(self) -> Secrets:
        flags = [word for flag in self.options.setting_flags for word in flag.replace("=", " ", 1).split()]
        return Secrets([*self.options.script, *self.job.script, *flags], os.environ | self.job.variables)

    def script_of(self, variant: Variant) -> list[str]:
        return self.job.script + variant.arguments

    def shipped_script(self, mode: str, variant: Variant, settings: Settings, **changes: Any) -> list[str]:
        options = self.options
        recipe = {name: getattr(options, name) for name in ("batch_size", "dropout", "seed")} | {"steps": self.steps}
        recipe |= {"model": self.model, "optimizer": self.optimizer, "strategies": variant.strategies}
        return [str(_SHIPPED / f"train_{mode}.py"), json.dumps(recipe | {"settings": settings} | changes)]

    def task(self, action: str, folder: Path, variant: Variant, settings: Settings, **changes: Any) -> Task:
        options = self.options
        task = replace(
            self.base,
            action=action,
            folder=str(folder.absolute()),
            script=self.script_of(variant) or self.shipped_script(self.mode, variant, settings),
            directory=self.job.directory if options.script else None,
            files_from=self.prepared.files_from,
            mode=self.mode,
            strategies=variant.strategies,
            keeps_written=variant.keeps_written,
            settings=settings,
            device=self.device,
            steps=self.steps,
            waits_for_updates=options.steps is None,
            # Several variants are set beside each other, and so make equally many steps.
            spare_seconds=SPARE_SECONDS * (options.steps is None and bool(options.script) and len(self.variants) == 1),
            runs_users_code=bool(options.script) or self.model not in MODELS,
            **{name: getattr(options, name) for name in ("ranks", "profile", "equivalence")},
        )
        return replace(task, **changes)

    def command(self, variant: str, build_only: bool | None = None) -> str:
        """A command that runs this variant alone, the same way."""
        options, usual = self.options, Options()
        words = [
            "progdiff",
            "run",
            AS_WRITTEN if options.is_capture else variant,
            *["--model", options.model] * (not options.script),
        ]
        words += ["--ranks", str(options.ranks), *(("--optimizer", self.optimizer) if self.optimizer else ())]
        for name in (
            "steps",
            "batch_size",
            "device",
            "mode",
            "dropout",
            "seed",
            "timeout",
            "python",
            "resume_ranks",
            *_ARGUMENTS,
        ):
            if getattr(options, name) != getattr(usual, name) and not (options.is_capture and name == "steps"):
                words += [f"--{name.replace('_', '-')}", str(getattr(options, name))]
        words += options.setting_flags + ["--build-only"] * (options.build_only if build_only is None else build_only)
        words += ["--resume-as", options.resume_as.name] if options.resume_as else []
        words += ["--in-place"] if options.in_place else []
        words += ["--network"] if options.network else []
        words += ["--shapes-only"] if options.shapes_only else []
        return self.secrets.as_command(words + (["--", *options.script] if options.script else []))


def _prepare(options: Options, base: Task) -> Prepared:
    for name in _MODEL_OPTIONS:
        if getattr(options, name) != getattr(Options, name):
            raise ProgdiffError(f"--{name.replace('_', '-')} is for built-in models; a script's arguments go after it")
    command = command_line.parse(Command([], options.directory or os.getcwd(), python=options.python), options.script)
    if options.starts_launcher:
        python = find_environment(command.python).python
        command = replace(command, script=[python, *command.script], is_shell=True)
    return shell_script.prepare(command, base) if command.is_shell else Prepared(command)


def _variables(command: Command) -> tuple[tuple[str, str], ...]:
    """Ranks are started from another folder than the script's, so relative paths would mean something else."""
    variables = dict(command.variables)
    if path := variables.get("PYTHONPATH", os.environ.get("PYTHONPATH")):
        entries = (os.path.normpath(os.path.join(command.directory, entry)) for entry in path.split(os.pathsep))
        variables["PYTHONPATH"] = os.pathsep.join(entries)
    if command.gpus:
        visible = (os.environ | variables).get("CUDA_VISIBLE_DEVICES")
        if visible and (unseen := [name for name in command.gpus.split(",") if name not in visible.split(",")]):
            raise ProgdiffError(f"the launcher is given GPU {unseen[0]}, which CUDA_VISIBLE_DEVICES={visible} hides")
        variables["CUDA_VISIBLE_DEVICES"] = command.gpus
    return tuple(variables.items())


def _model(name: str) -> str:
    if ":" not in name and not name.endswith(".py"):
        if name not in MODELS:
            raise unknown_name("model", name, MODELS)
        return name
    path, colon, function = name.rpartition(":")
    if not colon:
        raise ProgdiffError(f"{name}: name the function too, as in {name}:build")
    if not os.path.isfile(path):
        raise ProgdiffError(f"{path}: no such file")
    return f"{os.path.abspath(path)}:{function}"


def _mode(options: Options, variants: list[Variant], environment: Environment) -> str:
    strategies = {name for variant in variants for name in variant.strategies}
    modes = MODELS.get(options.model, ("static",))
    mode = options.mode
    if mode is None:
        mode = (
            "eager"
            if any(list(all_strategies()[name].modes) == ["eager"] for name in strategies)
            else "pir"
            if environment.is_paddle_3 and "pir" in modes
            else modes[0]
        )
    if mode not in modes:
        way_out = "" if options.model in MODELS else "; eager and PIR scripts go after --"
        raise ProgdiffError(f"the model {options.model} runs in {' or '.join(modes)} mode, not {mode}{way_out}")
    if mode == "pir" and not environment.is_paddle_3:
        raise ProgdiffError(
            f"--mode pir needs Paddle 3, and this is {environment.paddle}; install the paddle3 extra, or use --python"
        )
    available = [name for name, found in all_strategies().items() if mode in found.modes and found.requestable]
    for name in sorted(strategies - set(available)):
        if "static" not in all_strategies()[name].modes:
            raise ProgdiffError(f"{name} exists only in eager mode; use --mode eager")
        if not environment.is_paddle_3:
            raise ProgdiffError(f"{mode} mode has no {name}, only {', '.join(available)}; use --mode static")
        raise ProgdiffError(
            f"Paddle {environment.paddle} has no {name} in {mode} mode: it is a strategy of static Fleet, which only "
            "partly works on Paddle 3. Point --python at an environment with Paddle 2.6.2, or try --mode static"
        )
    return mode


def _optimizer(options: Options, variants: list[Variant], mode: str) -> str:
    """All variants share one, so that they compare fairly."""
    needs = {all_strategies()[name].optimizer for variant in variants for name in variant.strategies}
    return options.optimizer or ("momentum" if "momentum" in needs else "adam" if mode == "static" else "adamw")


@contextmanager
def planned(options: Options, variants: list[Variant]) -> Iterator[Plan]:
    """A plan holds the files that a shell script has prepared, until it is left."""
    with closing(Scratch()) as scratch:
        yield _make_plan(options, variants, scratch.folder)


def carry_out(options: Options, variants: list[Variant], work: Callable[[Plan], Result]) -> Result:
    """That a command starts the launcher shows only once it runs."""
    try:
        with planned(options, variants) as plan:
            return work(plan)
    except StartsLauncher:
        if options.starts_launcher or plan.job.is_of_a_shell or plan.job.is_launched:
            raise
    return carry_out(replace(options, starts_launcher=True), variants, work)


def _make_plan(options: Options, variants: list[Variant], scratch: Path) -> Plan:
    for name in _ARGUMENTS:
        try:
            if shlex.split(getattr(options, name)) and not options.script:
                raise ValueError("it takes a script's arguments, so name the script after --")
        except ValueError as error:
            raise ProgdiffError(f"--{name.replace('_', '-')}: {error}") from None
    if (options.resume_as or options.resume_ranks) and (
        not options.script or options.in_place or options.cluster.nodes > 1
    ):
        raise ProgdiffError("a restart in another layout needs a script after --, one machine, and no --in-place")
    if options.shapes_only:
        if options.mode not in (None, "eager") or options.device == "gpu" or options.cluster.nodes > 1:
            raise ProgdiffError("--shapes-only runs an eager script on this machine's CPUs, whatever its ranks")
        options = replace(options, build_only=True, mode="eager", device="cpu")
    cache = own_cache(scratch)
    base = Task(
        "shell",
        str(scratch / "shell"),
        runs_users_code=True,
        in_place=options.in_place,
        network=options.network,
        kept_downloads=[str(scratch / "downloads"), str(cache / "downloads")],
        salt=secrets.token_hex(16) if options.records_inputs else "",
        timeout=options.timeout,
    )
    prepared = _prepare(options, base) if options.script else Prepared(Command([]))
    command = prepared.command
    options = replace(
        options, ranks=options.ranks or command.ranks or USUAL_RANKS, python=options.python or command.python
    )
    if not options.script and any(variant.switches for variant in variants):
        raise ProgdiffError("a switch stands for a script's own arguments; name the script after --")
    model, names = _model(options.model), [variant.name for variant in variants]
    if not options.script and any(variant.keeps_written for variant in variants):
        raise ProgdiffError(f"{AS_WRITTEN} is a script's own strategy; name the script after --")
    for name in names:
        if names.count(name) > 1:
            raise ProgdiffError(f"the variant '{name}' is named twice")
        is_hidden = name.startswith(".") and not options.is_capture
        if "/" in name or is_hidden or not 0 < len(name) <= _MAX_FOLDER_NAME:
            raise ProgdiffError(f"the variant '{name}' cannot be a folder's name; name it in a settings file")
    options = replace(options, cluster=options.cluster.resolved())
    if options.ranks % options.cluster.nodes:
        raise ProgdiffError(f"{options.ranks} ranks do not divide over {options.cluster.nodes} nodes")
    environment = replace(find_environment(options.python), given=_variables(command))
    if environment.only_builds and not options.build_only:
        raise ProgdiffError(
            f"progdiff builds programs with Paddle {environment.paddle} but cannot train them; pass --build-only"
        )
    mode = options.mode or "auto" if options.script else _mode(options, variants, environment)
    optimizer = None if options.script else _optimizer(options, variants, mode)
    plan = Plan(options, variants, environment, mode, model, optimizer, prepared, base, cache)
    if options.device == "gpu" or not (options.build_only and (options.script or mode == "static")):
        plan.device, plan.why_not_gpus = choose_device(
            environment, options.device, options.ranks // options.cluster.nodes
        )
    return plan
