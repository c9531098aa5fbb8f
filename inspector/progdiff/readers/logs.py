"""The `workerlog.N` files that `paddle.distributed.launch` leaves."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from progdiff.errors import ProgdiffError
from progdiff.ir.launch import Ending, Launch, RankLog
from progdiff.readers import source

#: Of a longer log, this much is read from each end.
_BYTES_READ = 4 * 2**20
_LONGEST_MESSAGE = 400
_LOG_NAME = re.compile(r"workerlog\.(\d{1,6})")
_FRAME = re.compile(r'\s*File "(.+)", line (\d+), in (\S+)')
_LIBRARY = re.compile(r"[/\\](?:site|dist)-packages[/\\]|[/\\]lib[/\\]python\d|^<")
_EXCEPTION = re.compile(r"[A-Za-z_][\w.]*(?::|$)")
_NATIVE = re.compile(r"\s*what\(\):\s*(.*)|(FatalError: .*)|(Fatal Python error: .*)|F\d{4} [\d:. ]+\S+\] (.*)")
_LOST_PEER = re.compile(
    r"gloo[:/].*(?:Exception|TIMEOUT|error|closed)|Connection (?:reset|closed|refused)|Broken pipe"
    r"|TCP (?:send|receive) error|NCCL error.*(?:remote|[Ss]ystem)|nccl(?:Remote|System)Error"
    r"|(?:[Ss]ocket|[Cc]onnect|collective|Store).*[Tt]ime(?:d )?out"
)
_STOPPED = re.compile(r"Termination signal|SIGTERM|^KeyboardInterrupt")
#: Errors that only pass on an earlier one.
_ECHO = re.compile(r"Process abort signal|Blocking queue is killed")
_PROGRESS = re.compile(r"(?!\s|[IWEF]\d{4} ).*\b(?:step|epoch|iter|batch|loss)\w*\W{1,3}\d", re.IGNORECASE)
_TIME = re.compile(r"(?:^[IWEF]|\b\d{4}-)(\d\d)-?(\d\d)[ T](\d\d:\d\d:\d\d)[.,]?(\d*)")
_OP = re.compile(r"\[operator < (\S+) > error\]|\b(\w+?)_ad_func\b|_C_ops\.(\w+)\(")
_DEGREE = re.compile(r"\b(mp|pp|sharding|dp)_degree\W{1,40}(\d{1,6})\b")
_META_OPTIMIZER = re.compile(r"meta_optimizers\.\w+\.(\w+) object")


class _Error(NamedTuple):
    start: int
    end: int
    message: str


def log_files(folder: Path) -> dict[int, Path]:
    """By the number in their names. They may be one folder down."""
    for place in (folder, *sorted(folder.glob("log*/"))):
        names = ((_LOG_NAME.fullmatch(path.name), path) for path in place.glob("workerlog.*") if path.is_file())
        if found := {int(name[1]): path for name, path in names if name}:
            return dict(sorted(found.items()))
    return {}


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            head = file.read(_BYTES_READ)
            file.seek(max(path.stat().st_size - _BYTES_READ, len(head)))
            return source.decode(head + file.read())
    except OSError as error:
        raise ProgdiffError(f"{path}: {(error.strerror or '').lower()}") from None


def _python_error(lines: list[str], start: int) -> _Error:
    """Paddle puts its own tracebacks between an exception's type and its message."""
    at = next((at for at in range(start + 1, len(lines)) if _EXCEPTION.match(lines[at])), len(lines) - 1)
    kind, _, message = lines[at].partition(":")
    end = at + 1
    if not message.strip() or message.strip() == "In user code:":
        for later in range(end, min(end + 400, len(lines))):
            if lines[later].startswith(("Traceback", "FatalError")):
                break
            if re.match(r"\s*\w+(?:Error|NotMet): \S|\s*\(\w+\) \S", lines[later]):
                message, end = lines[later], later + 1
                break
    while end < len(lines) and lines[end].startswith(" "):
        end += 1
    return _Error(start, end, ": ".join(filter(None, (kind, message.strip()))))


