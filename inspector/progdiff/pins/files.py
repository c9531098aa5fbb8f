"""A pin's file: JSON with an entry to a line, so that a commit shows what has changed."""

import json
from pathlib import Path
from typing import Any

import msgspec

from progdiff.errors import ProgdiffError
from progdiff.ir.values import damage_in
from progdiff.pins.pin import Pinned
from progdiff.protocol.task import write_whole
from progdiff.readers.records import read_json

FORMAT, VERSION = "progdiff-pin", 1
#: By the variant's name.
Pin = dict[str, Pinned]


def _laid_out(given: Any, indent: str = "") -> str:
    inner = indent + " "
    if isinstance(given, dict) and given and not given.keys() & {"phase", "rule"}:
        entries = (
            f"{inner}{json.dumps(str(key), ensure_ascii=False)}: {_laid_out(own, inner)}" for key, own in given.items()
        )
        return "{\n" + ",\n".join(entries) + f"\n{indent}}}"
    if isinstance(given, list) and given and isinstance(given[0], (dict, list, str)):
        return "[\n" + ",\n".join(inner + _laid_out(own, inner) for own in given) + f"\n{indent}]"
    return msgspec.json.encode(given).decode()


def require_writable(path: Path) -> None:
    """Asked before the run, and so that no other file is lost."""
    if not path.parent.is_dir():
        raise ProgdiffError(f"{path.parent}: no such folder")
    if path.exists() and (path.is_dir() or (path.stat().st_size and FORMAT.encode() not in path.read_bytes()[:200])):
        raise ProgdiffError(f"{path} exists and is no pin, so progdiff will not write over it")


def write(path: Path, pin: Pin) -> None:
    write_whole(path, _laid_out({"format": FORMAT, "version": VERSION, "variants": msgspec.to_builtins(pin)}) + "\n")


def read(path: Path) -> Pin:
    document = read_json(path)
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ProgdiffError(f"{path}: is no pin; `progdiff run --pin FILE` writes one")
    if document.get("version") != VERSION:
        raise ProgdiffError(f"{path}: a pin of a version that this progdiff does not read; upgrade it")
    try:
        pin = msgspec.convert(document.get("variants"), Pin, str_keys=True)
    except msgspec.ValidationError as error:
        raise ProgdiffError(f"{path}: a damaged pin: {error}") from None
    if damage := next(filter(None, (damage_in(value) for own in pin.values() for value in own.values)), None):
        raise ProgdiffError(f"{path}: a damaged pin: in a value, {damage}")
    return pin
