"""While a shell script is being read: notes its calls of Python, and has `true` run in their place."""

import os
import re
import shutil
import struct
from collections.abc import Callable
from typing import Any

from progdiff.sandbox.tracee import Tracee

_PYTHON = re.compile(rb"python[\d.]*|fleetrun")
_POINTER = struct.Struct("P")


def _texts(tracee: Tracee, address: int) -> list[str]:
    texts: list[str] = []
    while address and (pointer := _POINTER.unpack(tracee.read(address + len(texts) * _POINTER.size, _POINTER.size))[0]):
        texts.append(tracee.text_at(pointer))
    return texts


def _starts_python(program: str) -> bool:
    with open(program, "rb") as file:
        first = file.readline(300)
    words = [os.fsencode(program), *(first.split() if first.startswith(b"#!") else ())]
    return any(_PYTHON.fullmatch(os.path.basename(word)) for word in words)


class Holding:
    def __init__(self, first_held: int, on_call: Callable[[dict[str, Any]], None]) -> None:
        """The calls before that one run."""
        self._to_pass, self._on_call = first_held, on_call
        #: The processes that have been let through. What they start is their own business.
        self._running: set[int] = set()

    def _is_inside_python(self, process: int) -> bool:
        while process > 1 and process not in self._running:
            with open(f"/proc/{process}/stat") as status:
                process = int(status.read().rpartition(")")[2].split()[1])
        return process > 1

    def holds(self, tracee: Tracee, program: str, real: str, directory: str) -> bool:
        if not os.access(real, os.X_OK) or not (
            _PYTHON.fullmatch(os.fsencode(os.path.basename(program))) or _starts_python(real)
        ):
            return False
        arguments = _texts(tracee, tracee.arguments[1])
        # The shell needs the answers of these.
        is_a_question = not {"-c", "-", "-V", "--version", "pip"}.isdisjoint(arguments[1:3]) or len(arguments) < 2
        if self._is_inside_python(tracee.thread):
            return False
        if is_a_question or self._to_pass:
            self._to_pass -= not is_a_question
            self._running.add(tracee.thread)
            return False
        variables = dict(text.partition("=")[::2] for text in _texts(tracee, tracee.arguments[2]))
        self._on_call({"program": program, "arguments": arguments, "variables": variables, "directory": directory})
        tracee.set_argument(0, os.fsencode(shutil.which("true") or "/bin/true"))
        return True
