"""Paddle's verbose log, which is the only place that names every eager op, forward and backward."""

import ctypes
import json
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from progdiff.readers.desc import dtype_named
from progdiff.runner.worker.compat import core
from progdiff.runner.worker.failures import CannotRun

_MARK = "progdiff-mark "
_RECORD_START = re.compile(rf"\n(?=[IWE]\d{{4}} \d\d:|{_MARK})")
_API = re.compile(r"(Running|Finish)[_ ]AD[_ ]API(?:[_ ]GRAD)?: (\w+)", re.IGNORECASE)
_BUCKET = re.compile(r"group \[(\d+)\] start fused_allreduce")
#: A slot opens; a tensor is described; or its autograd details, which describe other tensors, open or close.
_PIECE = re.compile(
    r"\(\s*(?P<slot>[\w\[\]]+) ?,|(?<!_)Name: (?P<name>[^,]*),(?P<body>(?:(?!Name: |ADInfo|"
    r"\(\s*[\w\[\]]+ ?,).)*)|(?P<open>ADInfo:\s*[\[{](?!\s*None))|(?P<close>StopGradient: \[ \d \])",
    re.DOTALL,
)
_ADDRESS = re.compile(r"(?:Impl_Ptr|[ ,]Ptr): ?(0x[0-9a-f]+)")
_TYPE = re.compile(r"Dtype: (\w+),.*?Shape: ([-\d, ]*)", re.DOTALL)


@dataclass(frozen=True)
class LoggedTensor:
    #: Addresses are reused, so one stands for whichever tensor was last written there.
    address: str
    name: str
    dtype: str
    shape: tuple[int, ...]


LoggedSlots = list[tuple[str, list[LoggedTensor]]]


@dataclass
class LoggedOp:
    api: str
    inputs: LoggedSlots
    outputs: LoggedSlots


def set_level(level: int) -> None:
    if hasattr(core, "set_vlog_level"):
        core.set_vlog_level(level)
        return
    # Paddle 2 has no switch, but its libraries export glog's own flag.
    root = os.path.dirname(os.path.dirname(core.__file__))
    for library in filter(os.path.exists, (f"{root}/base/libpaddle.so", f"{root}/libs/libphi.so")):
        try:
            ctypes.c_int.in_dll(ctypes.CDLL(library), "_ZN3fLI7FLAGS_vE").value = level
        except ValueError:
            raise CannotRun("this Paddle cannot switch its verbose log on; eager mode needs Paddle 3 here") from None


class Log:
    """Diverts stderr to a file while it is open. Marks keep their place among Paddle's lines."""

    def __init__(self) -> None:
        sys.stderr.flush()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115  closed by close()
        self._stderr = os.dup(2)
        os.dup2(self._file.fileno(), 2)

    def mark(self, **details: Any) -> None:
        os.write(2, f"\n{_MARK}{json.dumps(details)}\n".encode())

    def close(self) -> str:
        set_level(0)
        os.dup2(self._stderr, 2)
        os.close(self._stderr)
        with self._file:
            self._file.seek(0)
            return self._file.read().decode(errors="replace")


def _slots(text: str) -> LoggedSlots:
    slots: LoggedSlots = []
    depth = 0
    for piece in _PIECE.finditer(text):
        if piece["open"] or piece["close"]:
            depth += 1 if piece["open"] else -1
        elif depth == 0 and piece["slot"]:
            slots.append((piece["slot"], []))
        elif depth == 0 and slots and "Initialized: 0" not in piece["body"]:
            address, described = _ADDRESS.search(piece["body"]), _TYPE.search(piece["body"])
            if address and described:
                shape = tuple(map(int, re.findall(r"-?\d+", described[2])))
                slots[-1][1].append(LoggedTensor(address[1], piece["name"].strip(), dtype_named(described[1]), shape))
    return slots


def parse(text: str) -> Iterator[LoggedOp | dict[str, Any]]:
    """Ops as they finish, and marks."""
    running: list[str] = []
    # An op without a gradient is described only after it has been reported finished.
    undescribed: str | None = None
    described = False
    for record in _RECORD_START.split(text):
        if record.startswith(_MARK):
            yield json.loads(record[len(_MARK) :].partition("\n")[0])
        elif "Output: [" in record and "Input: [" in record and (name := undescribed or next(reversed(running), None)):
            inputs, _, outputs = record.partition("Output: [")
            yield LoggedOp(name, _slots(inputs), _slots(outputs))
            described, undescribed = undescribed is None, None
        elif api := _API.search(record):
            undescribed, described = None if api[1] == "Running" or described else api[2], False
            if api[1] == "Running":
                running.append(api[2])
            elif api[2] in running:
                del running[len(running) - 1 - running[::-1].index(api[2]) :]
        elif bucket := _BUCKET.search(record):
            yield {"bucket": int(bucket[1])}
