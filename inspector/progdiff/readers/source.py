"""From a file as someone saved it to clean bytes and lines."""

import json
import lzma
import re
import sys
import zlib
from pathlib import Path

from progdiff.errors import ProgdiffError
from progdiff.readers.limits import max_bytes

_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*[mK]")
_INVISIBLE = ("\ufeff", "\u200b")
_MAX_PACKINGS = 3
_XZ_MEMORY_LIMIT = 256 * 2**20


def read_bytes(path: str) -> bytes:
    limit = max_bytes()
    try:
        if path == "-":
            data = sys.stdin.buffer.read(limit + 1)
        elif Path(path).stat().st_size > limit:
            raise _too_large(path, "is")
        else:
            with open(path, "rb") as file:
                data = file.read() if Path(path).is_file() else file.read(limit + 1)
    except OSError as error:
        raise ProgdiffError(f"{path}: {(error.strerror or str(error)).lower()}") from None
    if len(data) > limit:
        raise _too_large(path, "is")
    return data


def _too_large(path: str, verb: str) -> ProgdiffError:
    return ProgdiffError(f"{path}: {verb} more than the limit of {max_bytes():,} bytes (PROGDIFF_MAX_BYTES raises it)")


def unpack(data: bytes, path: str) -> tuple[bytes, str | None]:
    """The contents behind any gzip or xz, and what is wrong with the packing, if anything."""
    damage = None
    for _ in range(_MAX_PACKINGS):
        packing = "gzip" if data.startswith(b"\x1f\x8b") else "xz" if data.startswith(b"\xfd7zXZ\x00") else None
        if packing is None:
            break
        data, found = _unpack_streams(data, packing, path)
        damage = damage or found
    return data, damage


def _unpack_streams(data: bytes, packing: str, path: str) -> tuple[bytes, str | None]:
    parts: list[bytes] = []
    room, size = max_bytes(), len(data)
    while data.strip(b"\0"):
        stream = zlib.decompressobj(31) if packing == "gzip" else lzma.LZMADecompressor(memlimit=_XZ_MEMORY_LIMIT)
        try:
            parts.append(stream.decompress(data, room + 1))
        except (zlib.error, lzma.LZMAError) as error:
            return b"".join(parts), f"the {packing} stream at offset {size - len(data)} is corrupt ({error})"
        room -= len(parts[-1])
        if room < 0:
            raise _too_large(path, "unpacks to")
        if not stream.eof:
            return b"".join(parts), f"the {packing} stream is truncated at offset {size}"
        data = stream.unused_data
    return b"".join(parts), None


def decode(data: bytes) -> str:
    """Text with Unix line ends, and without byte order marks or colour codes."""
    text = data.decode(json.detect_encoding(data), errors="replace")
    if not text.isascii():
        for mark in _INVISIBLE:
            text = text.replace(mark, "")
        text = text.replace("\u00a0", " ")
    if "\r" in text:
        text = re.sub(r"\r+\n|\r", "\n", text)
    return _COLOUR_CODE.sub("", text) if "\x1b" in text else text
