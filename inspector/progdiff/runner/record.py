"""The keys of run.json that say what was run, and how it went."""

import re
from pathlib import Path

from progdiff.errors import ProgdiffError
from progdiff.ir.job import Job
from progdiff.ir.run import RUN_SCHEMA, Dropped, RankRecord, RunRecord, Settings, Strategies
from progdiff.judge.traffic import bytes_communicated
from progdiff.protocol.events import EventReader
from progdiff.protocol.task import Task, backend_of
from progdiff.readers.load import Loader
from progdiff.recording.recording import Recording
from progdiff.recording.records import Ending, Facts, Profiled, Step
from progdiff.report.stats import fitted_op_times
from progdiff.runner.plan import Plan
from progdiff.runner.processes import Outcome
from progdiff.strategies.marks import detect
from progdiff.strategies.registry import all_strategies

_STATIC_ON_PADDLE_3 = (
    "Paddle 3 no longer builds this in static mode, because some of its ops take only PIR values. "
    "Use --mode pir for a built-in model, or point --python at an environment with Paddle 2.6.2"
)
_NEEDS_PIR = re.compile(r"\bValue\b.*\bVariable\b|\bVariable\b.*\bValue\b|pir\.Value")


def load_dumps(folder: Path, record: RunRecord | None = None) -> Job | None:
    try:
        return Loader().load_folder(folder, record) if record else Loader().load(folder)
    except ProgdiffError:
        return None  # no rank got as far as a dump


def _unexplained(name: str, meta_optimizers: list[str]) -> Dropped:
    if name == "fuse_all_reduce_ops":
        return {"reason": "the strategies that were applied do not fuse their all-reduces", "fix": "Leave it out."}
    meta_optimizer = all_strategies()[name].meta_optimizer
    by = f"Fleet ran {meta_optimizer}" if meta_optimizer in meta_optimizers else "Paddle accepted it"
    return {
        "reason": f"{by}, but it changed nothing in the program",
        "fix": "Check its settings and the model's support for it.",
    }


def add_what_was_applied(strategies: Strategies, job: Job, facts: Facts) -> None:
    strategies["detected"] = found = detect(job)
    metas = strategies["meta_optimizers"]
    for name in strategies["requested"]:
        strategy = all_strategies()[name]
        is_expected = strategy.is_expected(strategies["settings"].get(name, {}))
        if name in found or name in (facts.applied or ()) or (strategy.meta_optimizer in metas and not is_expected):
            strategies["applied"].append(name)
        elif is_expected:
            why: Dropped = (facts.not_selected or {}).get(name) or _unexplained(name, metas)
            strategies["dropped"].append({"name": name, **why})


def _rank(rank: int, recording: Recording, job: Job | None, settings: Settings) -> RankRecord:
    own = Recording(records=[record for record in recording.records if record.rank == rank])
    steps = own.of(Step)
    names = dict.fromkeys(name for step in steps for name in step.metrics)
    record: RankRecord = {
        "rank": rank,
        "loss": [step.loss for step in steps if step.loss is not None],
        "step_seconds": [step.seconds for step in steps if step.seconds is not None],
        "peak_memory_bytes": next((ending.peak_memory_bytes for ending in reversed(own.of(Ending))), None),
        "is_update": [step.is_update for step in steps],
        "metrics": {name: [step.metrics.get(name) for step in steps] for name in names},
        "bytes_communicated": bytes_communicated(job, settings, rank, steps),
        "op_seconds": next((profiled.op_seconds for profiled in own.of(Profiled)), []),
    }
    for name in ("averaged", "k_steps", "recorded", "skipped"):
        if steps and None not in (by_step := [getattr(step, name) for step in steps]):
            record[name] = by_step
    record["op_seconds"] = fitted_op_times(record)
    return record


def _status(steps: list[Step], facts: Facts) -> str:
    """Of a task in which nothing failed."""
    return "trained" if steps else "ran" if facts.has_optimizer is False else "built"


def start_record(plan: Plan, task: Task, outcome: Outcome, facts: Facts) -> RunRecord:
    """All that needs no dump and no judge."""
    options, reason, steps = plan.options, outcome.reason, outcome.reader.recording.of(Step)
    mode = facts.mode or (facts.likely_mode or "static" if task.mode == "auto" else task.mode)
    if mode == "static" and plan.environment.is_paddle_3 and _NEEDS_PIR.search(reason or ""):
        reason = f"{reason}. {_STATIC_ON_PADDLE_3}"
    ran = bool(steps) or (task.action == "train" and outcome.status != "build failed") or mode == "eager"
    rings: dict[str, list[list[int]]] = {}
    for ring, members in facts.python_rings:
        rings.setdefault(str(ring), []).append(members)
    record: RunRecord = {
        "schema": RUN_SCHEMA,
        "paddle": facts.paddle or plan.environment.paddle,
        "device": task.device if ran else None,
        "backend": backend_of(task.device) if ran else None,
        "mode": mode,
        "model": plan.job.name if options.script else plan.model.rpartition("/")[2],
        "script": plan.secrets.in_words(task.script) if options.script else None,
        "optimizer": plan.optimizer or facts.optimizer,
        "world_size": task.ranks,
        "steps": max([task.steps, *(step.step for step in steps)]),
        "seed": options.seed,
        "status": outcome.status or _status(steps, facts),
        "reason": reason,
        "strategies": {
            "requested": list(task.strategies if facts.requested is None else facts.requested),
            "applied": [],
            "dropped": [],
            "settings": task.settings if facts.settings is None else facts.settings,
            "meta_optimizers": list(facts.meta_optimizers or ()),
            "detected": {},
            "switched_off": facts.switched_off or {},
            "set_too_late": list(facts.set_too_late or ()),
        },
        "ranks": [],
        "emulated": facts.emulated,
        "loss_is_of_last_micro_batch": bool(facts.loss_is_of_last_micro_batch),
        "measured": {"hang": outcome.hang} if outcome.hang and outcome.status else {},
        "workarounds": sorted(facts.workarounds),
        "notes": facts.notes + outcome.notes,
        "other_programs": facts.other_programs,
        "python_rings": rings,
    }
    if facts.parameter_paths:
        record["parameter_paths"] = facts.parameter_paths
    if options.shapes_only:
        record["shapes_only"] = True
    for rank, error in facts.thread_errors:
        if error.partition(", at ")[0] not in (reason or ""):
            told = f"a thread of rank {rank} raised {error}"
            if record["status"] in ("hung", "crashed", "build failed"):
                record["reason"] = f"{reason}. Before that, {told}"
            record["notes"].append(told)
    for rank, unlike in dict(facts.unlike_last_step).items() if record["status"] == "hung" else ():
        record["reason"] = f"{record['reason']}. Unlike in the step before, rank {rank} {unlike}"
    for symptom, problem in plan.environment.package_problems.items():
        if re.search(symptom, reason or ""):
            record["reason"] = f"{reason}. The cause: {problem}"
        else:
            record["notes"].append(problem)
    if plan.why_not_gpus and ran:
        record["notes"].insert(0, f"ran on CPUs: {plan.why_not_gpus}")
    return record


def rank_records(reader: EventReader, job: Job | None, settings: Settings) -> list[RankRecord]:
    ranks = sorted({event["rank"] for event in reader.of_kind("started")})
    return [_rank(rank, reader.recording, job, settings) for rank in ranks]
