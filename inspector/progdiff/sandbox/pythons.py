"""The Pythons that a script starts: each gets `inside`, and a shell script is stopped at the one that is its job."""

import json
import os
import re
from typing import Any

from progdiff.sandbox.settings import GuardSettings, Journal
from progdiff.sandbox.tracee import POINTER, Tracee, fields_of
from progdiff.sandbox.view import View

_PYTHON = re.compile(rb"python[\d.]*|fleetrun")
_LAUNCHER = re.compile(r"(-m)?paddle\.distributed\.(fleet\.)?launch|(.*/)?fleetrun")
_SITE = os.path.join(os.path.dirname(__file__), "inside", "site")
#: With one of these, a Python only answers the shell or installs something.
_NO_SCRIPT = {"-c", "-", "-V", "--version", "pip"}


def _is_python(program: str, real: str) -> bool:
    if not os.path.isfile(real) or not os.access(real, os.X_OK | os.R_OK):
        return False
    with open(real, "rb") as file:
        first = file.readline(300)
    words = [os.fsencode(program), *(first.split() if first.startswith(b"#!") else ())]
    return any(_PYTHON.fullmatch(os.path.basename(word)) for word in words)


class Pythons:
    def __init__(self, settings: GuardSettings, view: View, journal: Journal) -> None:
        self._settings, self._view, self._journal = settings, view, journal
        #: By process: the call that started it, and how many changes the view had then.
        self._calls: dict[int, tuple[dict[str, Any], int]] = {}
        self._count = 0

    def see_start(self, tracee: Tracee, program: str, real: str, directory: str) -> None:
        if not _is_python(program, real):
            return
        pointers = {tracee.text_at(pointer): pointer for pointer in tracee.pointers(2)}
        variables = dict(text.partition("=")[::2] for text in pointers)
        if "PROGDIFF_INSIDE" in variables:  # a shim such as pyenv's is handing on to the real one
            return
        arguments = [tracee.text_at(pointer) for pointer in tracee.pointers(1)]
        if self._settings.python.looks_for_the_job and arguments[1:] and _NO_SCRIPT.isdisjoint(arguments[1:3]):
            self._see_call(tracee, {"program": program, "arguments": arguments, "variables": variables}, directory)
        elif any(map(_LAUNCHER.fullmatch, arguments[:6])):
            self._journal(launchers=program)
            tracee.is_held = True
        own = {
            "PYTHONPATH": os.pathsep.join(filter(None, (_SITE, variables.get("PYTHONPATH")))),
            "PYTHONDONTWRITEBYTECODE": "1",
            "PROGDIFF_INSIDE": json.dumps(self._settings.python),
        }
        kept = [pointer for text, pointer in pointers.items() if text.partition("=")[0] not in own]
        added = [tracee.push(os.fsencode(f"{name}={value}")) for name, value in own.items()]
        tracee.set_argument(2, b"".join(map(POINTER.pack, (*kept, *added, 0))))

    def _see_call(self, tracee: Tracee, call: dict[str, Any], directory: str) -> None:
        call |= {"directory": directory, "number": self._count}
        self._calls[tracee.thread], self._count = (call, self._view.changes), self._count + 1
        self._journal(calls=call)
        if call["number"] == self._settings.job_number or any(map(_LAUNCHER.fullmatch, call["arguments"][:6])):
            self.hold_as_the_job(tracee)

    def hold_as_the_job(self, tracee: Tracee) -> None:
        """The job is the nearest call of a script, from this process upwards."""
        process = int(fields_of(f"/proc/{tracee.thread}/status")["Tgid"])
        while process > 1 and process not in self._calls:
            process = int(fields_of(f"/proc/{process}/status")["PPid"])
        if process in self._calls:
            call, changes = self._calls[process]
            self._journal(jobs={"number": call["number"], "has_changed_files": changes != self._view.changes})
            tracee.is_held = True

    def see_end(self, process: int) -> None:
        self._calls.pop(process, None)
