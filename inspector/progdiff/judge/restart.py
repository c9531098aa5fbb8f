"""Compares a start on the script's own checkpoint with the unbroken run."""

from math import isclose

from progdiff.ir.run import RANDOM_STATE, Resume
from progdiff.judge.starts import Starts
from progdiff.recording.compared import DRAWN, Compared
from progdiff.recording.experiments import REPEAT, RESTART, Experiment
from progdiff.recording.recording import Recording
from progdiff.recording.records import Checkpoint, Ready, Step

_COMPARED_STEPS = 2
#: Some GPU kernels add up in no fixed order.
_LOSS_TOLERANCE = {"cpu": 0.0, "gpu": 1e-4}
#: Each rank's report of one step. That of step 0 has only the checksums that it began with.
Reports = dict[int, Step]


def _by_step(recording: Recording) -> dict[int, Reports]:
    steps = {0: {ready.rank: Step(keys=ready.keys, checksums=ready.checksums) for ready in recording.of(Ready)}}
    for step in recording.of(Step):
        steps.setdefault(step.step, {})[step.rank] = step
    return {number: reports for number, reports in steps.items() if reports and len(reports) == len(steps[0])}


def _differ(unbroken: Reports, restarted: Reports, fact: str) -> bool:
    def of(report: Step) -> object:
        return getattr(report, fact, report.metrics.get(fact))

    return any(of(report) != of(restarted[rank]) for rank, report in unbroken.items())


def _losses_differ(unbroken: Reports, restarted: Reports, tolerance: float) -> bool:
    pairs = ((report.loss, restarted[rank].loss) for rank, report in unbroken.items())
    return any(
        not isclose(one, other, rel_tol=tolerance) for one, other in pairs if one is not None and other is not None
    )


def not_restored(unbroken: list[Reports], restarted: list[Reports], device: str, draws_batches: bool) -> list[str]:
    """Both begin with the state at the checkpoint. What differs first hides what else might."""
    lost = ["weights"] if _differ(unbroken[0], restarted[0], "by_key") else []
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
        if not lost and device == "cpu" and _differ(before, after, "by_key"):
            lost.append("optimizer state")
        if lost:
            break
    return lost


def compare_restart(starts: Starts, device: str) -> Resume | None:
    """None if the script left no checkpoint in the middle of its training."""
    main = starts.main
    saved_at = sorted({checkpoint.step for checkpoint in main.of(Checkpoint)} - {0})
    if not saved_at or not main.facts.has_left_checkpoint:
        return None
    unbroken, step, saved_by = _by_step(main), saved_at[-1], 0
    if step + 1 not in unbroken:  # no step follows the last checkpoint, so the job runs once more, up to an earlier one
        step = saved_by = next((found for found in saved_at if found + 1 in unbroken), 0)
        if not step:
            return None
        if _differ(unbroken[step], _by_step(starts[Experiment(REPEAT, step)]).get(step, unbroken[0]), "by_key"):
            return {"equal": None, "summary": "not compared: two starts of the script differ. Give it fixed seeds"}
    again = starts[Experiment(RESTART, _COMPARED_STEPS, saved_by=saved_by)]
    restarted = _by_step(again)
    has_weights = 0 in restarted and not _differ(unbroken[step], restarted[0], "by_key")
    has_moved = _differ(unbroken[0], unbroken[step], "by_key")
    if not (again.facts.has_loaded or (has_weights and has_moved) or main.facts.resumes_by_arguments):
        return {"equal": None, "summary": "not compared: the script does not resume by itself; see --resume-with"}
    after = f"a restart from the checkpoint of step {step}"
    if 1 not in restarted:
        if again.status is None:
            return {"equal": None, "step": step, "summary": f"not compared: {after} trains no further"}
        return {"equal": False, "step": step, "not_restored": [], "summary": f"{after} fails: {again.reason}"}
    # A batch that the unbroken run took at another step shows a lost position. A new one may have been drawn.
    is_known = any(not _differ(reports, restarted[1], "batch") for number, reports in unbroken.items() if number)
    draws = not is_known or any(data.role == DRAWN for report in main.of(Compared) for data in report.data)
    before = [unbroken[number] for number in range(step, step + _COMPARED_STEPS + 1) if number in unbroken]
    lost = not_restored(before, [restarted[number] for number in sorted(restarted)], device, draws)
    summary = f"{after} does not restore the {' and the '.join(lost)}" if lost else f"{after} equals the unbroken run"
    return {"equal": not lost, "step": step, "not_restored": lost, "summary": summary}
