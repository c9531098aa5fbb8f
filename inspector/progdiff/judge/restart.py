"""Compares a start on the script's own checkpoint with the unbroken run."""

from math import isclose

from progdiff.ir.run import RANDOM_STATE, Resume
from progdiff.ir.values import floor_for
from progdiff.judge.fairness import have_same_values, pooled, together
from progdiff.judge.restored import Lost, lost_across, lost_averages, lost_in_place
from progdiff.judge.starts import Starts
from progdiff.judge.steps import reports_in
from progdiff.recording.compared import DRAWN, Compared, Data, Kept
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


def _kept(recording: Recording, step: int) -> list[Kept]:
    return [kept for kept in recording.of(Kept) if kept.step == step]


def _draws_batches(starts: Starts, unbroken: dict[int, Reports], pairs: list[tuple[Reports, Reports]]) -> bool:
    """Whether other random numbers explain the first of these steps in which the restart takes another batch.

    Samples that the unbroken run took at another step show a lost position. New ones may have been drawn.
    """
    due, got = next((pair for pair in pairs if _differ(*pair, "batch")), pairs[0])
    taken = [reports for number, reports in unbroken.items() if number]
    is_known = any(not _differ(reports, got, "batch") for reports in taken)
    sampled = [report.sampled for report in (*due.values(), *got.values())]
    is_drawn = any(own and own.is_drawn for own in sampled)
    if all(own and own.checksum is not None for own in sampled):
        if not _differ(due, got, "sampled"):  # the right samples, which may have been augmented
            return not is_known
        is_known |= any(not _differ(reports, got, "sampled") for reports in taken)
        return not is_known and is_drawn
    is_known |= got is not pairs[0][1]  # draws that had gone astray would have changed the first batch too
    steps = starts.steps(Experiment())
    if any(data.role == DRAWN for report in reports_in(steps) for data in report.data):
        return True
    have_moved = len({tuple(own.first.generators) for own in steps}) > 1
    return not is_known and (is_drawn or have_moved or starts.main.facts.mode != "eager")


def _answer(step: int, after: str, lost: list[str], details: list[Lost], equal: str) -> Resume:
    lost = list(
        dict.fromkeys([*(own.what for own in details), *(what for what in lost if not details or what != RANDOM_STATE)])
    )
    summary = f"{after} does not restore the {' and the '.join(lost)}" if lost else f"{after} {equal}"
    summary += f": {'; '.join(own.detail for own in details)}" if details else ""
    return {"equal": not lost, "step": step, "not_restored": lost, "summary": summary}


def _mean_loss(reports: Reports) -> float | None:
    losses = [report.loss for report in reports.values() if report.loss is not None]
    return sum(losses) / len(losses) if losses else None


def _in_other_layout(starts: Starts, again: Recording, step: int, unbroken: Reports, restarted: Reports) -> Resume:
    after, main = f"a restart in another layout from the checkpoint of step {step}", starts.main
    before, now = _kept(main, step), _kept(again, 0)
    reports = [*main.of(Compared), *again.of(Compared)]
    weights = {key.name for report in unbroken.values() for key in report.keys or ()}
    batches = [
        together([kept.batch for kept in side if kept.batch.elements] or [Data("", "")]) for side in (before, now)
    ]
    is_same_batch = all(own.elements for own in batches) and have_same_values(*batches)
    losses = _mean_loss(unbroken), _mean_loss(restarted)
    is_telling = is_same_batch and None not in losses and not any(report.dropout_at for report in reports)
    tolerance = max(floor_for(report.precision) for report in reports) if reports else 0
    loss_departs = is_telling and not isclose(losses[0] or 0, losses[1] or 0, rel_tol=tolerance)
    fused = set() if loss_departs else {layer for report in reports for layer in report.cuts}
    details, compared = lost_across(before, now, weights, fused)
    if not compared:
        return {
            "equal": None,
            "step": step,
            "summary": f"not compared: {after} has no tensor of the same name and size",
        }
    rates = [next(iter(side.values())).rate for side in (unbroken, restarted)]
    has_schedule = "learning_rate" in next(iter(unbroken.values())).metrics
    lost = ["schedule"] if has_schedule and is_same_batch and rates[0] != rates[1] else []
    taken = [data for own in starts.steps(Experiment())[:step] for data in pooled(list(own.reports.values())).values()]
    if not is_same_batch and batches[1].elements and any(have_same_values(batches[1], data) for data in taken):
        lost.append("data position")
    lost += ["loss"] * (loss_departs and not details)
    goes_on = "and goes on with the same loss" if is_telling else "but its next loss cannot be compared"
    return _answer(step, after, lost, details, f"restores all {compared:,} tensors, {goes_on}")


def compare_restart(starts: Starts, device: str) -> Resume | None:
    """None if the script left no checkpoint in the middle of its training."""
    main = starts.main
    saved_at = sorted({checkpoint.step for checkpoint in main.of(Checkpoint)} - {0})
    if not saved_at or not main.facts.has_left_checkpoint:
        is_asked = main.facts.resumes_in_other_layout
        return {"equal": None, "summary": "not compared: the script saved no checkpoint"} if is_asked else None
    unbroken, step, saved_by = _by_step(main), saved_at[-1], 0
    if step + 1 not in unbroken:  # no step follows the last checkpoint, so the job runs once more, up to an earlier one
        step = saved_by = next((found for found in saved_at if found + 1 in unbroken), 0)
        if not step:
            return None
        if _differ(unbroken[step], _by_step(starts[Experiment(REPEAT, step)]).get(step, unbroken[0]), "by_key"):
            return {"equal": None, "summary": "not compared: two starts of the script differ. Give it fixed seeds"}
    again, is_other = (
        starts[Experiment(RESTART, _COMPARED_STEPS, saved_by=saved_by)],
        main.facts.resumes_in_other_layout,
    )
    restarted = _by_step(again)
    has_weights = not is_other and 0 in restarted and not _differ(unbroken[step], restarted[0], "by_key")
    has_moved = _differ(unbroken[0], unbroken[step], "by_key")
    if not (
        again.facts.has_loaded
        or (has_weights and has_moved)
        or main.facts.resumes_by_arguments
        or (is_other and again.status)
    ):
        return {"equal": None, "summary": "not compared: the script does not resume by itself; see --resume-with"}
    after = f"a restart from the checkpoint of step {step}"
    if 1 not in restarted:
        if again.status is None:
            return {"equal": None, "step": step, "summary": f"not compared: {after} trains no further"}
        return {"equal": False, "step": step, "not_restored": [], "summary": f"{after} fails: {again.reason}"}
    if is_other:
        return _in_other_layout(starts, again, step, unbroken[step + 1], restarted[1])
    before = [unbroken[number] for number in range(step, step + _COMPARED_STEPS + 1) if number in unbroken]
    now = [restarted[at] for at in sorted(restarted)]
    lost = not_restored(before, now, device, _draws_batches(starts, unbroken, list(zip(before[1:], now[1:]))))
    kept, weights = _kept(main, step), {key.name for report in unbroken[step].values() for key in report.keys or ()}
    details = lost_in_place(kept, _kept(again, 0), weights) if kept else []
    details = details or lost_averages(kept, _kept(again, 0))
    return _answer(step, after, lost, details, "equals the unbroken run")
