"""The command with which a user starts a job, taken apart: a script or a module, behind any Python and launcher."""

import os
import re
import shutil
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

from progdiff.errors import ProgdiffError

_LAUNCHERS = ("paddle.distributed.launch", "paddle.distributed.fleet.launch")
_PYTHON = re.compile(r"python[\d.]*")
_SHELLS = ("bash", "sh", "zsh", "dash", "ksh")
_PYTHON_FLAGS_WITH_VALUES = ("-W", "-X")
_DEVICE_FLAGS = ("gpus", "devices", "selected_gpus", "xpus", "npus")


@dataclass
class Command:
    #: A file and its arguments, or `-m`, a module and its arguments. For a shell script, the shell comes first.
    script: list[str]
    directory: str = field(default_factory=os.getcwd)
    #: What it sets in the environment.
    variables: dict[str, str] = field(default_factory=dict)
    python: str | None = None
    is_launched: bool = False
    #: From the launcher's flags.
    ranks: int | None = None
    gpus: str | None = None
    is_shell: bool = False
    #: Whether a shell script gave it, which may have made its files first.
    is_of_a_shell: bool = False

    @property
    def name(self) -> str:
        return self.script[1] if self.script[0] == "-m" else os.path.basename(self.script[0])


def _interpreter_of(path: str) -> str:
    """What a file's first line says to run it with."""
    with open(path, "rb") as file:
        words = (
            file.readline(300).decode(errors="replace").removeprefix("#!").split() if file.peek(2)[:2] == b"#!" else []
        )
    return next((word for word in words if not word.startswith("-") and Path(word).name != "env"), "")


def _after_launcher(command: Command, words: list[str]) -> Command:
    """Each of the launcher's flags takes a value."""
    flags: dict[str, str] = {}
    while words and words[0].startswith("--"):
        name, equals, value = words[0][2:].partition("=")
        flags[name], words = (value, words[1:]) if equals else ("".join(words[1:2]), words[2:])
    if not words:
        raise ProgdiffError("the launcher's command names no script")
    if flags.get("run_mode", "collective") != "collective" or flags.keys() & {"servers", "server_num"}:
        raise ProgdiffError("the command starts parameter servers; progdiff runs collective jobs only")
    gpus = next(filter(None, map(flags.get, _DEVICE_FLAGS)), None)
    listed = gpus or command.variables.get("CUDA_VISIBLE_DEVICES") or os.environ.get("CUDA_VISIBLE_DEVICES")
    each = flags.get("nproc_per_node") or (listed and str(len(listed.strip(",").split(","))))
    nodes = flags.get("nnodes", "").partition(":")[0] or str(len(flags.get("ips", "").split(",")))
    if not (each or "1").isdecimal() or not nodes.isdecimal():
        raise ProgdiffError("the launcher's --nproc_per_node and --nnodes take whole numbers")
    ranks = int(each) * int(nodes) if each else None
    return parse(replace(command, is_launched=True, ranks=ranks, gpus=gpus), words)


def _after_python(command: Command, words: list[str]) -> Command:
    while words and words[0].startswith("-") and words[0][:2] not in ("-m", "-c"):
        words = words[2:] if words[0] in _PYTHON_FLAGS_WITH_VALUES else words[1:]
    if not words or words[0].startswith("-c") or words == ["-m"]:
        raise ProgdiffError("give Python a script or a module to run, as in `python train.py`")
    if words[0].startswith("-m"):
        module, *arguments = words[1:] if words[0] == "-m" else [words[0][2:], *words[1:]]
        if module in _LAUNCHERS:
            return _after_launcher(command, arguments)
        return replace(command, script=["-m", module, *arguments])
    if not os.path.isfile(os.path.join(command.directory, words[0])) and not command.is_of_a_shell:
        raise ProgdiffError(f"{words[0]}: no such script")
    return _after_launcher(command, words[1:]) if Path(words[0]).name == "fleetrun" else replace(command, script=words)


def parse(command: Command, words: list[str]) -> Command:
    """`command` has the folder, the variables and any Python that the words are to be read with."""
    first, rest = words[0], words[1:]
    name, local = Path(first).name, os.path.join(command.directory, first)
    if rest and re.match(r"[A-Za-z_]\w*=", first):
        return parse(replace(command, variables=command.variables | dict([first.split("=", 1)])), rest)
    if name in ("env", "nohup") and rest and not rest[0].startswith("-"):
        return parse(command, rest)
    if first == "-m" or first.endswith(".py"):
        return _after_python(command, words)
    if _PYTHON.fullmatch(name):
        return _after_python(replace(command, python=command.python or first), rest)
    if name == "fleetrun":
        return _after_launcher(command, rest)
    if name in _SHELLS:
        return replace(command, script=words, is_shell=True)
    beside_python = Path(command.python or sys.executable)
    folders = [beside_python / "bin", beside_python.parent, command.variables.get("PATH") or os.environ.get("PATH", "")]
    path = local if os.path.isfile(local) else shutil.which(first, path=os.pathsep.join(map(str, folders)))
    if path is None:
        raise ProgdiffError(f"{first}: no such script or command")
    interpreter = _interpreter_of(path)
    if Path(interpreter).name in _SHELLS or name.endswith(".sh"):
        return replace(command, script=[interpreter or "bash", path, *rest], is_shell=True)
    if _PYTHON.fullmatch(Path(interpreter).name) and os.path.isabs(interpreter) and path != local:
        return replace(command, script=[path, *rest], python=command.python or interpreter)
    if path != local and not _PYTHON.fullmatch(Path(interpreter).name):
        raise ProgdiffError(f"{first} is no Python or shell script; give the command that it would run")
    return replace(command, script=[first if path == local else path, *rest])
