"""A TOML or YAML file, within limits."""

import sys
from pathlib import Path
from typing import Any

from progdiff.errors import ProgdiffError
from progdiff.readers import source

_MOST_BYTES, _MOST_VALUES, _DEEPEST = 2**18, 100_000, 16
_NESTED = (dict, list, tuple, set)


def read_document(path: str) -> Any:
    data = source.read_bytes(path)
    if len(data) > _MOST_BYTES:
        raise ProgdiffError(f"{path}: a settings file may hold at most {_MOST_BYTES:,} bytes")
    try:
        document = _parse(source.decode(data), path)
    except RecursionError:
        raise ProgdiffError(f"{path}: is nested deeper than the limit of {_DEEPEST}") from None
    except ValueError as error:  # a date that does not exist, or a number of thousands of digits
        raise ProgdiffError(f"{path}: holds a value that cannot be read: {error}") from None
    # YAML's aliases can make a short file endless, or vast.
    level, count = [document], 0
    for _ in range(_DEEPEST):
        nested = [found.values() if isinstance(found, dict) else found for found in level if isinstance(found, _NESTED)]
        count += sum(map(len, nested))
        if count > _MOST_VALUES:
            raise ProgdiffError(f"{path}: holds more than {_MOST_VALUES:,} values, once its aliases are spelled out")
        level = [item for items in nested for item in items]
    if level:
        raise ProgdiffError(f"{path}: is nested deeper than the limit of {_DEEPEST}, or an alias refers to itself")
    return document


def _parse(text: str, path: str) -> Any:
    if Path(path).suffix.lower() == ".toml":
        if sys.version_info >= (3, 11):
            import tomllib
        else:
            import tomli as tomllib
        try:
            return tomllib.loads(text)
        except tomllib.TOMLDecodeError as error:
            raise ProgdiffError(f"{path}: not valid TOML: {error}") from None
    import yaml

    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise ProgdiffError(f"{path}: not valid YAML: {' '.join(str(error).split())}") from None
