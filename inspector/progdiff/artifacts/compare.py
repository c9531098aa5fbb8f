"""Two paths that are no programs: finds what both are, and compares them as that."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from progdiff.artifacts import curves, losses, op_alignment, op_logs
from progdiff.artifacts.kinds import is_checkpoint
from progdiff.artifacts.result import FileDiff
from progdiff.errors import NoProgram, ProgdiffError
from progdiff.readers import source

#: A reader and a comparison for each kind of log. The finest that both sides have counts.
_LOGS: tuple[tuple[Callable[[str, str], Any], Callable[[Any, Any], FileDiff]], ...] = (
    (op_logs.read_checksums, op_alignment.compare),
    (op_logs.read_precision, op_alignment.compare),
    (lambda text, path: losses.read(text), curves.compare),
)
_MOST_FILES = 256


def _of_checkpoints(a: Path, b: Path) -> FileDiff:
    from progdiff.artifacts import checkpoints, states, tensors

    for path in (a, b):
        if not is_checkpoint(path):
            cause = "is no checkpoint, and the other side is one" if path.exists() else "no such file or directory"
            raise ProgdiffError(f"{path}: {cause}")
    try:
        return states.compare(checkpoints.read(a), checkpoints.read(b))
    finally:
        tensors.opened.cache_clear()
        tensors.decoded.cache_clear()


def _text(path: str, failure: NoProgram) -> str:
    """A pipe cannot be read twice."""
    data, damage = source.unpack(
        failure.data if path == failure.path and failure.data else source.read_bytes(path), path
    )
    if damage:
        raise ProgdiffError(f"{path}: {damage}")
    return source.decode(data)


def _logs_in(path: str, failure: NoProgram) -> dict[int, dict[str, Any]]:
    """By kind, and then by file."""
    is_folder = Path(path).is_dir()
    files = sorted(str(own) for own in Path(path).iterdir() if own.is_file()) if is_folder else [path]
    if len(files) > _MOST_FILES:
        raise ProgdiffError(f"{path}: holds no program, and more than {_MOST_FILES} files; name the logs to compare")
    logs: dict[int, dict[str, Any]] = {}
    for file in files:
        text = _text(file, failure)
        if not (is_folder or text):
            raise ProgdiffError(f"{path}: the file is empty")
        for kind, (read, _) in enumerate(_LOGS):
            if log := read(text, file):
                logs.setdefault(kind, {})[Path(file).name] = log
    return logs


def _of_logs(a: str, b: str, failure: NoProgram) -> FileDiff:
    in_a, in_b = _logs_in(a, failure), _logs_in(b, failure)
    if not (in_a or in_b):
        raise ProgdiffError(f"{failure}. Neither side is a log of training losses, md5 sums or [PRECISION] lines")
    if not in_a.keys() & in_b.keys():
        raise ProgdiffError(
            f"{a if not in_a else b}: has none of the losses, md5 sums or [PRECISION] lines of the other"
        )
    kind = min(in_a.keys() & in_b.keys())
    compare, of_a, of_b = _LOGS[kind][1], in_a[kind], in_b[kind]
    pairs = [(name, name) for name in of_a if name in of_b] or [(min(of_a), min(of_b))]
    diffs = {pair: compare(of_a[pair[0]], of_b[pair[1]]) for pair in pairs}
    shown = min(diffs, key=lambda pair: (diffs[pair].same, not diffs[pair].settings))
    if max(len(of_a), len(of_b)) > 1:
        diffs[shown].notes.append(
            f"pairs of files compared: {len(pairs)}; this is of A's {shown[0]} and B's {shown[1]}"
        )
    return diffs[shown]


def compare(a: str, b: str, failure: NoProgram) -> FileDiff:
    """`failure` is why they could not be read as programs."""
    are_checkpoints = is_checkpoint(Path(a)) or is_checkpoint(Path(b))
    diff = _of_checkpoints(Path(a), Path(b)) if are_checkpoints else _of_logs(a, b, failure)
    return replace(diff, a=a, b=b)
