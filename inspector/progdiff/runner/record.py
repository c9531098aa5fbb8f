"""Turns what the ranks reported into run.json. docs/formats.md describes it."""

from dataclasses import replace
from math import isfinite
from pathlib import Path
from typing import Any

from progdiff.checks.run import check
from progdiff.errors import ProgdiffError
from progdiff.ir.job import Job
from progdiff.ir.schedule import schedules
from progdiff.ir.traffic import is_pipeline_stage, messages_of
from progdiff.readers.load import Loader
from progdiff.readers.records import RUN_SCHEMA, request_in_run
from progdiff.runner.environment import Environment
from progdiff.runner.processes import Outcome
from progdiff.runner.protocol import BACKENDS, Event, Task
from progdiff.strategies.marks import detect
from progdiff.strategies.registry import all_strategies

Record = dict[str, Any]
#: From worst to best. A run's verdict is that of its worst problem.
VERDICTS = ("interrupted", "build failed", "hung", "crashed", "faulty", "dropped", "diverged", "ok")
_STATIC_ON_PADDLE_3 = (
    "Paddle 3 no longer builds this in static mode, because some of its ops take only PIR values. "
    "Use --mode pir, or point --python at an environment with Paddle 2.6.2"
)


def load_dumps(folder: Path) -> Job | None:
    try:
        return Loader().load(folder)
    except ProgdiffError:
        return None  # no rank got as far as a dump


def _strategies(task: Task, facts: Event, job: Job | None) -> Record:
    requested, settings = facts.get("requested", task.strategies), facts.get("settings", task.settings)
    found = detect(job) if job else {}
    metas, dropped, applied = facts.get("meta_optimizers", []), [], []
    for name in requested if job else ():
        strategy = all_strategies()[name]
        if name in found or (strategy.meta_optimizer in metas and not strategy.is_expected(settings.get(name, {}))):
            applied.append(name)
        elif strategy.is_expected(settings.get(name, {})):
            by = f"Fleet ran {strategy.meta_optimizer}" if strategy.meta_optimizer in metas else "Paddle accepted it"
            unexplained = {
                "reason": f"{by}, but it changed nothing in the program",
                "fix": "Check its settings and the model's support for it.",
            }
            if name == "fuse_all_reduce_ops":
                unexplained = {
                    "reason": "the strategies that were applied do not fuse their all-reduces",
                    "fix": "Leave it out.",
                }
            dropped.append({"name": name, **facts.get("not_selected", {}).get(name, unexplained)})
    return {
        "requested": requested,
        "applied": applied,
        "dropped": dropped,
        "settings": settings,
        "meta_optimizers": metas,
        "detected": found,
    }


def _bytes_communicated(job: Job | None, task: Task, rank: int, steps: list[Event]) -> int | None:
    """The sizes in the dump, times how often each op ran."""
    main = job.program("main", rank) if job else None
    if job is None or main is None or not steps:
        return None
    when, total = schedules(main, job.program("startup", rank)), 0
    averagings = sum(bool(step.get("averaged")) for step in steps)
    # A trace holds every micro-batch; a program holds one.
    parts = task.setting("pipeline", "accumulate_steps", 1) if is_pipeline_stage(main) else 1
    parts = {"eager": 1, "pir": parts * task.setting("gradient_merge", "k_steps", 1)}.get(main.dialect, parts)
    unknown_blocks = [
        block
        for block in dict.fromkeys(message.op.block for message in messages_of(main))
        if block and when[block].steps is None
    ]
    for message in messages_of(main):
        schedule = when[message.op.block]
        if not message.op.block:
            times = len(steps) * (parts if message.op.phase in ("forward", "backward") else 1)
        elif "averaged" in steps[0] and len(unknown_blocks) == 1 and message.op.block in unknown_blocks:
            certain = sum(
                step <= len(steps)
                for found in when.values()
                for step in found.steps or ()
                if found.description.startswith("on the first")
            )
            times = averagings - certain
        elif schedule.steps is None:
            return None
        else:
            later = (
                range(schedule.steps[-1] + schedule.period, len(steps) + 1, schedule.period) if schedule.period else ()
            )
            times = sum(step <= len(steps) for step in schedule.steps) + len(later)
        if message.bytes is None:
            return None
        total += message.bytes * times
    return total


