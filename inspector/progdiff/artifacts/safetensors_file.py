"""A safetensors file. The library checks it and lists its tensors, which lie end to end."""

import os

from safetensors import SafetensorError, safe_open

from progdiff.artifacts.saved import Saved
from progdiff.artifacts.tensors import Span, Stored
from progdiff.errors import ProgdiffError

_KINDS = {"F": "float", "I": "int", "U": "uint", "C": "complex"}
_DTYPES = {"BOOL": "bool", "BF16": "bfloat16", "U16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}


def _dtype(spelled: str, path: str) -> str:
    if spelled not in _DTYPES and spelled[1:] not in ("8", "16", "32", "64"):
        raise ProgdiffError(f"{path}: has tensors of the dtype {spelled}, which progdiff cannot read")
    return _DTYPES.get(spelled) or _KINDS[spelled[0]] + spelled[1:]


def read(path: str) -> Saved:
    """Through the library's own map of the file, all of it would count as memory, and numpy has no bfloat16."""
    saved = Saved()
    try:
        with safe_open(path, "numpy") as file:
            for key in file.offset_keys():
                described = file.get_slice(key)
                saved.arrays[key] = Stored(_dtype(described.get_dtype(), path), tuple(described.get_shape()), [])
    except SafetensorError as error:
        raise ProgdiffError(f"{path}: a safetensors file that is cut off or damaged ({str(error)[:120]})") from None
    start = os.path.getsize(path) - sum(stored.size for stored in saved.arrays.values())
    for stored in saved.arrays.values():
        stored.pieces, start = [Span(path, start, stored.size)], start + stored.size
    return saved
