"""Compares a variant with what it should equal: the same script with no strategy, in one process, on the same data."""

from dataclasses import replace
from math import isclose, isfinite
from statistics import fmean, median

from progdiff.errors import OwnFailure
from progdiff.ir import operands
from progdiff.ir.flow import flow_of
from progdiff.ir.job import Job
from progdiff.ir.kinds import Kind
from progdiff.ir.run import Divergence, Equivalence, RunRecord
from progdiff.protocol.events import Event, EventReader
from progdiff.protocol.task import Task
from progdiff.runner.record import facts_in
from progdiff.runner.variant import Variant
from progdiff.runner.workers import Workers
from progdiff.strategies.registry import all_strategies

#: Tolerances for the loss (absolute and relative), and for the mean difference in a parameter.
FULL_PRECISION, HALF_PRECISION = (1e-5, 2e-5), (2e-2, 5e-3)
#: A GPU may multiply float32 matrices in TF32, and picks kernels by batch size.
FULL_PRECISION_ON_GPU = (2e-3, 5e-4)
#: Adam amplifies rounding noise where the true gradient is zero, as in attention's key bias. So a parameter may
#: also differ by this share of the way that a typical one has moved.
NOISE_SHARE = 0.05
#: Training magnifies rounding, but not to a gap in the loss beyond this many tolerances.
ROUNDING_GROWTH = 5


def _why_incomparable(record: RunRecord) -> str | None:
    strategies = record["strategies"]
    for name in strategies["applied"]:
        if not all_strategies()[name].preserves_training:
            return f"{name} changes the training on purpose"
    if strategies["settings"].get("gradient_merge", {}).get("avg") is False:
        return "merged gradients are summed on purpose"
    if strategies["settings"].get("fleet", {}).get("gradient_scale_configs.scale_strategy", "avg") != "avg":
        return "gradients are not averaged, on purpose"
    if record["script"] and record["mode"] != "static":
        return "only static scripts have a reference"
    return "the run has values that are not finite" if "not_finite" in record["measured"] else None


def _has_dropout(job: Job) -> bool:
    flows = map(flow_of, job.named("main").values())
    return any(operands.draws_random_numbers(flow.ops[at]) for flow in flows for at in flow.of_kind(Kind.DROPOUT))


def _not_compared(reason: str) -> Equivalence:
    return {"equal": None, "summary": f"not compared: {reason}"}


def judge(workers: Workers, task: Task, reader: EventReader, record: RunRecord, job: Job) -> Equivalence:
    plan, facts = workers.plan, facts_in(reader)
    if reason := _why_incomparable(record) or facts.get("not_comparable"):
        return _not_compared(reason)
    is_replayed, changes = record["mode"] == "static", dict[str, float]()
    if not is_replayed and _has_dropout(job):
        # Only a static program's masks can be pinned, so the variant trains again without any.
        changes, facts["dropout"] = {"dropout": 0.0}, "off"
        script = plan.shipped_script(task.mode, Variant("", task.strategies), task.settings, **changes)
        reader = workers.together(replace(task, folder=str(workers.new_folder()), script=script, profile=False)).reader
    sampled = reader.of_kind("sampled")
    if not any("samples" in event for event in sampled):
        return _not_compared("the run ended before its first update")
    request = {
        "recording": task.folder,
        "steps": max(event["step"] for event in sampled),
        "skipped": sorted({event["step"] for event in sampled if event.get("skipped")}),
        "shapes": {name: shape for event in sampled for name, (shape, _) in event.get("samples", {}).items()},
        **{name: facts.get(name) for name in ("merged_steps", "dropout", "batches")},
    }
    # Split layers are whole only in a script that runs on one rank.
    ranks = task.ranks if is_replayed and facts["split"] == 1 else 1
    plain = plan.task("reference", workers.new_folder(), Variant(""), {}, ranks=ranks, extra=request)
    if not is_replayed:
        script = plan.shipped_script("eager", Variant(""), {}, batches=facts["batches"], **changes)
        plain = replace(plain, mode="eager", script=script)
    elif not record["script"]:
        samples = task.settings.get("pipeline", {}).get("micro_batch_size", plan.options.batch_size)
        plain.script = plan.shipped_script("static", Variant(""), {}, batch_size=samples)
    try:
        reference = workers.one_process(plain)
    except OwnFailure as failure:
        return _not_compared(f"progdiff failed in the reference: {failure}")
    if reason := facts_in(reference.reader).get("not_comparable"):
        return _not_compared(reason)
    if reference.status:
        return _not_compared(f"the script fails in one process with no strategy ({reference.reason})")
    return _compare(record, facts, sampled, reference.reader.of_kind("sampled"))


