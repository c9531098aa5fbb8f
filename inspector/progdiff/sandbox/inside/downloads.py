"""Keeps the bodies of finished downloads, so that a later start gets them from the disk.

The script does the same things with them at every start, so no half-made state of its own is ever kept. If the server
names a version of the file, it is asked each time and only the body is spared. If it names none, the runner keeps the
body only where the script saved it as a file, and the server is then not asked again.
"""

import contextlib
import hashlib
import io
import json
import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path

#: How a kept body's name ends, by whether the server names its version; and how its headers' name does.
VERSIONED, UNVERSIONED, HEADERS = ".versioned", ".unversioned", ".headers"
#: A smaller one comes with the answer that says its version.
_WORTH_KEEPING_BYTES = 2**16
#: Such a query differs at each request for the same file.
_SIGNATURE = re.compile(r"\?.*(signature|authorization)=.*", re.IGNORECASE)
_KEPT_HEADERS = ("content-length", "content-type", "content-disposition")


def _name(*parts: str) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


class Keeper:
    """Takes a body piece by piece, and gives it its name once it is whole."""

    def __init__(self, target: Path, headers: Mapping[str, str]) -> None:
        self._target, self._headers, self.missing = target, headers, int(headers["content-length"])
        target.parent.mkdir(exist_ok=True)
        self._file = tempfile.NamedTemporaryFile(dir=target.parent, delete=False)  # noqa: SIM115

    def add(self, piece: bytes | memoryview) -> None:
        self.missing -= self._file.write(piece) if piece else 0
        if piece and not self.missing:
            self._file.close()
            kept = {name: self._headers[name] for name in _KEPT_HEADERS if name in self._headers}
            self._target.with_suffix(HEADERS).write_text(json.dumps(kept))
            os.replace(self._file.name, self._target)


class KeepingReader(io.RawIOBase):
    def __init__(self, source: io.BufferedReader, keeper: Keeper) -> None:
        self._source, self._keeper = source, keeper

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._source.fileno()

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        room = memoryview(buffer)[: self._keeper.missing]
        count = self._source.readinto1(room) if room else 0
        self._keeper.add(room[:count])
        return count

    def close(self) -> None:
        self._source.close()
        super().close()


class Downloads:
    def __init__(self, kept: list[str], new: str) -> None:
        self._kept, self._new = list(map(Path, kept)), Path(new)

    def _open(self, name: str) -> tuple[io.BufferedReader, dict[str, str]] | None:
        for folder in self._kept:
            with contextlib.suppress(OSError, ValueError):
                headers = json.loads((folder / name).with_suffix(HEADERS).read_text())
                return (folder / name).open("rb"), headers
        return None

    def without_asking(self, url: str) -> tuple[io.BufferedReader, dict[str, str]] | None:
        """The body and its headers."""
        return self._open(_name(url) + UNVERSIONED)

    def for_answer(self, url: str, status: int, headers: Mapping[str, str]) -> io.BufferedReader | Keeper | None:
        """The body if it is kept, or else what will keep it. The headers' names are in lower case."""
        size = headers.get("content-length", "")
        is_whole_and_plain = status == 200 and size.isdecimal() and int(size) and "content-encoding" not in headers
        if not is_whole_and_plain or "transfer-encoding" in headers or "no-store" in headers.get("cache-control", ""):
            return None
        if (version := headers.get("etag") or headers.get("last-modified")) is None:
            return Keeper(self._new / (_name(url) + UNVERSIONED), headers)
        if int(size) < _WORTH_KEEPING_BYTES:
            return None
        name = _name(_SIGNATURE.sub("", url), version, size) + VERSIONED
        kept = self._open(name)
        return kept[0] if kept else Keeper(self._new / name, headers)
