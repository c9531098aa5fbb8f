"""Starts a script again on the checkpoint that it saved, and compares what follows with the unbroken run."""

import shlex
from dataclasses import replace
from math import isclose

from progdiff.ir.run import RANDOM_STATE, Resume
from progdiff.protocol.events import Event, EventReader
from progdiff.protocol.task import Task
from progdiff.runner import kept_files
from progdiff.runner.record import facts_in
from progdiff.runner.workers import Workers

_COMPARED_STEPS = 2
#: Some GPU kernels add up in no fixed order.
_LOSS_TOLERANCE = {"cpu": 0.0, "gpu": 1e-4}
#: Each rank's report of one step. That of step 0 has only the checksums that it began with.
Reports = dict[int, Event]


def _by_step(reader: EventReader) -> dict[int, Reports]:
    steps: dict[int, Reports] = {}
    for event in reader.of_kind("ready", "step"):
        steps.setdefault(event.get("step", 0), {})[event["rank"]] = event
    return {number: reports for number, reports in steps.items() if len(reports) == len(steps.get(0, ()))}


def _differ(unbroken: Reports, restarted: Reports, fact: str) -> bool:
    def of(report: Event) -> object:
        return report.get(fact, report.get("metrics", {}).get(fact))

    return any(of(report) != of(restarted[rank]) for rank, report in unbroken.items())


def _losses_differ(unbroken: Reports, restarted: Reports, tolerance: float) -> bool:
    pairs = ((report["loss"], restarted[rank]["loss"]) for rank, report in unbroken.items())
    return any(not isclose(*pair, rel_tol=tolerance) for pair in pairs if None not in pair)


def not_restored(unbroken: list[Reports], restarted: list[Reports], device: str, draws_batches: bool) -> list[str]:
    """Both begin with the state at the checkpoint. What differs first hides what else might."""
    lost = ["weights"] if _differ(unbroken[0], restarted[0], "checksums") else []
    names = {
        "rate": "schedule",
        "learning_rate": "schedule",
        "loss_scale": "loss scale",
        "batch": RANDOM_STATE if draws_batches else "data position",
    }
    for at, (before, after) in enumerate(zip(unbroken[1:], restarted[1:])):
        lost += dict.fromkeys(name for fact, name in names.items() if _differ(before, after, fact))
        if not lost and _losses_differ(before, after, _LOSS_TOLERANCE[device]):
            lost.append("optimizer state" if at and device == "gpu" else RANDOM_STATE)
        if not lost and device == "cpu" and _differ(before, after, "checksums"):
            lost.append("optimizer state")
        if lost:
            break
    return lost


def _started_again(workers: Workers, task: Task, steps: int, **changes: object) -> Task:
    again = replace(task, folder=str(workers.new_folder()), steps=steps, waits_for_updates=False)
    return replace(again, profile=False, equivalence=False, **changes)  # type: ignore[arg-type]


def _compare(workers: Workers, task: Task, reader: EventReader, saved_at: list[int]) -> Resume | None:
    unbroken, saver, step = _by_step(reader), task, saved_at[-1]
    if step + 1 not in unbroken:  # no step follows the last checkpoint, so the job runs once more, up to an earlier one
        if (step := next((found for found in saved_at if found + 1 in unbroken), 0)) == 0:
            return None
        saver = _started_again(workers, task, step)
        if _differ(unbroken[step], _by_step(workers.together(saver).reader).get(step, unbroken[0]), "checksums"):
            return {"equal": None, "summary": "not compared: two starts of the script differ. Give it fixed seeds"}
    arguments = shlex.split(workers.plan.options.resume_with)
    request = {"checkpoint": kept_files.paths_written(saver)}
    again = _started_again(workers, task, _COMPARED_STEPS, script=task.script + arguments, extra=request)
    outcome = workers.together(replace(again, files_from=saver.folder))
    restarted = _by_step(outcome.reader)
    has_weights = 0 in restarted and not _differ(unbroken[step], restarted[0], "checksums")
    has_moved = _differ(unbroken[0], unbroken[step], "checksums")
    if not (facts_in(outcome.reader).get("has_loaded") or (has_weights and has_moved) or arguments):
        return {"equal": None, "summary": "not compared: the script does not resume by itself; see --resume-with"}
    after = f"a restart from the checkpoint of step {step}"
    if 1 not in restarted:
        if outcome.status is None:
            return {"equal": None, "step": step, "summary": f"not compared: {after} trains no further"}
        return {"equal": False, "step": step, "not_restored": [], "summary": f"{after} fails: {outcome.reason}"}
    # A batch that the unbroken run took at another step shows a lost position. A new one may have been drawn.
    is_known = any(not _differ(reports, restarted[1], "batch") for number, reports in unbroken.items() if number)
    draws = not is_known or any(event.get("draws_batches") for event in reader.of_kind("values"))
    before = [unbroken[number] for number in range(step, step + _COMPARED_STEPS + 1) if number in unbroken]
    lost = not_restored(before, [restarted[number] for number in sorted(restarted)], task.device, draws)
    summary = f"{after} does not restore the {' and the '.join(lost)}" if lost else f"{after} equals the unbroken run"
    return {"equal": not lost, "step": step, "not_restored": lost, "summary": summary}


def compare_restart(workers: Workers, task: Task, reader: EventReader) -> Resume | None:
    """None if the script left no checkpoint in the middle of its training."""
    saved_at = sorted({event["step"] for event in reader.of_kind("checkpoint")} - {0})
    if not saved_at or not task.has_private_files or not kept_files.paths_written(task):
        return None
    return _compare(workers, task, reader, saved_at)