def _first_different_tensor(steps: list[Event], expected: Event, tolerance: float) -> tuple[str, int, float] | None:
    """The parameter that differs most, on average: one value at a ReLU's kink can differ by a whole update."""
    differences = [
        (
            name.partition("#")[0],
            step["rank"],
            fmean(abs(value - wanted) for value, wanted in zip(values, expected["samples"][name][1])),
        )
        for step in steps
        for name, (_, values) in step.get("samples", {}).items()
        if values and name in expected["samples"]
    ]
    return max((found for found in differences if not found[2] <= tolerance), key=lambda found: found[2], default=None)


def _typical_update(before: Event | None, after: Event) -> float:
    pairs = ((before["samples"][name][1], new) for name, (_, new) in after["samples"].items()) if before else ()
    return median([fmean(abs(x - y) for x, y in zip(old, new)) for old, new in pairs if old] or [0.0])


def _compare(record: RunRecord, facts: Event, own_steps: list[Event], reference_steps: list[Event]) -> Equivalence:
    if not reference_steps or not any(expected["samples"] for expected in reference_steps):
        return _not_compared("with no strategy, the script has none of these parameters")
    merged, samples = facts["merged_steps"], record["samples_per_step"]
    in_force = (*record["strategies"]["detected"], *record["strategies"]["applied"])
    is_half = any(all_strategies()[name].is_half_precision for name in in_force)
    loss_tolerance, tolerance = (
        HALF_PRECISION if is_half else FULL_PRECISION_ON_GPU if record["device"] == "gpu" else FULL_PRECISION
    )
    reference = f"one process with batches of {samples * merged}" if samples else "one process"
    largest, travelled, previous = 0.0, 0.0, None
    divergence: Divergence | None = None
    # In half precision, Adam makes full-size updates of the noise where the true gradient is zero.
    noisy = set(reference_steps[0].get("without_gradient", ())) if is_half else set()
    for expected in reference_steps:
        expected["samples"] = {
            key: found for key, found in expected["samples"].items() if key.partition("#")[0] not in noisy
        }
        travelled += _typical_update(previous, expected)
        previous, at = expected, expected["step"]
        steps = [step for step in own_steps if at - merged < step["step"] <= at]
        losses = [step["loss"] for step in steps if step["loss"] is not None]
        if losses and isfinite(difference := abs(fmean(losses) - expected["loss"])):
            largest = max(largest, difference)
            if not isclose(fmean(losses), expected["loss"], rel_tol=loss_tolerance, abs_tol=loss_tolerance):
                divergence = divergence or {"step": at, "tensor": "loss", "rank": None, "difference": difference}
        if not divergence and (found := _first_different_tensor(steps, expected, tolerance + NOISE_SHARE * travelled)):
            divergence = {"step": at, "tensor": found[0], "rank": found[1], "difference": found[2]}
    # Rounding can flip a ReLU, and training then magnifies that. So only an early or a large difference is a fault.
    is_clear = divergence is not None and (
        divergence["step"] == merged or largest >= max(ROUNDING_GROWTH * loss_tolerance, 1e-3)
    )
    how = {"pinned": " and the same dropout masks", "off": " and dropout off"}.get(facts.get("dropout", ""), "")
    summary = f"equals {reference}{how} (loss within {largest:.1e})"
    if divergence:
        summary = (
            f"departs from {reference}{how} at step {divergence['step']}: {divergence['tensor']} differs by "
            f"{divergence['difference']:.2g}"
        )
        summary += "" if is_clear else f"; the loss stays within {largest:.1e}, so rounding may be the cause"
    return {
        "reference": reference,
        "loss_tolerance": loss_tolerance,
        "parameter_tolerance": tolerance,
        "equal": divergence is None or (False if is_clear else None),
        "largest_loss_difference": largest,
        "first_divergence": divergence,
        "summary": summary,
    }
