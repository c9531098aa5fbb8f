"""progdiff doctor"""

import sys
from dataclasses import asdict
from typing import Any

import click

from progdiff.cli import output, running
from progdiff.errors import ProgdiffError
from progdiff.report.document import Document, Line, line
from progdiff.runner.devices import Obstacle, list_gpus, try_devices
from progdiff.runner.environment import Environment, find_environment
from progdiff.runner.self_test import Trial, self_test


def _modes(environment: Environment) -> dict[str, str]:
    if environment.only_builds:
        return {"static": "is built and checked, not trained (capture, --build-only)"}
    if environment.is_paddle_3:
        pir = "works" if environment.release >= (3, 3) else "is built and checked; on CPUs only Paddle 3.3 trains it"
        return {"static": "works in part (--mode static); Paddle 2.6.2 has all of it", "pir": pir, "eager": "works"}
    return {"static": "works", "pir": "needs Paddle 3", "eager": "works"}


def _examine(environment: Environment) -> dict[str, Obstacle | None]:
    """What stands in the way of each device, by its name."""
    if environment.only_builds:
        return {}
    gpus = list_gpus()
    found = {"2 CPU ranks": try_devices(environment, "cpu", 2, [])}
    found |= {f"GPU {gpu.id} ({gpu.description})": try_devices(environment, "gpu", 1, [gpu]) for gpu in gpus}
    usable = [gpu for gpu, obstacle in zip(gpus, list(found.values())[1:]) if obstacle is None]
    if len(usable) > 1:
        found[f"{len(usable)} GPUs together"] = try_devices(environment, "gpu", len(usable), usable)
    return found


def _device_lines(name: str, obstacle: Obstacle | None) -> list[Line]:
    if obstacle is None:
        return [line(f"{name}: ", ("usable", "ok"))]
    return [
        line(f"{name}: ", ("not usable", "error"), f": {obstacle.reason}", hang=2),
        line(f"  To mend it: {obstacle.remedy}", hang=2),
    ]


def _trial_lines(trial: Trial) -> list[Line]:
    told = f"  {trial.job:<16} 2 {trial.device.upper()} ranks  {trial.got:<9} {trial.seconds:3.0f} s"
    if trial.passed:
        return [line(("pass", "ok"), told)]
    return [line(("FAIL", "error"), told), line(f"      expected {trial.expected}: {trial.said}", hang=6)]


@click.command("doctor")
@click.option("--python", metavar="PATH", help="The Python, or virtual environment, whose Paddle to try.")
@click.option("--self-test", "tests_itself", is_flag=True, help="Also train sound and faulty jobs on the devices.")
@output.format_option
def command(python: str | None, tests_itself: bool, output_format: str | None) -> int:
    """Say which Paddle is there, what works with it, and how to mend the rest. Exit 1 if something does not work.

    Each device really runs a matrix product, a convolution and an all-reduce.
    """
    facts: dict[str, Any] = {"python": python or sys.executable, "paddle": None, "problem": None, "modes": {}}
    document, devices = Document("progdiff doctor"), {}
    trials: list[Trial] = []
    try:
        environment = find_environment(python)
    except ProgdiffError as error:
        facts["problem"] = str(error)
        document.add("Paddle", line((str(error), "error")), line("Reading, diffing and checking dumps need no Paddle."))
    else:
        with running.ending_cleanly():
            devices = _examine(environment)
            if tests_itself:
                has_gpus = any(name.endswith("together") and not obstacle for name, obstacle in devices.items())
                trials = self_test(python, "gpu" if has_gpus else "cpu")
        facts |= {"python": environment.python, "paddle": environment.paddle, "modes": _modes(environment)}
        build = "GPU" if environment.has_cuda_build else "CPU"
        document.add("Paddle", line(f"{environment.paddle}, {build} build, in {environment.python}"))
        problems = environment.package_problems.values()
        facts["problem"] = ". ".join(problems) or None
        document.add("Packages", *(line((problem, "error")) for problem in problems))
        document.add("Modes", *(line(f"{mode} {state}") for mode, state in facts["modes"].items()))
        no_gpu = [line("no GPU: nvidia-smi lists none, so ranks run on CPUs")] * (len(devices) == 1)
        document.add("Devices", *(found for item in devices.items() for found in _device_lines(*item)), *no_gpu)
    if trials:
        document.add("Self-test", *(told for trial in trials for told in _trial_lines(trial)))
        facts["self_test"] = list(map(asdict, trials))
    if output_format == "json":
        rows = [
            {"name": name, "usable": not found, **(asdict(found) if found else {})} for name, found in devices.items()
        ]
        output.print_json(facts | {"devices": rows})
    else:
        output.print_documents(output_format, [document])
    return int(bool(facts["problem"]) or any(devices.values()) or not all(trial.passed for trial in trials))
