"""Finds the command that a shell script ends in, by running the script under a guard that holds Python back.

The first pass skips every Python script and notes it. If the job is not the first of them, a second pass runs those
before it, which prepare its data. Every start of the job then sees the files that the shell script left.
"""

import contextlib
import os
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

from progdiff.errors import ProgdiffError
from progdiff.protocol.task import Task, work_folder
from progdiff.runner import private_files
from progdiff.runner.command_line import Command, parse
from progdiff.runner.environment import BOOT
from progdiff.runner.processes import POLL_SECONDS, end_tree, last_words
from progdiff.runner.starts import guarded

#: The shell's own.
_NOT_PASSED_ON = ("_", "SHLVL", "OLDPWD")


def _commands(task: Task, shell: Command) -> list[Command | None]:
    """Each call of Python so far. None if it cannot be a job."""
    commands: list[Command | None] = []
    for call in private_files.held_back(task.folder):
        changed = {name: value for name, value in call["variables"].items() if os.environ.get(name) != value}
        changed = {name: value for name, value in changed.items() if name not in _NOT_PASSED_ON}
        start = replace(shell, directory=call["directory"], variables=changed, is_shell=False, is_of_a_shell=True)
        commands.append(None)
        with contextlib.suppress(ProgdiffError):
            commands[-1] = parse(start, [call["program"], *call["arguments"][1:]])
    return commands


def _run(shell: Command, task: Task, first_held: int) -> list[Command | None]:
    """It is stopped at the launcher, since what follows may wait for the job, or for ever."""
    log = work_folder(task.folder) / "shell.log"
    python = Path(shell.python or sys.executable)
    path = os.pathsep.join([str(python / "bin" if python.is_dir() else python.parent), os.environ.get("PATH", "")])
    with guarded(replace(task, extra={"first_held": first_held}), []) as (task, _), log.open("wb") as output:
        process = subprocess.Popen(
            [sys.executable, "-I", "-S", BOOT, "guarded", task.to_json(), *shell.script],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            cwd=shell.directory,
            env=os.environ | {"PATH": path} | shell.variables,
            start_new_session=True,
        )
        deadline = time.monotonic() + task.timeout
        try:
            while process.poll() is None and time.monotonic() < deadline:
                commands = _commands(task, shell)
                if any(found and found.is_launched for found in commands) or (first_held and commands):
                    break
                time.sleep(POLL_SECONDS)
            time.sleep(POLL_SECONDS * 4 * (not _commands(task, shell)))  # it may have gone to the background
        finally:
            end_tree(process)
    commands = _commands(task, shell)
    if not any(commands):
        said = log.read_text(errors="replace").strip().rpartition("\n")[2] or last_words(log)
        raise ProgdiffError(f"{' '.join(shell.script[:2])} did not get to a command that starts Python: {said}")
    return commands


def resolve(shell: Command, scratch: Path, timeout: float, in_place: bool) -> tuple[Command, str | None]:
    """The job's command, and the folder of the task whose files it starts from."""
    task = Task("shell", str(scratch / "look"), runs_users_code=True, timeout=timeout)
    commands = _run(shell, task, 0)
    jobs = [at for at, found in enumerate(commands) if found]
    chosen = next((at for at, found in enumerate(commands) if found and found.is_launched), jobs[-1])
    if chosen or in_place:
        task = replace(task, folder=str(scratch / "prepare"), in_place=in_place)
        commands = _run(shell, task, chosen)
    command = next(filter(None, commands))
    if command.is_shell:
        raise ProgdiffError(f"the launcher starts the shell script {command.script[1]}; give the command inside it")
    return command, None if in_place else task.folder
