"""What a job's ranks leave for one card: a page for each rank and compared step. It is deleted with the work folder."""

import pickle
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from progdiff.protocol.task import work_folder, write_whole
from progdiff.recording.experiments import Cut
from progdiff.worker.one_card.summaries import PIECE

#: Larger arrays get a file, which the ranks of a machine share, and which lasts while the values stay the same.
_MOST_INLINE_BYTES = 2**16
#: The page of the state that the first evaluation began with.
EVALUATION_PAGE = 0
#: It gives an array's values, flat and a piece at a time.
Read = Callable[[], Iterable[Any]]
#: A parameter's or a buffer's name, and which of the optimizer's tensors for it, if any.
Name = tuple[str, str]


@dataclass
class Place:
    """Which values of a tensor a process holds."""

    #: Of its part, before sharding flattens that and takes a stretch.
    shape: tuple[int, ...]
    part: str = ""
    #: Where that stretch begins.
    start: int | None = None
    #: Where a semi-automatic tensor's part begins in the whole.
    offsets: tuple[int, ...] | None = None


@dataclass
class Stored:
    place: Place
    dtype: str
    digest: str
    #: The values, or else the name of their file.
    content: bytes | str


@dataclass
class Page:
    #: As the step began, in the order in which the script came to use them.
    state: dict[Name, Stored] = field(default_factory=dict)
    #: As the optimizer got them.
    gradients: dict[str, Stored] = field(default_factory=dict)
    data: dict[str, Stored] = field(default_factory=dict)
    #: For each op, the Python numbers of each call.
    numbers: dict[str, list[list[float]]] = field(default_factory=dict)
    #: Of each update, in turn.
    rates: list[float | None] = field(default_factory=list)
    cuts: dict[str, Cut | None] = field(default_factory=dict)
    #: Of a pipeline that the script has made by itself.
    stage: int | None = None
    is_skipped: bool = False
    has_hybrid_groups: bool = False
    #: Of a static program: whether its dropout is on, with masks that one card can draw too.
    has_dropout: bool = False


def digest_of(read: Read) -> str:
    checksum = size = 0
    for piece in read():
        checksum, size = zlib.crc32(np.ascontiguousarray(piece), checksum), size + piece.nbytes
    return f"{checksum:08x}_{size}"


class Tape:
    def __init__(self, folder: str, rank: int = 0, first_on_machine: int = 0) -> None:
        self._folder, self._rank, self._first_on_machine = work_folder(folder), rank, first_on_machine

    def store(self, read: Read, place: Place) -> Stored:
        digest, dtype = digest_of(read), next((piece.dtype.str for piece in read()), "<f4")
        if int(digest.partition("_")[2]) <= _MOST_INLINE_BYTES:
            return Stored(place, dtype, digest, b"".join(piece.tobytes() for piece in read()))
        path = self._folder / f"tape.{self._first_on_machine}.{digest}"
        if not path.exists():
            unfinished = path.with_name(f"unfinished.{self._rank}")
            with unfinished.open("wb") as file:
                file.writelines(np.ascontiguousarray(piece) for piece in read())
            unfinished.replace(path)
        return Stored(place, dtype, digest, path.name)

    def store_array(self, values: Any) -> Stored:
        return self.store(lambda: [values.reshape(-1)], Place(values.shape))

    def pieces(self, stored: Stored) -> Iterator[Any]:
        if isinstance(stored.content, bytes):
            yield np.frombuffer(stored.content, stored.dtype)
            return
        with (self._folder / stored.content).open("rb") as file:
            while (piece := np.fromfile(file, stored.dtype, PIECE)).size:
                yield piece

    def flat(self, stored: Stored) -> Any:
        if isinstance(stored.content, bytes):
            return np.frombuffer(stored.content, stored.dtype).copy()
        return np.fromfile(self._folder / stored.content, stored.dtype)

    def array(self, stored: Stored) -> Any:
        return self.flat(stored).reshape(stored.place.shape)

    def write(self, step: int, page: Page) -> None:
        write_whole(self._folder / f"tape.{self._rank}.page{step}", pickle.dumps(page))

    def pages(self, step: int) -> dict[int, Page]:
        """By rank."""
        paths: dict[int, Path] = {
            int(path.name.split(".")[1]): path for path in self._folder.glob(f"tape.*.page{step}")
        }
        return {rank: pickle.loads(paths[rank].read_bytes()) for rank in sorted(paths)}
