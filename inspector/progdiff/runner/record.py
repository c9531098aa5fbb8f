"""Turns what the ranks reported into run.json."""

import re
from pathlib import Path

from progdiff.errors import ProgdiffError
from progdiff.ir.job import Job
from progdiff.ir.run import RUN_SCHEMA, Dropped, RankRecord, RunRecord, Settings, Strategies
from progdiff.protocol.events import Event, EventReader
from progdiff.protocol.task import Task, backend_of
from progdiff.readers.load import Loader
from progdiff.report.stats import fitted_op_times
from progdiff.runner import measurements
from progdiff.runner.one_card.peers import is_only_rounding, measure_peers
from progdiff.runner.one_card.steps import as_values, steps_in
from progdiff.runner.plan import Plan
from progdiff.runner.processes import Outcome
from progdiff.strategies.marks import detect
from progdiff.strategies.registry import all_strategies

_STATIC_ON_PADDLE_3 = (
    "Paddle 3 no longer builds this in static mode, because some of its ops take only PIR values. "
    "Use --mode pir for a built-in model, or point --python at an environment with Paddle 2.6.2"
)
_KERNELS_DIFFER = (
    "the copies of {} differ in their last digits, but their updates agree, as with GPU kernels that add up in no "
    "fixed order; that is not counted as drift"
)
_NEEDS_PIR = re.compile(r"\bValue\b.*\bVariable\b|\bVariable\b.*\bValue\b|pir\.Value")
#: The facts that every rank adds to. Of the others, the lowest rank's count.
_GATHERED = (
    "workarounds",
    "notes",
    "emulated",
    "other_programs",
    "python_rings",
    "variables",
    "thread_errors",
    "collectives",
)


def load_dumps(folder: Path, record: RunRecord | None = None) -> Job | None:
    try:
        return Loader().load_folder(folder, record) if record else Loader().load(folder)
    except ProgdiffError:
        return None  # no rank got as far as a dump


def facts_in(reader: EventReader) -> Event:
    facts: Event = {name: [] for name in _GATHERED}
    events = reader.of_kind("facts")
    for event in sorted(events, key=lambda event: -event["rank"]):
        facts |= {name: value for name, value in event.items() if name not in _GATHERED}
    for event in events:
        for name in event.keys() & _GATHERED:
            facts[name] += [item for item in event[name] if item not in facts[name]]
    return facts


def _unexplained(name: str, meta_optimizers: list[str]) -> Dropped:
    if name == "fuse_all_reduce_ops":
        return {"reason": "the strategies that were applied do not fuse their all-reduces", "fix": "Leave it out."}
    meta_optimizer = all_strategies()[name].meta_optimizer
    by = f"Fleet ran {meta_optimizer}" if meta_optimizer in meta_optimizers else "Paddle accepted it"
    return {
        "reason": f"{by}, but it changed nothing in the program",
        "fix": "Check its settings and the model's support for it.",
    }


def add_what_was_applied(strategies: Strategies, job: Job, facts: Event) -> None:
    strategies["detected"] = found = detect(job)
    metas = strategies["meta_optimizers"]
    for name in strategies["requested"]:
        strategy = all_strategies()[name]
        is_expected = strategy.is_expected(strategies["settings"].get(name, {}))
        if name in found or name in facts.get("applied", ()) or (strategy.meta_optimizer in metas and not is_expected):
            strategies["applied"].append(name)
        elif is_expected:
            why: Dropped = facts.get("not_selected", {}).get(name) or _unexplained(name, metas)
            strategies["dropped"].append({"name": name, **why})


def _rank(rank: int, events: list[Event], job: Job | None, settings: Settings) -> RankRecord:
    steps = [event for event in events if event["kind"] == "step"]
    last = {event["kind"]: event for event in events}
    names = dict.fromkeys(name for step in steps for name in step["metrics"])
    record: RankRecord = {
        "rank": rank,
        "loss": [step["loss"] for step in steps if step["loss"] is not None],
        "step_seconds": [step["seconds"] for step in steps if step["seconds"] is not None],
        "peak_memory_bytes": last.get("measured", {}).get("peak_memory_bytes"),
        "is_update": [step["update"] for step in steps],
        "metrics": {name: [step["metrics"].get(name) for step in steps] for name in names},
        "bytes_communicated": measurements.bytes_communicated(job, settings, rank, steps),
        "op_seconds": last.get("profiled", {}).get("op_seconds", []),
    }
    for name in ("averaged", "k_steps", "recorded", "skipped"):
        if steps and all(name in step for step in steps):
            record[name] = [step[name] for step in steps]
    record["op_seconds"] = fitted_op_times(record)
    return record