def _rank(task: Task, rank: int, events: list[Event], job: Job | None) -> Record:
    steps = [event for event in events if event["kind"] == "step"]
    last = {event["kind"]: event for event in events}
    metrics = {name: [step["metrics"].get(name) for step in steps] for name in (steps[0]["metrics"] if steps else ())}
    record = {
        "rank": rank,
        "loss": [step["loss"] for step in steps if step["loss"] is not None],
        "step_seconds": [step["seconds"] for step in steps],
        "peak_memory_bytes": last.get("measured", {}).get("peak_memory_bytes"),
        "is_update": [step["update"] for step in steps],
        "metrics": metrics,
        "bytes_communicated": _bytes_communicated(job, task, rank, steps),
        "op_seconds": last.get("profiled", {}).get("op_seconds", []),
    }
    return record | {
        name: [step[name] for step in steps]
        for name in ("averaged", "k_steps", "recorded")
        if steps and name in steps[0]
    }


def build_record(environment: Environment, task: Task, outcome: Outcome, job: Job | None) -> Record:
    reader = outcome.reader
    facts: Event = {}
    for event in reversed(reader.of_kind("built", "failed")):
        facts |= event
    by_rank: dict[int, list[Event]] = {}
    for event in reader.events:
        by_rank.setdefault(event["rank"], []).append(event)
    is_whole = job is not None and len(reader.of_kind("built")) >= len(job.ranks) and outcome.status != "build failed"
    drift: Record = next((event["drift"] for event in reader.of_kind("measured") if event["drift"]), {})
    trained, reason = bool(reader.of_kind("step")), outcome.reason
    if (
        outcome.status == "build failed"
        and task.mode == "static"
        and environment.is_paddle_3
        and "Value" in (reason or "")
    ):
        reason = f"{reason}. {_STATIC_ON_PADDLE_3}"
    ran = trained or task.action == "train" or facts.get("mode") == "eager"
    return {
        "schema": RUN_SCHEMA,
        "paddle": facts.get("paddle", environment.paddle),
        "device": task.device if ran else None,
        "backend": BACKENDS[task.device] if ran else None,
        "mode": facts.get("mode", task.mode),
        "model": task.model.rpartition("/")[2],
        "optimizer": facts.get("optimizer", task.optimizer),
        "world_size": task.ranks,
        "steps": task.steps,
        "seed": task.seed,
        "samples_per_step": facts["batch_size"] * facts["batches"] if trained else None,
        "status": outcome.status or ("trained" if trained else "built"),
        "reason": reason,
        "strategies": _strategies(task, facts, job if is_whole else None),
        "ranks": [_rank(task, rank, events, job) for rank, events in sorted(by_rank.items())],
        "replica_drift": drift.get("value"),
        "most_drifted_parameter": drift.get("parameter"),
        "equivalence": None,
        "workarounds": sorted({note for event in reader.events for note in event.get("workarounds", ())}),
    }


def judge(record: Record, job: Job | None) -> None:
    """Add the run's problems, warnings and verdict. A problem's key tells when two runs have the same one."""
    problems, warnings = [], []

    def add(verdict: str, key: str, message: str) -> None:
        problems.append({"verdict": verdict, "key": key, "message": message})

    if record["status"] in VERDICTS:
        add(record["status"], record["status"], record["reason"] or record["status"])
    for dropped in record["strategies"]["dropped"]:
        add("dropped", dropped["name"], f"{dropped['name']} was dropped: {dropped['reason']}")
    if job is not None and record["status"] not in ("build failed", "interrupted"):
        for finding in check(
            replace(job, run=record), request_in_run(record), ignore=["strategy-not-applied"]
        ).findings:
            if finding.severity == "error":
                add("faulty", finding.rule, f"{finding.what} ({finding.rule})")
            elif finding.severity == "warning":
                warnings.append(f"{finding.what} ({finding.rule})")
    if record["replica_drift"] and not record["replica_drift"] <= 1e-6:
        add(
            "diverged",
            "drift",
            f"the replicas drifted apart by {record['replica_drift']:.3g} ({record['most_drifted_parameter']})",
        )
    if steps := [
        rank["loss"].index(loss) + 1 for rank in record["ranks"] for loss in rank["loss"] if not isfinite(loss)
    ]:
        add("diverged", "not finite", f"the loss is not finite at step {min(steps)}")
    if (record["equivalence"] or {}).get("equal") is False:
        add("diverged", "equivalence", record["equivalence"]["summary"])
    problems.sort(key=lambda problem: VERDICTS.index(problem["verdict"]))
    record |= {"problems": problems, "warnings": warnings, "verdict": problems[0]["verdict"] if problems else "ok"}
