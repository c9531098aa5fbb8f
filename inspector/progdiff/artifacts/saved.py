"""What `paddle.save` writes: a pickled dictionary of arrays, which may be nested."""

import os
import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from progdiff.artifacts import pickles
from progdiff.artifacts.pickles import Record
from progdiff.artifacts.tensors import Span, Stored, as_numbers
from progdiff.errors import ProgdiffError
from progdiff.readers.limits import MAX_NESTING, shape_of

_NAMES, _PIECES = "StructuredToParameterName@@", "UnpackBigParamInfor@@"
_PLAIN = (bool, int, float, str, bytes, type(None))


@dataclass
class Saved:
    """One file."""

    arrays: dict[str, Stored] = field(default_factory=dict)
    values: dict[str, str] = field(default_factory=dict)
    #: The key of each generated name.
    keys: dict[str, str] = field(default_factory=dict)
    #: The objects that were not looked into.
    opaque: list[str] = field(default_factory=list)


def _is(found: Any, module: str, *names: str) -> bool:
    return isinstance(found, Record) and module in found.module and found.name in names


def _bytes_of(given: Any) -> Span | bytes:
    given = given.arguments[0] if _is(given, "_codecs", "encode") else b"" if _is(given, "builtin", "bytes") else given
    if not isinstance(given, (Span, bytes, str)):
        raise ValueError("an array holds objects")
    return given.encode("latin-1") if isinstance(given, str) else given


def _array(shape: Any, dtype: Any, is_fortran: bool, data: Any) -> Stored:
    code = dtype.arguments[0]
    if not re.fullmatch(r"[biufc]\d\d?", code) or dtype.state[1] == ">":
        raise ValueError(f"an array has the dtype {code[:20]}, which is no little-endian number")
    held = _bytes_of(data)
    # Paddle has no other use for uint16.
    stored = Stored("bfloat16" if code == "u2" else np.dtype(code).name, shape_of(shape), [held], is_fortran)
    length = held.length if isinstance(held, Span) else len(held)
    is_text = isinstance(held, Span) and held.is_text
    if min(stored.shape, default=0) < 0 or (length < stored.size if is_text else length != stored.size):
        raise ValueError(f"an array of shape {list(stored.shape)} has {length:,} bytes")
    return stored


def _as_array(found: Any) -> Stored | None:
    if _is(found, "numpy", "_reconstruct"):
        return _array(*found.state[1:])
    if _is(found, "numpy", "_frombuffer"):
        data, dtype, shape, order = found.arguments
        return _array(shape, dtype, order == "F", data)
    if _is(found, "builtin", "tuple") and len(found.arguments[0]) == 2:  # a Tensor, with its name
        return _as_array(found.arguments[0][1])
    if _is(found, "builtin", "eval") and found.arguments[0] == "data":  # a DenseTensor
        return _as_array(found.arguments[1]["data"])
    return None


def _as_text(found: Any) -> str | None:
    if _is(found, "numpy", "scalar"):
        stored = _array((), found.arguments[0], False, found.arguments[1])
        return repr(as_numbers(stored.read(0, stored.size), stored.dtype).item())
    if isinstance(found, (list, tuple)) and all(isinstance(item, _PLAIN) for item in found):
        return repr(list(found))
    return repr(found) if isinstance(found, _PLAIN) else None


class Flattener:
    """Nested keys are joined by slashes."""

    def __init__(self, path: str) -> None:
        self.saved, self._path = Saved(), path
        #: A pickle can refer to one container from many, and so hold far more than its size.
        self._visits_left = 1000 + os.path.getsize(path)

    def _join_pieces(self, prefix: str, cut: dict[str, Any]) -> None:
        """With protocol 2 or 3, Paddle cuts an array of more than 1 GiB."""
        for key, how in cut.items():
            parts = [self.saved.arrays.pop(prefix + name) for name in how["slices"]]
            pieces = [piece for part in parts for piece in part.pieces]
            self.saved.arrays[prefix + key] = Stored(parts[0].dtype, shape_of(how["OriginShape"]), pieces)

    def add(self, key: str, found: Any, depth: int = 0) -> None:
        self._visits_left -= 1 + (len(found) if isinstance(found, (list, tuple, str, bytes)) else 0) // 8
        if self._visits_left < 0 or depth > MAX_NESTING:
            raise ValueError("its containers are nested without end")
        prefix = f"{key}/" if key else ""
        if stored := _as_array(found):
            self.saved.arrays[key or "the tensor"] = stored
        elif _is(found, "builtin", "eval"):
            raise pickles.refusal(self._path, "eval")
        elif (text := _as_text(found)) is not None:
            self.saved.values[key or "the value"] = text
        elif isinstance(found, (list, tuple)):
            self.add(key, dict(enumerate(found)), depth + 1)
        elif isinstance(found, dict):
            for name, inner in found.items():
                if name not in (_NAMES, _PIECES):
                    self.add(f"{prefix}{name if isinstance(name, (str, int)) else '?'}", inner, depth + 1)
            names = found.get(_NAMES, {}).items()
            self.saved.keys |= {made: own for own, made in names if type(own) is type(made) is str and made != own}
            self._join_pieces(prefix, found.get(_PIECES, {}))
        elif isinstance(found, Record) and (found.items or found.fields):
            self.add(key, found.items or found.fields, depth + 1)
        else:
            self.saved.opaque.append(key)


def read(path: str) -> Saved:
    flattener = Flattener(path)
    try:
        flattener.add("", pickles.load(path))
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        raise ProgdiffError(f"{path}: not as `paddle.save` writes it: {str(error)[:120]}") from None
    return flattener.saved
