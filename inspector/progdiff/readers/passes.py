"""A job folder's record of passes."""

import gzip
import zlib
from functools import lru_cache
from pathlib import Path

from progdiff.errors import ProgdiffError
from progdiff.ir.job import Job
from progdiff.ir.passes import FORMAT, VERSION, History, Pass, wrappers_in

_MOST_OPS = 10_000_000


@lru_cache(maxsize=8)
def _history(content: bytes) -> History:
    import msgspec

    document = msgspec.json.decode(gzip.decompress(content), type=dict[str, msgspec.Raw])
    if (msgspec.json.decode(document["format"]), msgspec.json.decode(document["version"])) != (FORMAT, VERSION):
        raise ValueError("it is of another version; upgrade progdiff")
    passes = msgspec.json.decode(document["passes"], type=list[Pass])
    if sum(count for one in passes for _, count in one.order) > _MOST_OPS:
        raise ValueError("it lists too many ops")
    return History(passes)


def history_of(job: Job, rank: int, name: str = "main") -> History | None:
    """None unless progdiff has built this job. Every trace names its wrappers, but only a main program has passes."""
    program = job.program(name, rank) if job.run else None
    if program and program.traits.is_recorded:
        return wrappers_in(program)
    if not (program and program.source and name == "main"):
        return None
    path = Path(program.source).with_name(f"passes.json.gz.{rank}")
    if not path.is_file():
        return None
    try:
        return _history(path.read_bytes())
    except (OSError, EOFError, zlib.error, ValueError, KeyError) as error:
        raise ProgdiffError(f"{path}: not a whole record of passes: {error}") from None
