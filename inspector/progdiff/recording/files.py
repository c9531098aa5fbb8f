"""A recording's file in a job folder: compressed lines of JSON, of which the first says what was started."""

import gzip
import json
import re
import struct
import zlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from progdiff.errors import ProgdiffError
from progdiff.ir.values import unpacked
from progdiff.recording.compared import Compared
from progdiff.recording.experiments import Experiment
from progdiff.recording.recording import KINDS, Recording, as_plain, from_plain, plain_fields
from progdiff.recording.records import Checksummed, Facts, NotFiniteOrigin

FORMAT, VERSION = "progdiff-recording", 1
_NAME = re.compile(r"recording\.(\d+)\.jsonl\.gz")


def write(folder: Path, recordings: list[Recording], masked: Callable[[Any], Any]) -> None:
    """`masked` takes the secrets out of what may quote the script."""
    for number, recording in enumerate(recordings):
        head = {"format": FORMAT, "version": VERSION, "experiment": recording.experiment}
        lines, keys = [head | {"status": recording.status, "reason": masked(recording.reason)}], dict[int, object]()
        for record in recording.records:
            if isinstance(record, Checksummed):
                is_new, keys[record.rank] = keys.get(record.rank) is not record.keys, record.keys
                record = record if is_new else replace(record, keys=None)
            plain = as_plain(record)
            lines.append(masked(plain) if isinstance(record, (Facts, NotFiniteOrigin)) else plain)
        text = "".join(json.dumps(line, default=plain_fields, separators=(",", ":")) + "\n" for line in lines)
        (folder / f"recording.{number}.jsonl.gz").write_bytes(gzip.compress(text.encode(), 3, mtime=0))


def _read(path: Path) -> Recording:
    with gzip.open(path) as file:
        head = json.loads(file.readline())
        if head["format"] != FORMAT or head["version"] != VERSION:
            raise ProgdiffError(f"{path}: version {head['version']!r} is not one that this progdiff reads; upgrade it")
        ending = msgspec.convert([head["status"], head["reason"]], tuple[str | None, str | None])
        recording = Recording(msgspec.convert(head["experiment"], Experiment), *ending)
        for plain in map(json.loads, file):
            if plain["kind"] in KINDS:  # a later release may add kinds
                recording.add(from_plain(plain))
    for row in (row for step in recording.of(Compared) for row in step.rows):
        if min(row.sums[0], row.sums[2], len(unpacked(row.sketch))) < 0:
            raise ValueError(f"the summary of {row.tensor.label} is negative")
    return recording


def read(folder: Path) -> list[Recording]:
    """The main run's comes first. A folder of an earlier release has none."""
    recordings = []
    for _, path in sorted((int(found[1]), path) for path in folder.iterdir() if (found := _NAME.fullmatch(path.name))):
        try:
            recordings.append(_read(path))
        except (
            OSError,
            EOFError,
            zlib.error,
            struct.error,
            ValueError,
            KeyError,
            TypeError,
            msgspec.ValidationError,
        ) as error:
            raise ProgdiffError(f"{path}: not a whole recording: {error}") from None
    return recordings