def _status(reader: EventReader, facts: Event) -> str:
    """Of a task in which nothing failed."""
    if reader.of_kind("step"):
        return "trained"
    return "built" if facts.get("has_optimizer", True) else "ran"


def start_record(plan: Plan, task: Task, outcome: Outcome, facts: Event) -> RunRecord:
    """All that needs no dump."""
    options, reader, reason = plan.options, outcome.reader, outcome.reason
    steps = reader.of_kind("step")
    mode = facts.get("mode") or (facts.get("likely_mode", "static") if task.mode == "auto" else task.mode)
    if mode == "static" and plan.environment.is_paddle_3 and _NEEDS_PIR.search(reason or ""):
        reason = f"{reason}. {_STATIC_ON_PADDLE_3}"
    ran = bool(steps) or (task.action == "train" and outcome.status != "build failed") or mode == "eager"
    most_drifted, drift = measurements.largest_spread(reader)
    rings: dict[str, list[list[int]]] = {}
    for ring, members in facts["python_rings"]:
        rings.setdefault(str(ring), []).append(members)
    samples = next((step["samples"] for step in steps if step["samples"]), None)
    measured = measurements.measure(reader, drift)
    if task.device == "gpu" and (apart := measured.get("drift")) and is_only_rounding(apart, reader):
        del measured["drift"]
        facts["notes"].append(_KERNELS_DIFFER.format(apart["parameters"][0]))
    peers = measure_peers(reader, is_whole=outcome.status is None)
    batches = facts.get("batches") or len(peers.get("data", {}).get("batches", ())) or task.ranks
    record: RunRecord = {
        "schema": RUN_SCHEMA,
        "paddle": facts.get("paddle", plan.environment.paddle),
        "device": task.device if ran else None,
        "backend": backend_of(task.device) if ran else None,
        "mode": mode,
        "model": plan.job.name if options.script else plan.model.rpartition("/")[2],
        "script": plan.secrets.in_words(task.script) if options.script else None,
        "optimizer": plan.optimizer or facts.get("optimizer"),
        "world_size": task.ranks,
        "steps": max([task.steps, *(step["step"] for step in steps)]),
        "seed": options.seed,
        "samples_per_step": samples and samples * batches,
        "status": outcome.status or _status(reader, facts),
        "reason": reason,
        "strategies": {
            "requested": facts.get("requested", task.strategies),
            "applied": [],
            "dropped": [],
            "settings": facts.get("settings", task.settings),
            "meta_optimizers": facts.get("meta_optimizers", []),
            "detected": {},
            "switched_off": facts.get("switched_off", {}),
            "set_too_late": facts.get("set_too_late", []),
        },
        "ranks": [],
        "emulated": facts["emulated"],
        "loss_is_of_last_micro_batch": facts.get("loss_is_of_last_micro_batch", False),
        "replica_drift": drift,
        "most_drifted_parameter": most_drifted if drift else None,
        "equivalence": None,
        "measured": measured | peers,
        "values": as_values(steps_in(reader.of_kind("values"))),
        "workarounds": sorted(facts["workarounds"]),
        "notes": facts["notes"] + outcome.notes,
        "other_programs": facts["other_programs"],
        "python_rings": rings,
    }
    if options.shapes_only:
        record["shapes_only"] = True
        record["measured"] = {"unused_collectives": unused} if (unused := measured.get("unused_collectives")) else {}
    if outcome.hang and outcome.status:
        record["measured"]["hang"] = outcome.hang
    if record["status"] == "ran":
        record["measured"]["collectives"] = sum(count for _, count in facts["collectives"])
    for rank, error in facts["thread_errors"]:
        if error.partition(", at ")[0] not in (reason or ""):
            told = f"a thread of rank {rank} raised {error}"
            if record["status"] in ("hung", "crashed", "build failed"):
                record["reason"] = f"{reason}. Before that, {told}"
            record["notes"].append(told)
    if problem := plan.environment.numpy_problem:
        if "0-dimensional arrays" in (reason or ""):
            record["reason"] = f"{reason}. The cause: {problem}"
        else:
            record["notes"].append(problem)
    if plan.why_not_gpus and ran:
        record["notes"].insert(0, f"ran on CPUs: {plan.why_not_gpus}")
    return record


def rank_records(reader: EventReader, job: Job | None, settings: Settings) -> list[RankRecord]:
    by_rank: dict[int, list[Event]] = {}
    for event in reader.events:
        by_rank.setdefault(event["rank"], []).append(event)
    return [_rank(rank, events, job, settings) for rank, events in sorted(by_rank.items())]
