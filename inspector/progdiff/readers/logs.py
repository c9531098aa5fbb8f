"""The `workerlog.N` files that `paddle.distributed.launch` leaves."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from progdiff.errors import ProgdiffError
from progdiff.ir.launch import Ending, Launch, RankLog
from progdiff.readers import source
from progdiff.readers.log_folders import LogFile
from progdiff.readers.log_forms import explain

#: Of a longer log, this much is read from each end.
_BYTES_READ = 4 * 2**20
_LONGEST_MESSAGE = 400
_LONGEST_LINE, _LINES_EXPLAINED = 2000, 2000
_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
#: Each rank meets the store when it starts, and describes its GPU once. The number is its process's or a thread's id.
_START = re.compile(
    r"[IW]\d{4} [\d:.]+ +(\d+) (tcp_utils|gpu_resources|device_context|gpu_context)\.cc:\d+\] "
    r"(?:The server starts|Successfully conn|Retry to|Please NOTE: device)"
)
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
_SIGNAL_TIME = re.compile(r"Aborted at (\d+) \(unix time\)")
_AT_EXIT = "terminate called without an active exception"
#: What a process may still write once its error is out.
_AFTERWARDS = re.compile(r"$|\s|[IWEF]\d{4} |LAUNCH |\[\d{4}-|-{5}|terminate |Exception ignored|.*Warning\b|.*NCCL ")
_FRAME = re.compile(r'\s*File "(.+)", line (\d+), in (\S+)')
_LIBRARY = re.compile(r"[/\\](?:site|dist)-packages[/\\]|[/\\]lib[/\\]python\d|^<")
_EXCEPTION = re.compile(r"[A-Za-z_][\w.]*(?::|$)")
_NATIVE = re.compile(r"\s*what\(\):\s*(.*)|(FatalError: .*)|(Fatal Python error: .*)|F\d{4} [\d:. ]+\S+\] (.*)")
_LOST_PEER = re.compile(
    r"gloo[:/].*(?:Exception|TIMEOUT|error|closed)|Connection (?:reset|closed|refused)|Broken pipe"
    r"|TCP (?:send|receive) error|NCCL error.*(?:remote|[Ss]ystem)|nccl(?:Remote|System)Error"
    r"|(?:[Ss]ocket|[Cc]onnect|collective|Store).*[Tt]ime(?:d )?out"
)
_STOPPED = re.compile(r"Termination signal|SIGTERM|^KeyboardInterrupt|killed by signal: (?:Terminated|Interrupt)")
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
    #: Whether it went up through the script's top level, which ends the process.
    ends_process: bool = False


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            head = file.read(_BYTES_READ)
            file.seek(max(path.stat().st_size - _BYTES_READ, len(head)))
            return source.decode(head + file.read())
    except OSError as error:
        raise ProgdiffError(f"{path}: {(error.strerror or '').lower()}") from None


def _is_progress(line: str) -> bool:
    return bool(_PROGRESS.match(line)) and not re.match(r"\w*Error\b|Error: |\d+ +\S+::", line)


def _python_error(lines: list[str], start: int) -> _Error:
    """Paddle puts its own tracebacks between an exception's type and its message."""
    at = next((at for at in range(start + 1, len(lines)) if _EXCEPTION.match(lines[at])), len(lines) - 1)
    kind, _, message = lines[at].partition(":")
    end = at + 1
    if not message.strip() or message.strip() == "In user code:":
        for later in range(end, min(end + 400, len(lines))):
            if lines[later].startswith(("Traceback", "FatalError")):
                break
            if re.match(r"\s*\w+(?:Error|NotMet): \S|\s*\(\w+\) \S|Out of memory", lines[later]):
                message, end = lines[later], later + 1
                break
    while end < len(lines) and lines[end].startswith(" "):
        end += 1
    outermost = next(filter(None, map(_FRAME.match, lines[start:at])), None)
    ends_process = outermost is not None and outermost[3] in ("<module>", "_run_module_as_main")
    return _Error(start, end, ": ".join(filter(None, (kind, message.strip()))), ends_process)


def _errors(lines: list[str]) -> Iterator[_Error]:
    at = 0
    while at < len(lines):
        if lines[at].endswith("Traceback (most recent call last):") and not re.search(r"C\+\+|Compile", lines[at]):
            error = _python_error(lines, at)
            at = max(error.end, at + 1)
            if not any(line.startswith(_CHAINED) for line in lines[at : at + 2]):  # the last of a chain counts
                yield error
            continue
        if native := _NATIVE.match(lines[at]):
            thrown = re.search(r"instance of '(.+)'", lines[at - 1])
            yield _Error(at, at + 1, (f"{thrown[1]}: " if thrown else "") + "".join(filter(None, native.groups())))
        at += 1


def _fatal_errors(lines: list[str]) -> list[_Error]:
    """Not those that training went on after."""
    errors, end = list(_errors(lines)), len(lines)
    for at in reversed(range(len(errors))):
        if any(map(_is_progress, lines[errors[at].end : end])):
            return errors[at + 1 :]
        end = errors[at].start
    return errors


