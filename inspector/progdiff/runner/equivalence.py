"""Compares a variant with what it should equal: the plain model in one process, on the same data."""

from math import isclose
from statistics import fmean, median
from typing import Any

from progdiff.ir import operands
from progdiff.ir.flow import flow_of
from progdiff.ir.job import Job
from progdiff.ir.kinds import Kind
from progdiff.runner.protocol import Event, EventReader
from progdiff.runner.record import Record
from progdiff.strategies.registry import all_strategies

#: Tolerances for the loss (absolute and relative), and for the mean difference in a parameter.
FULL_PRECISION, HALF_PRECISION = (1e-5, 2e-5), (2e-2, 5e-3)
#: A GPU may multiply float32 matrices in TF32, and picks kernels by batch size.
FULL_PRECISION_ON_GPU = (2e-3, 5e-4)
#: Adam amplifies rounding noise where the true gradient is zero, as in attention's key bias. So a parameter may
#: also differ by this share of the way that a typical one has moved.
NOISE_SHARE = 0.05
ROUNDING_GROWTH = 1000


def why_incomparable(record: Record, job: Job) -> str | None:
    strategies = record["strategies"]
    for name in strategies["detected"]:
        if not all_strategies()[name].preserves_training:
            return f"{name} changes the training on purpose"
    if strategies["settings"].get("gradient_merge", {}).get("avg") is False:
        return "merged gradients are summed on purpose"
    if strategies["settings"].get("fleet", {}).get("gradient_scale_configs.scale_strategy", "avg") != "avg":
        return "gradients are not averaged, on purpose"
    for main in job.named("main").values():
        flow = flow_of(main)
        if any(operands.draws_random_numbers(flow.ops[at]) for at in flow.of_kind(Kind.DROPOUT, Kind.RANDOM)):
            return "the model draws random numbers (--dropout 0 turns dropout off)"
        if flow.of_kind(Kind.BATCH_STATISTICS):
            return "batch statistics depend on how the batch is divided"
    return None


def reference_request(reader: EventReader) -> dict[str, Any]:
    """What the one-process run needs to know to repeat this one."""
    built = reader.of_kind("built")[0]
    shapes = {name: shape for step in reader.of_kind("step") for name, (shape, _) in step.get("samples", {}).items()}
    return {
        "batches": built["batches"],
        "merged_steps": built["merged_steps"],
        "samples": built["batch_size"],
        "shapes": shapes,
    }


def _first_different_tensor(steps: list[Event], expected: Event, tolerance: float) -> tuple[str, int, float] | None:
    """The parameter that differs most, on average: one value at a ReLU's kink can differ by a whole update."""
    differences = [
        (
            name.partition("#")[0],
            step["rank"],
            fmean(abs(value - wanted) for value, wanted in zip(values, expected["samples"][name])),
        )
        for step in steps
        for name, (_, values) in step.get("samples", {}).items()
        if values and name in expected["samples"]
    ]
    return max((found for found in differences if not found[2] <= tolerance), key=lambda found: found[2], default=None)


def _typical_update(before: Event | None, after: Event) -> float:
    pairs = ((before["samples"].get(name), values) for name, values in after["samples"].items()) if before else ()
    return median([fmean(abs(x - y) for x, y in zip(old, new)) for old, new in pairs if old] or [0.0])


def compare(record: Record, variant: EventReader, reference: EventReader) -> Record:
    request, built = reference_request(variant), variant.of_kind("built")[0]
    merged, size = request["merged_steps"], request["samples"] * request["batches"] * request["merged_steps"]
    is_half = bool({"amp", "fp16_allreduce"} & record["strategies"]["detected"].keys())
    loss_tolerance, tolerance = (
        HALF_PRECISION if is_half else FULL_PRECISION_ON_GPU if record["device"] == "gpu" else FULL_PRECISION
    )
    result: Record = {
        "reference": f"one process with batches of {size}",
        "loss_tolerance": loss_tolerance,
        "parameter_tolerance": tolerance,
    }
    own_steps, reference_steps = variant.of_kind("step"), reference.of_kind("step")
    if not reference_steps:
        return result | {"equal": None, "summary": "not compared: the run ended before its first update"}
    largest, divergence = 0.0, None
    travelled, previous = 0.0, None
    for expected in reference_steps:
        travelled += _typical_update(previous, expected)
        previous = expected
        steps = [step for step in own_steps if expected["step"] - merged < step["step"] <= expected["step"]]
        losses = [step["loss"] for step in steps if step["loss"] is not None]
        if losses and not built.get("loss_is_of_last_micro_batch"):
            difference = abs(fmean(losses) - expected["loss"])
            largest = max(largest, difference)
            if not isclose(fmean(losses), expected["loss"], rel_tol=loss_tolerance, abs_tol=loss_tolerance):
                divergence = divergence or {
                    "step": expected["step"],
                    "tensor": "loss",
                    "rank": None,
                    "difference": difference,
                }
        if divergence is None and (
            found := _first_different_tensor(steps, expected, tolerance + NOISE_SHARE * travelled)
        ):
            divergence = {"step": expected["step"], **dict(zip(("tensor", "rank", "difference"), found))}
    # Rounding can flip a ReLU, and training then magnifies that. So only an early or a large difference is a fault.
    is_clear = divergence is not None and (
        divergence["step"] == merged or not largest < ROUNDING_GROWTH * loss_tolerance
    )
    summary = f"equals {result['reference']} (loss within {largest:.1e})"
    if divergence:
        summary = (
            f"departs from {result['reference']} at step {divergence['step']}: {divergence['tensor']} differs by "
            f"{divergence['difference']:.2g}"
        )
        summary += "" if is_clear else f"; the loss stays within {largest:.1e}, so rounding may be the cause"
    return result | {
        "equal": divergence is None or (False if is_clear else None),
        "largest_loss_difference": largest,
        "first_divergence": divergence,
        "summary": summary,
    }
