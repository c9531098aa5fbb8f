"""Runs a shell script up to its job, and stops it there. Every start of the job sees the files that it had left.

The job is the launcher, or else the first Python script that starts ranks or makes an optimizer. If that script had
already changed a file when it showed itself, the shell script runs once more, and is stopped before it starts.
"""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from progdiff.errors import ProgdiffError
from progdiff.protocol.secrets import Secrets
from progdiff.protocol.task import Task, work_folder
from progdiff.runner.command_line import Command, parse
from progdiff.runner.environment import BOOT
from progdiff.runner.guarding import guarded
from progdiff.runner.processes import POLL_SECONDS, end_tree, remedy_for_denials

#: The shell's own.
_NOT_PASSED_ON = ("_", "SHLVL", "OLDPWD")


@dataclass
class Prepared:
    """A job, and what a shell script did before it."""

    command: Command
    #: The folder of the task whose files it starts from.
    files_from: str | None = None
    journal: dict[str, list[Any]] = field(default_factory=dict)


def _run(shell: Command, task: Task) -> dict[str, list[Any]]:
    """The guard's journal, with a call of Python in it."""
    work = work_folder(task.folder)
    python = Path(shell.python or sys.executable)
    path = os.pathsep.join([str(python / "bin" if python.is_dir() else python.parent), os.environ.get("PATH", "")])
    with guarded(task, []) as (task, guard), (work / "shell.log").open("wb") as output:
        joining = json.dumps([task.guard, str(work), task.has_private_files])
        process = subprocess.Popen(
            [sys.executable, "-I", "-S", BOOT, "guarded", joining, *shell.script],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            cwd=shell.directory,
            env=os.environ | {"PATH": path} | shell.variables,
            start_new_session=True,
        )
        deadline, journal = time.monotonic() + task.timeout, guard.journal
        try:
            while not (journal["jobs"] or journal["all_have_ended"]) and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS / 5)
                guard.check()
        finally:
            guard.close()
            end_tree(process)
    if journal["jobs"] or (journal["calls"] and journal["all_have_ended"] and task.job_number is None):
        return journal
    secrets = Secrets(shell.script, os.environ | shell.variables)
    said = (work / "shell.log").read_text(errors="replace").strip().rpartition("\n")[2] or "it printed nothing"
    why = said if journal["all_have_ended"] else f"it was still running after {task.timeout:g} s; raise --timeout"
    told = f"{' '.join(shell.script[:2])} did not get to a command that starts Python's job: {why}"
    raise ProgdiffError(secrets.in_text(told + remedy_for_denials(journal)))


def prepare(shell: Command, task: Task) -> Prepared:
    """`task` has a folder that does not exist yet, and what the user allows."""
    first = replace(task, in_place=False)
    journal = _run(shell, first)
    # Where none showed itself, the last one gets its run, and with it a report of why it does not train.
    job = journal["jobs"][0] if journal["jobs"] else {"number": len(journal["calls"]) - 1, "has_changed_files": True}
    if job["has_changed_files"] or task.in_place:
        task = replace(task, folder=f"{task.folder}-again", job_number=job["number"])
        looked_for, journal = journal["looked_for"], _run(shell, task)
        journal["looked_for"] += looked_for
    call = journal["calls"][journal["jobs"][0]["number"]]
    changed = {name: value for name, value in call["variables"].items() if os.environ.get(name) != value}
    changed = {name: value for name, value in changed.items() if name not in _NOT_PASSED_ON}
    start = replace(shell, directory=call["directory"], variables=changed, is_shell=False, is_of_a_shell=True)
    command = parse(start, [call["program"], *call["arguments"][1:]])
    if command.is_shell:
        raise ProgdiffError(f"the launcher starts the shell script {command.script[1]}; give the command inside it")
    return Prepared(command, None if task.in_place else task.folder, journal)
