"""Reads a pickle without running it. Every name in it becomes an inert record, and large bytes stay in the file."""

import os
import pickle
import struct
from collections.abc import Callable
from functools import cache
from typing import Any, BinaryIO, ClassVar

from progdiff.artifacts.tensors import Span
from progdiff.errors import ProgdiffError

_LONGEST_IN_MEMORY = 2**16
#: Nothing is ever called. But no checkpoint names these, so the user is told.
_HOSTILE_MODULES = ("os", "posix", "nt", "subprocess", "sys", "socket", "shutil", "runpy", "importlib", "pty", "ctypes")
_HOSTILE_BUILTINS = ("exec", "compile", "open", "__import__")
_DAMAGE = (
    pickle.UnpicklingError,
    EOFError,
    LookupError,
    ValueError,
    TypeError,
    AttributeError,
    OverflowError,
    struct.error,
)


class Record:
    """What a pickle says that a call would make."""

    module: ClassVar[str]
    arguments: tuple[Any, ...]
    state: Any = None
    items: dict[Any, Any]

    def __new__(cls, *arguments: Any, **options: Any) -> "Record":
        record = super().__new__(cls)
        record.arguments, record.items = arguments, {}
        return record

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def append(self, value: Any) -> None:
        self.items[len(self.items)] = value

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def fields(self) -> dict[Any, Any]:
        return self.state if isinstance(self.state, dict) else {}


@cache
def _record_class(module: str, name: str) -> type[Record]:
    return type(name.rpartition(".")[2], (Record,), {"module": module})


class _Tuple(tuple[Any, ...]):
    """Hashing a tuple that is nested on purpose would overflow the stack, or never end."""

    __hash__ = object.__hash__


def _bytes_loader(length_format: str, is_text: bool) -> Callable[[Any], None]:
    def load(reader: Any) -> None:
        (length,) = struct.unpack(length_format, reader.read(struct.calcsize(length_format)))
        frame = reader._unframer.current_frame
        if length <= _LONGEST_IN_MEMORY or (frame and frame.tell() < len(frame.getbuffer())):
            data = reader.read(length)
            reader.append(data.decode(errors="surrogatepass") if is_text else data)
        else:
            reader.append(reader.source.skip(length, is_text))

    return load


def _tuple_loader(load: Callable[[Any], None]) -> Callable[[Any], None]:
    def load_safely(reader: Any) -> None:
        load(reader)
        reader.stack[-1] = _Tuple(reader.stack[-1])

    return load_safely


class _Source:
    """A file that checks each length against its size before anything is allocated."""

    def __init__(self, file: BinaryIO, path: str) -> None:
        self._file, self._path, self._size = file, path, os.fstat(file.fileno()).st_size
        self.readline = lambda: file.readline(_LONGEST_IN_MEMORY)

    def _require(self, length: int) -> None:
        if length > self._size - self._file.tell():
            raise ProgdiffError(f"{self._path}: it is cut off or damaged, at offset {self._file.tell():,}")

    def read(self, length: int) -> bytes:
        self._require(length)
        return self._file.read(length)

    def skip(self, length: int, is_text: bool) -> Span:
        self._require(length)
        return Span(self._path, self._file.seek(length, os.SEEK_CUR) - length, length, is_text)


class _Reader(pickle._Unpickler):
    """The Python form of the unpickler, since its opcodes can be replaced."""

    dispatch: ClassVar[dict[int, Any]] = dict(pickle._Unpickler.dispatch)
    dispatch |= {code[0]: _bytes_loader("<Q", False) for code in (pickle.BINBYTES8, pickle.BYTEARRAY8)}
    dispatch |= {pickle.BINBYTES[0]: _bytes_loader("<I", False), pickle.BINUNICODE[0]: _bytes_loader("<I", True)}
    for _code in b"".join((pickle.TUPLE, pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3)):
        dispatch[_code] = _tuple_loader(dispatch[_code])

    def __init__(self, file: BinaryIO, path: str) -> None:
        self.source, self._path = _Source(file, path), path
        super().__init__(self.source, encoding="latin-1")

    def load_build(self: Any) -> None:
        state = self.stack.pop()
        if not isinstance(self.stack[-1], Record):
            raise ValueError("it sets the state of what has none")
        self.stack[-1].state = state

    dispatch[pickle.BUILD[0]] = load_build

    def find_class(self, module: str, name: str) -> type[Record]:
        if module.partition(".")[0] in _HOSTILE_MODULES or ("builtin" in module and name in _HOSTILE_BUILTINS):
            raise refusal(self._path, f"{module}.{name}")
        return _record_class(module, name)


def refusal(path: str, name: str) -> ProgdiffError:
    return ProgdiffError(f"{path}: loading it would call {name[:80]}, which no checkpoint needs. Nothing of it was run")


def load(path: str) -> Any:
    with open(path, "rb") as file:
        try:
            return _Reader(file, path).load()
        except _DAMAGE as error:
            raise ProgdiffError(f"{path}: a damaged pickle, near offset {file.tell():,} ({str(error)[:80]})") from None
