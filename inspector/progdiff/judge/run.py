"""All that a run's recordings show, as keys of its run.json."""

import zlib
from copy import deepcopy
from pathlib import Path

from progdiff.ir.job import Job
from progdiff.ir.run import USUAL_STEPS, RunRecord, steps_watched
from progdiff.judge import measurements, peers, state
from progdiff.judge.branches import provoke
from progdiff.judge.evaluation import compare_evaluation
from progdiff.judge.one_card import compare_with_one_card, distributed
from progdiff.judge.restart import compare_restart
from progdiff.judge.starts import Needed, Starts
from progdiff.judge.steps import as_values
from progdiff.judge.verdict import add_verdict
from progdiff.recording import files
from progdiff.recording.experiments import ORIGIN, Experiment
from progdiff.recording.records import Step

_KERNELS_DIFFER = (
    "the copies of {} differ in their last digits, but their updates agree, as with GPU kernels that add up in no "
    "fixed order; that is not counted as drift"
)


def measure(starts: Starts, record: RunRecord) -> None:
    """What the main run shows by itself."""
    main, steps = starts.main, distributed(starts.steps(Experiment()))
    most_drifted, drift = measurements.largest_spread(main)
    measured = measurements.measure(main, drift) | peers.measure(main, steps) | state.measure(main, steps)
    if record["device"] == "gpu" and (apart := measured.get("drift")) and peers.is_only_rounding(apart, steps):
        del measured["drift"]
        note = _KERNELS_DIFFER.format(apart["parameters"][0])
        record["notes"] += [note] * (note not in record["notes"])
    if record.get("shapes_only"):
        measured = {"unused_collectives": unused} if (unused := measured.get("unused_collectives")) else {}
    if hang := record.get("measured", {}).get("hang"):  # the runner saw that
        measured["hang"] = hang
    if record["status"] == "ran":
        measured["collectives"] = sum(count for _, count in main.facts.collectives)
    record |= {"measured": measured, "values": as_values(steps), "equivalence": None}
    by_step: dict[int, list[tuple[int, list[int]]]] = {}
    for step in main.of(Step):
        by_step.setdefault(step.step, []).append((step.rank, step.checksums))
    record["checksums"] = [zlib.crc32(str(sorted(own)).encode()) for _, own in sorted(by_step.items())]
    if main.facts.planned_steps:
        record["planned_steps"] = main.facts.planned_steps
    samples = next((step.samples for step in main.of(Step) if step.samples), None)
    batches = main.facts.batches or len(measured.get("data", {}).get("batches", ())) or record["world_size"] or 1
    record["samples_per_step"] = samples and samples * batches
    record |= {"replica_drift": drift, "most_drifted_parameter": most_drifted if drift else None}


def compare(starts: Starts, record: RunRecord) -> None:
    """What further starts show. It raises `Needed` until it has them all."""
    not_finite = record["measured"].get("not_finite")
    if not_finite and record["mode"] == "eager" and record["status"] != "interrupted":
        # Looking at every result is slow, so it is done in a second run, and for that step alone.
        not_finite |= measurements.origin_in(starts[Experiment(ORIGIN, not_finite["step"])])
    if not starts.main.facts.is_to_be_compared:
        return
    # Watching beyond the usual steps may reach a crash, as in the last save. What was trained before it still counts.
    has_crashed_late = record["status"] == "crashed" and steps_watched(record) > USUAL_STEPS
    if (record["status"] == "trained" or has_crashed_late) and record["equivalence"] is None:
        compare_with_one_card(starts, record)
    if record["status"] == "trained":
        if resume := compare_restart(starts, record["device"] or "cpu"):
            record["resume"] = resume
        has_own_batches = len(record["measured"].get("data", {}).get("batches", ())) > 1
        if has_own_batches and "drift" not in record["measured"] and (provoked := provoke(starts)):
            record["provoked"] = provoked
        if (record["equivalence"] or {}).get("equal") and (evaluation := compare_evaluation(starts)):
            record["evaluation"] = evaluation


def judge_again(job: Job) -> None:
    """Replace what a job folder's run.json says by what its recordings show, if it has all of them."""
    recordings = files.read(Path(job.name)) if job.run and Path(job.name).is_dir() else []
    if job.run is None or not any(recording.experiment == Experiment() for recording in recordings):
        return
    starts, stored = Starts(recordings), job.run
    judged = deepcopy(stored)
    for key in ("resume", "evaluation", "provoked"):
        judged.pop(key, None)  # type: ignore[misc]
    measure(starts, judged)
    try:
        compare(starts, judged)
    except Needed:
        return  # a start is missing, and what it showed must not be lost
    job.run = judged
    add_verdict(judged, job if job.programs else None, starts.main.facts, None)
