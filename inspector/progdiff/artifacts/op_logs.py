"""Paddle's logs of each op's results: md5 sums, with their stack log, and the tensor checker's `[PRECISION]` lines."""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from pathlib import Path

from progdiff.artifacts.result import CHECKSUMS, PRECISION
from progdiff.errors import ProgdiffError
from progdiff.ir.operands import in_short, line_in
from progdiff.ir.program import dtype_bytes
from progdiff.readers import source

_CHECKSUM = re.compile(r"^[ \t]*([^\s:]{1,300}):([0-9a-f]{32})[ \t]*$", re.MULTILINE)
_CUT_CHECKSUM = re.compile(r"\S+:[0-9a-f]{1,31}")
_RESULT = re.compile(r"(.{2,}?)(\d+)_[a-z]\w*_([a-z]+\d*)_([\dx]*)(@Grad)?")
_COUNT = re.compile(r"\d+(?=_[a-z]|\.[wb]_)")
_CHECKED = re.compile(
    r"\[PRECISION\] (?:\[\w+\] )?in \[device=[^,\n]*, op=([^,\n]*), tensor=[^,\n]*, (dtype=\w+)\], "
    r"(numel=\d+), ([^\n]{0,200}?mean=-?(?:nan|inf|\d\.\d+e[-+]\d\d))"
)
_CALL = re.compile(r"^(\w+) : ?$", re.MULTILINE)
_FIRST_LINES, _FIRST_CHARACTERS, _MOST_ZEROS = 200, 2**20, 2**22


@dataclass
class OpLog:
    kind: str
    text: str
    #: For each result: what it is called, and what is logged of its values.
    names: list[str]
    values: list[str]
    #: How many results of earlier launches come before them.
    skipped: int = 0
    #: The files beside it, of which one may be its stack log.
    neighbours: Iterable[Path] = ()

    def key(self, at: int) -> str:
        """Its op, result and size. One more op renumbers all later ones of its type."""
        return _COUNT.sub("", self.names[at]) if self.kind == CHECKSUMS else self.names[at]

    def line_number(self, at: int) -> int:
        matches = (_CHECKSUM if self.kind == CHECKSUMS else _CHECKED).finditer(self.text)
        found = next(found for number, found in enumerate(matches) if number == at + self.skipped)
        return self.text.count("\n", 0, found.end()) + 1

    def script_line(self, at: int) -> str | None:
        name = self.names[at]
        for path in self.neighbours if self.kind == CHECKSUMS else ():
            if path.suffix[1:].isdecimal() and path.is_file() and "workerlog" not in path.name:
                _, *calls = _CALL.split(source.decode(source.read_bytes(str(path))))
                for call, stack in zip(calls[::2], calls[1::2]):
                    if name.startswith(f"{call}_"):
                        return in_short(line_in(tuple(stack.strip("\n").split("\n"))))
        return None

    @property
    def hashes(self) -> str | None:
        """`bytes` or `three decimals`, as an op that makes zeros shows."""
        for name, checksum in zip(self.names[:_FIRST_LINES], self.values) if self.kind == CHECKSUMS else ():
            if name.startswith("full") and (result := _RESULT.fullmatch(name)) and len(result[4]) < 20:
                count = prod(map(int, filter(None, result[4].split("x"))))
                for kind, zero in (("bytes", bytes(dtype_bytes(result[3]) or 1)), ("three decimals", b"0.000")):
                    if 0 < count < _MOST_ZEROS and _checksum_of(zero, count) == checksum:
                        return kind
        return None


@lru_cache
def _checksum_of(value: bytes, count: int) -> str:
    return hashlib.md5(value * count, usedforsecurity=False).hexdigest()


def read_checksums(text: str, path: str) -> OpLog | None:
    if not any(_RESULT.fullmatch(name) for name, _ in _CHECKSUM.findall(text, 0, _FIRST_CHARACTERS)):
        return None
    found = _CHECKSUM.findall(text)
    if _CUT_CHECKSUM.fullmatch(text[-400:].rstrip().rpartition("\n")[2]):
        raise ProgdiffError(f"{path}: its last line is cut off; take that line out, or copy the file again")
    names, values = (list(column) for column in zip(*found))
    # Paddle adds to the file, and counts its ops from 1 in each process.
    last = len(names) - 1 - names[::-1].index(names[0]) if "@" not in names[0] else 0
    results = [name for name in names[last : last + _FIRST_LINES] if "@" not in name]
    if len(set(results)) < len(results) / 1.5:
        raise ProgdiffError(f"{path}: several processes wrote it at once; give each rank a path of its own")
    return OpLog(CHECKSUMS, text, names[last:], values[last:], last, sorted(Path(path).parent.glob("*.[0-9]*")))


def read_precision(text: str, path: str) -> OpLog | None:
    found = _CHECKED.findall(text) if "[PRECISION]" in text else []
    if found and len(found) < text.count("[PRECISION] in") + text.count("] [ERROR] in [device"):
        raise ProgdiffError(f"{path}: a [PRECISION] line is damaged, wrapped or cut off")
    names = [f"{op} ({dtype}, {size})" for op, dtype, size, _ in found]
    return OpLog(PRECISION, text, names, [values for *_, values in found]) if found else None
