"""Everything that is decided before a rank starts."""

import os
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from progdiff.errors import ProgdiffError, unknown_name
from progdiff.runner.catalogue import MODELS, STRATEGIES_OF_MODE
from progdiff.runner.environment import Environment, find_environment
from progdiff.runner.launcher import Cluster
from progdiff.runner.protocol import Settings, Task
from progdiff.runner.variant import Variant
from progdiff.strategies.registry import all_strategies

_MAX_FOLDER_NAME = 200


@dataclass
class Options:
    """What the user chose. None means: choose for me."""

    model: str = "mlp"
    ranks: int = 2
    steps: int = 12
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
    overwrite: bool = False
    profile: bool = True
    equivalence: bool = True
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
    optimizer: str
    device: str

    def folder(self, variant: Variant) -> Path:
        return Path(self.options.out) / variant.name

    def task(self, action: str, folder: Path, variant: Variant, settings: Settings, **changes: Any) -> Task:
        options = self.options
        fields = {
            name: getattr(options, name)
            for name in ("ranks", "steps", "batch_size", "dropout", "seed", "timeout", "profile")
        }
        fields |= {"mode": self.mode, "model": self.model, "optimizer": self.optimizer, "device": self.device}
        fields |= {"strategies": variant.strategies, "settings": settings, **changes}
        return Task(action, str(folder.absolute()), **fields)

    def command(self, variant: str) -> str:
        """A command that runs this variant alone, the same way."""
        options, usual = self.options, Options()
        words = [
            "progdiff",
            "run",
            variant,
            "--model",
            options.model,
            "--ranks",
            str(options.ranks),
            "--optimizer",
            self.optimizer,
        ]
        for name in ("steps", "batch_size", "device", "mode", "dropout", "seed", "timeout", "python"):
            if getattr(options, name) != getattr(usual, name):
                words += [f"--{name.replace('_', '-')}", str(getattr(options, name))]
        return shlex.join(words + options.setting_flags + ["--build-only"] * options.build_only)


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
            if "tensor_fusion" in strategies
            else "pir"
            if environment.is_paddle_3 and "pir" in modes
            else modes[0]
        )
    if mode not in modes:
        way_out = "" if options.model in MODELS else "; `progdiff capture` takes eager and PIR scripts"
        raise ProgdiffError(f"the model {options.model} runs in {' or '.join(modes)} mode, not {mode}{way_out}")
    if mode == "pir" and not environment.is_paddle_3:
        raise ProgdiffError(
            f"--mode pir needs Paddle 3, and this is {environment.paddle}; install the paddle3 extra, or use --python"
        )
    available = STRATEGIES_OF_MODE.get(mode, [name for name in all_strategies() if name != "tensor_fusion"])
    for name in sorted(strategies - set(available)):
        if name == "tensor_fusion":
            raise ProgdiffError("tensor_fusion exists only in eager mode; use --mode eager")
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


def make_plan(options: Options, variants: list[Variant]) -> Plan:
    model, names = _model(options.model), [variant.name for variant in variants]
    for name in names:
        if names.count(name) > 1:
            raise ProgdiffError(f"the variant '{name}' is named twice")
        if "/" in name or name.startswith(".") or not 0 < len(name) <= _MAX_FOLDER_NAME:
            raise ProgdiffError(f"the variant '{name}' cannot be a folder's name; name it in a settings file")
    cluster = options.cluster
    if options.ranks % cluster.nodes:
        raise ProgdiffError(f"{options.ranks} ranks do not divide over {cluster.nodes} nodes")
    if cluster.nodes > 1 and not (cluster.master or "").rpartition(":")[2].isdecimal():
        raise ProgdiffError("--nnodes needs --master HOST:PORT, the same on every node")
    environment = find_environment(options.python)
    mode = _mode(options, variants, environment)
    builds_alone = options.build_only and mode == "static"
    device = "cpu" if builds_alone else environment.choose_device(options.device, options.ranks // cluster.nodes)
    return Plan(options, variants, environment, mode, model, _optimizer(options, variants, mode), device)
