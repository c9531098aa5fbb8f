"""What a run's numbers may depend on, beside its code: arguments, variables, libraries and the machine."""

import os
import platform
import re
import sys
from pathlib import Path

from progdiff.ir.run import RunSetting
from progdiff.protocol.task import Task
from progdiff.runner.devices import list_gpus
from progdiff.runner.plan import Plan

_OF_NUMBERS = ("FLAGS_", "NCCL_", "NVIDIA_TF32", "CUBLAS_", "CUDNN_", "OMP_NUM", "MKL_", "PYTHONHASHSEED")
_PACKAGE = re.compile(r"(.+?)-(\d[^-]*?)(?:-py.*)?\.\w+-info")


def _arguments(words: list[str]) -> dict[str, str]:
    """By their flags, and else by their places."""
    named, flag = dict[str, str](), None
    for at, word in enumerate(words):
        if word.startswith("--"):
            flag, _, named[word.partition("=")[0]] = word.partition("=")
        elif flag:
            named[flag] = f"{named[flag]} {word}".lstrip()
        else:
            named[f"argument {at}" if at else "script"] = word
    return named


def _processor() -> str:
    described = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    return next(iter(re.findall(r"model name\s*: (.*)", described)), platform.machine())


def setting_of(plan: Plan, task: Task, read_by_script: list[str]) -> RunSetting:
    environment, options = os.environ | plan.job.variables, plan.options
    names = {*read_by_script, *plan.job.variables, *(name for name in environment if name.startswith(_OF_NUMBERS))}
    names -= {"PYTHONPATH", "PATH", "PWD", "HOME", "USER"}
    variables = {
        f"${name}": environment[name] for name in sorted(names - plan.secrets.variables) if name in environment
    }
    gpus = list_gpus(dict(plan.environment.given).get("CUDA_VISIBLE_DEVICES")) if task.device == "gpu" else []
    arguments = _arguments(plan.secrets.in_words(task.script)) if options.script else {"model": Path(plan.model).name}
    packages = filter(None, map(_PACKAGE.fullmatch, plan.environment.packages))
    return {
        "arguments": arguments,
        "variables": plan.secrets.in_json(variables),
        "libraries": {package[1]: package[2] for package in packages},
        "machine": {
            "kind": task.device,
            "device": gpus[0].description if gpus else _processor(),
            "Paddle": plan.environment.paddle,
        },
    }
