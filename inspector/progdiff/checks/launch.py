"""Which rank of a launch failed first, and what to try next."""

import shlex
from collections.abc import Iterator
from math import prod

from progdiff.checks.findings import ERROR, WARNING, rank_list
from progdiff.checks.rule import Fault, Occurrence
from progdiff.ir.job import Request
from progdiff.ir.launch import Ending, Launch, RankLog
from progdiff.strategies.registry import all_strategies

_DEGREES = {"dp": "data_parallel", "mp": "tensor_parallel", "pp": "pipeline", "sharding": "sharding"}
_OWN_ERROR = Fault(ERROR, "{who} failed{first}{where}: {message}", "{aftermath}", "{advice}")
_VANISHED = Fault(
    ERROR,
    "{who} ended first, with no error in its log: it was killed, as when memory runs out, or it exited by itself",
    "{aftermath}",
    "Look for the kill in `dmesg` and in the launcher's exit code (-9). {advice}",
)
_NO_CAUSE = Fault(ERROR, "No log here shows the cause: {told}", "{aftermath}", "{advice}")
_WAITING = Fault(ERROR, "{who} could not go on: {message}{absent}", "{aftermath}", "{advice}")
_FROM_OUTSIDE = Fault(
    ERROR,
    "The job was stopped from outside: a signal reached every rank{when}, and none had failed",
    "What it was writing then, such as a checkpoint, may be incomplete.",
    "Look for a scheduler's time limit or pre-emption, a closed terminal, or a failure on another node.",
)
_AT_EXIT = Fault(
    WARNING,
    "{who} aborted with `terminate called without an active exception`",
    "That is what a thread does that is still running when the script exits, so training itself may have finished.",
    "Stop the data loader, or reset its reader, before the script ends.",
)


def strategies_in_force(launch: Launch, request: Request | None) -> list[str]:
    names = [name for name, strategy in all_strategies().items() if strategy.meta_optimizer in launch.meta_optimizers]
    names += [_DEGREES[name] for name, degree in launch.degrees.items() if degree > 1]
    return list(dict.fromkeys([*filter(all_strategies().__contains__, request.strategies if request else ()), *names]))


def _ranks(logs: list[RankLog]) -> str:
    return rank_list(log.rank for log in logs)


def _advice(launch: Launch, log: RankLog | None, strategies: list[str]) -> str:
    script = shlex.quote(next((log.script for log in launch.logs if log.script), "SCRIPT"))
    size, needed = launch.world_size, prod(launch.degrees.values())
    if log and log.was_building and needed > 1 and size % needed:
        return f"The degrees need {needed} ranks, and it had {size}. Try: progdiff run --ranks {needed} -- {script}"
    if log and log.was_building and strategies[1:]:
        return (
            f"Find the smallest set of strategies that fails: progdiff matrix --build-only --ranks {size} -- {script}"
        )
    return f"Watch it fail, with each rank's programs: progdiff run --ranks {size} -- {script}"


def _aftermath(launch: Launch, strategies: list[str]) -> str:
    lost, stopped = ([log for log in launch.logs if log.ending is end] for end in (Ending.LOST_PEER, Ending.STOPPED))
    told = []
    if lost:
        told.append(f"The connection errors on {_ranks(lost)} only followed.")
    if stopped:
        told.append(f"The launcher then stopped {_ranks(stopped)}.")
    return " ".join([*told, f"Strategies in force: {', '.join(strategies) or 'none that the logs name'}."])


def _where(log: RankLog) -> str:
    where = f", in the op {log.op}" if log.op else ""
    if log.place:
        where += f", at {log.place} (`{log.code}`)" if log.code else f", at {log.place}"
    return where


def _waits(waiting: list[RankLog], aftermath: str) -> Iterator[Occurrence]:
    alike: dict[str, list[RankLog]] = {}
    for log in waiting:
        alike.setdefault(log.message, []).append(log)
    for message, logs in alike.items():
        ranks = [log.rank for log in logs]
        others = sorted(set(logs[0].awaited) - set(ranks))
        absent = f"; no log shows that {rank_list(others)} joined it" if others else ""
        words = {"who": _ranks(logs).capitalize(), "message": message, "absent": absent, "advice": logs[0].advice}
        yield _WAITING.at([], aftermath=aftermath, **words).on(ranks)


def failures(launch: Launch, request: Request | None) -> Iterator[Occurrence]:
    strategies, logs = strategies_in_force(launch, request), sorted(launch.logs, key=lambda log: log.time)
    aftermath, errors = _aftermath(launch, strategies), dict[tuple[str, str | None], list[RankLog]]()
    for log in logs:
        if log.ending is Ending.OWN_ERROR:
            errors.setdefault((log.message, log.place), []).append(log)
    for at, (log, *alike) in enumerate(errors.values()):
        is_first = len(alike) + 1 < len(logs) and not at and (len(errors) == 1 or log.time)
        words = {"who": _ranks([log, *alike]).capitalize(), "first": " first" if is_first else "", "where": _where(log)}
        words |= {"message": log.message.rstrip("."), "advice": log.advice or _advice(launch, log, strategies)}
        yield _OWN_ERROR.at([], aftermath=aftermath, **words).on([failed.rank for failed in (log, *alike)])
    if aborted := [log for log in logs if log.ending is Ending.AT_EXIT]:
        yield _AT_EXIT.at([], who=_ranks(aborted).capitalize()).on([log.rank for log in aborted])
    silent = [log for log in logs if log.ending is Ending.SILENT]
    if errors or aborted or len(silent) == len(logs):
        return
    if waiting := [log for log in logs if log.ending is Ending.WAITING]:
        yield from _waits(waiting, aftermath)
        return
    if all(log.ending is Ending.STOPPED for log in logs):
        seconds = {log.signalled_at for log in logs}
        when = " in the same second" if len(seconds) == 1 and None not in seconds and logs[1:] else ""
        yield _FROM_OUTSIDE.at([], when=when).on([log.rank for log in logs])
        return
    advice = _advice(launch, None, strategies)
    if suspects := [log for log in silent if any(other.peer == log.rank for other in logs)] or silent:
        who = f"One of {_ranks(suspects)}" if suspects[1:] else _ranks(suspects).capitalize()
        last = f"Its last line is `{suspects[0].message}`. " if len(suspects) == 1 and suspects[0].message else ""
        yield _VANISHED.at([], who=who, aftermath=last + aftermath, advice=advice).on([log.rank for log in suspects])
        return
    lost = [log for log in logs if log.ending is Ending.LOST_PEER]
    told = f"{_ranks(lost)} lost a connection ({lost[0].message})"
    effect = (
        "The job hung, or the cause is outside it."
        if len(logs) == launch.world_size
        else "Other ranks' logs are absent."
    )
    yield _NO_CAUSE.at([], told=told, aftermath=effect, advice=advice).on([log.rank for log in logs])