def _last_launch(lines: list[str], is_relaunched: bool) -> list[str]:
    """The launcher adds to a log, and marks no beginning."""
    start, writers = 0, dict[str, str]()
    for at, line in enumerate(lines):
        if (sign := _START.match(line)) and writers.setdefault(sign[2], sign[1]) != sign[1]:
            start, writers = at, {sign[2]: sign[1]}
    lines = lines[start:]
    errors = list(_errors(lines))
    in_errors = {at for error in errors for at in range(error.start, error.end)}
    for error in reversed([error for error in errors if error.ends_process]):
        is_followed = any(later.ends_process and later.start > error.start for later in errors)
        until = next((later.start for later in errors if later.start > error.start), len(lines))
        rest = [lines[at] for at in range(error.end, until) if at not in in_errors]
        has_started = any(map(_START.match, rest))
        has_gone_on = is_relaunched and until == len(lines) and not all(map(_AFTERWARDS.match, rest))
        if is_followed or has_started or has_gone_on:
            return lines[error.end :]
    return lines


def _ending_of(error: _Error) -> Ending:
    is_stopped, has_lost_peer = (pattern.search(error.message) for pattern in (_STOPPED, _LOST_PEER))
    return Ending.STOPPED if is_stopped else Ending.LOST_PEER if has_lost_peer else Ending.OWN_ERROR


def _time_in(lines: Iterable[str]) -> str:
    return "".join(next((time.groups() for time in map(_TIME.search, lines) if time), ()))


def _add_known_cause(log: RankLog, lines: list[str]) -> None:
    """From all that the rank wrote since it last made progress."""
    start = next((at + 1 for at in reversed(range(len(lines))) if _is_progress(lines[at])), 0)
    connected = (at + 1 for at in reversed(range(start, len(lines))) if "Successfully connected" in lines[at])
    explained = explain("\n".join(lines[next(connected, start) :][-_LINES_EXPLAINED:]))
    if explained is None:
        return
    form, cause, details = explained
    if form.may_follow and log.ending is Ending.OWN_ERROR and not explain(log.message):
        return  # it was waiting, and then failed in another way
    if log.ending is Ending.OWN_ERROR or form.is_last_line or "DataLoader" in cause or "shared memory" in cause:
        log.ending, log.message, log.advice = (
            Ending.WAITING if form.may_follow else Ending.OWN_ERROR,
            cause,
            form.advice,
        )
        if _LOST_PEER.search(f"NCCL error {details.get('text')}"):
            log.ending = Ending.LOST_PEER
        log.awaited = [int(member) for member in details.get("members", "").split(",") if member]


def _rank_log(rank: int, lines: list[str]) -> RankLog:
    errors = _fatal_errors(lines)
    errors = [error for error in errors if not _ECHO.search(error.message)] or errors
    error = next((found for found in errors if _ending_of(found) is Ending.OWN_ERROR), next(iter(errors), None))
    log = RankLog(rank, message=lines[-1].strip()[:_LONGEST_MESSAGE] if lines else "")
    log.time = _time_in(reversed(lines[: error.start if error else None]))
    if error is not None:
        _add_error(log, lines, error)
    _add_known_cause(log, lines)
    return log


def _add_error(log: RankLog, lines: list[str], error: _Error) -> None:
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
    if signalled := _SIGNAL_TIME.search("\n".join(lines[error.start : error.end + 2])):
        log.signalled_at = int(signalled[1])
    if _ECHO.search(error.message) and _AT_EXIT in lines and any(map(_is_progress, lines)):
        log.ending = Ending.AT_EXIT


def _lines(text: str) -> list[str]:
    """Without the colours and trailing spaces that a terminal or a paste adds."""
    return [_COLOUR.sub("", line[:_LONGEST_LINE]).replace("\xa0", " ").rstrip() for line in text.rstrip().split("\n")]


def read_launch(files: list[LogFile], ranks: int = 0) -> Launch:
    launch = Launch([], ranks, launches=max(file.launches for file in files))
    whole = {file.path: _lines(_text(file.path)) for file in files}
    last = {file.path: _last_launch(whole[file.path], file.launches > 1) for file in files}
    relaunched = [lines for path, lines in last.items() if len(lines) < len(whole[path])]
    began = min(filter(None, map(_time_in, relaunched)), default="")
    if relaunched:
        launch.launches = max(launch.launches, 2)
    for file in files:
        lines = [] if file.is_written_to is False else last[file.path]
        is_older = file.is_written_to is None and "" < _time_in(reversed(lines)) < began
        if not file.is_of_last_launch or is_older:
            launch.older_logs.append(file.rank)
            continue
        launch.logs.append(_rank_log(file.rank, lines))
        launch.world_size = max(launch.world_size, file.world_size, file.rank + 1)
        text = "\n".join(whole[file.path] if lines else ())
        launch.degrees |= {name: int(degree) for name, degree in _DEGREE.findall(text)}
        launch.meta_optimizers.update(_META_OPTIMIZER.findall("\n".join(lines)))
        if re.search(r'distributed[/\\]parallel\.py", line \d+, in forward', text):
            launch.degrees.setdefault("dp", len(files))
    return launch