def _errors(lines: list[str]) -> Iterator[_Error]:
    at = 0
    while at < len(lines):
        if lines[at].endswith("Traceback (most recent call last):") and not re.search(r"C\+\+|Compile", lines[at]):
            yield (error := _python_error(lines, at))
            at = max(error.end, at + 1)
            continue
        if native := _NATIVE.match(lines[at]):
            thrown = re.search(r"instance of '(.+)'", lines[at - 1])
            yield _Error(at, at + 1, (f"{thrown[1]}: " if thrown else "") + "".join(filter(None, native.groups())))
        at += 1


def _fatal_errors(lines: list[str]) -> list[_Error]:
    """Not those that training went on after, in the same launch or in a later one that added to the log."""
    errors, end = list(_errors(lines)), len(lines)
    for at in reversed(range(len(errors))):
        if any(map(_PROGRESS.match, lines[errors[at].end : end])):
            return errors[at + 1 :]
        end = errors[at].start
    return errors


def _ending_of(error: _Error) -> Ending:
    is_stopped, has_lost_peer = (pattern.search(error.message) for pattern in (_STOPPED, _LOST_PEER))
    return Ending.STOPPED if is_stopped else Ending.LOST_PEER if has_lost_peer else Ending.OWN_ERROR


def _rank_log(rank: int, text: str) -> RankLog:
    lines = text.rstrip().split("\n")
    errors = _fatal_errors(lines)
    errors = [error for error in errors if not _ECHO.search(error.message)] or errors
    error = next((found for found in errors if _ending_of(found) is Ending.OWN_ERROR), next(iter(errors), None))
    times = (_TIME.search(line) for line in reversed(lines[: error.start if error else None]))
    log = RankLog(
        rank, message=lines[-1].strip()[:_LONGEST_MESSAGE], time="".join(next((t.groups() for t in times if t), ()))
    )
    if error is None:
        return log
    told = lines[error.start : error.end]
    frames = [(frame, code) for line, code in zip(told, [*told[1:], ""]) if (frame := _FRAME.match(line))]
    if own := [(frame, code) for frame, code in frames if not _LIBRARY.search(frame[1])]:
        (frame, code), log.script = own[-1], next((frame[1] for frame, _ in own if frame[3] == "<module>"), None)
        log.place, log.code = f"{Path(frame[1]).name}:{frame[2]}", None if _FRAME.match(code) else code.strip()
    ops = sorted(_OP.finditer("\n".join(told)), key=lambda found: found.lastindex or 0)
    log.op = next((found[found.lastindex or 0] for found in ops), None)
    log.was_building = any(frame[3] == "minimize" and "fleet" in frame[1] for frame, _ in frames)
    log.ending, log.message = _ending_of(error), error.message[:_LONGEST_MESSAGE]
    peer = re.search(r"pair_rank = (\d{1,6})", error.message)
    log.peer = int(peer[1]) if peer else None
    return log


def _place_in_job(path: Path, number: int) -> tuple[int, int]:
    """The global rank and the job's size. A log's own number counts within one machine."""
    try:
        variables = json.loads(path.with_name(f"backup_env.{number}.json").read_bytes())
        return int(variables["PADDLE_TRAINER_ID"]), int(variables["PADDLE_TRAINERS_NUM"])
    except (OSError, ValueError, LookupError, TypeError):
        return number, 0


def read_launch(files: dict[int, Path], ranks: int = 0) -> Launch:
    launch = Launch([], ranks)
    for number, path in files.items():
        (rank, size), text = _place_in_job(path, number), _text(path)
        launch.logs.append(_rank_log(rank, text))
        launch.world_size = max(launch.world_size, size, rank + 1)
        launch.degrees |= {name: int(degree) for name, degree in _DEGREE.findall(text)}
        launch.meta_optimizers.update(_META_OPTIMIZER.findall(text))
        if re.search(r'distributed[/\\]parallel\.py", line \d+, in forward', text):
            launch.degrees.setdefault("dp", len(files))
    return launch
