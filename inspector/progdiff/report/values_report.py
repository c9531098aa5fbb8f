"""The values of a run beside another's or one card's: where they first part, and each layer's gaps."""

from collections.abc import Sequence
from math import log10
from typing import Any, NamedTuple

from progdiff.diff.values import ValueDiff, against_one_card, between_runs
from progdiff.ir.job import Job
from progdiff.ir.values import (
    BACKWARD,
    BATCH,
    FORWARD,
    STATE,
    TENSOR_OF,
    UPDATE,
    WEIGHTS,
    Gap,
    difference_in_words,
    layer_of,
    percent,
    tensor_in_words,
)
from progdiff.report.document import Line, Span, Table, line, shortened
from progdiff.report.words import count

_COMPUTED = (FORWARD, BACKWARD, UPDATE, STATE)
#: The plot's range, in powers of ten of a gap over its tolerance.
LOWEST, HIGHEST = -3, 5
_CELL_OF_GAPS, _MOST_RESULTS = 18, 5


class LayerPath(NamedTuple):
    """What a row leads to."""

    path: str


def values_of(jobs: Sequence[Job]) -> ValueDiff:
    """One job is set beside one card, and two beside each other."""
    first, last = jobs[0].run, jobs[-1].run
    if not first or not last:
        return ValueDiff()
    return against_one_card(last) if first is last else between_runs(first, last)


def _described(parting: Gap) -> str:
    what = tensor_in_words(parting.phase, parting.name)
    where = f" ({parting.line})" if parting.line else ""
    return f"{what}{where} differs {difference_in_words(parting.gap)}"


def _start_line(diff: ValueDiff) -> Line:
    told = []
    for phase, what in ((WEIGHTS, "initial weights"), (BATCH, "batches")):
        if first := diff.first_given(phase):
            told.append(f"the {what} already differ" + (f" in step {first.step}" if phase == BATCH else ""))
            told[-1] += f" ({first.name})"
        else:
            told.append(f"the {what} are the same" if diff.has(phase) else f"the {what} could not be compared")
    return line("; ".join(told), hang=2)


def _evaluation_lines(diff: ValueDiff) -> list[Line]:
    lines = []
    for result in sorted(diff.evaluation, key=lambda result: result["equal"])[:_MOST_RESULTS]:
        own, expected = (
            "not finite" if value is None else f"{value:.6g}" for value in (result["value"], result["one_card"])
        )
        told = f"evaluation at {result['line']}: {own}, and on one card {expected}"
        lines.append(line((told, "dim" if result["equal"] else "warning"), hang=2))
    return lines


def summary_lines(diff: ValueDiff) -> list[Line]:
    if diff.unlike and not diff.is_exact:
        return [line((f"not compared: {diff.unlike}. --exact compares the losses and parameters", "dim"), hang=2)]
    if not (diff.unlike or any(map(diff.has, _COMPUTED))):
        return []
    if diff.is_exact:
        first = diff.first
        told = f" in the {first.phase} phase of step {first.step}: {_described(first)}" if first else ""
        head = line(("first part", "warning") if first else ("equal bit for bit", "ok"), told, hang=2)
        return [
            head,
            *([line((f"bit for bit means little here: {diff.obstacle}", "warning"), hang=2)] if diff.obstacle else []),
        ]
    if first := diff.first:
        allowed = (
            "rounding explains" if diff.has_measured_tolerances else "no run measured rounding, so it is taken for"
        )
        told = f" in the {first.phase} phase of step {first.step}: {_described(first)}; {allowed} "
        head = line(("first part", "warning"), told + percent(first.tolerance), hang=2)
    else:
        head = line(
            ("equal within rounding", "ok"), f" in {count(len({found.step for found in diff.tensors}), 'step')}"
        )
    if diff.is_against_one_card:
        return [head, *_evaluation_lines(diff)]
    asides = [
        *["dropout was held equal for this. Each run draws its own masks, so their losses may differ"]
        * diff.hides_dropout,
        *["half precision was off for this, so the losses may differ by its rounding"] * diff.hides_half_precision,
    ]
    return [head, _start_line(diff), *(line((text, "dim"), hang=2) for text in asides)]


def as_record(diff: ValueDiff) -> dict[str, Any] | None:
    if not diff.tensors:
        return None
    first = diff.first
    return {
        "first_difference": first
        and {name: value for name, value in vars(first).items() if name != "rank"}
        | {"layer": layer_of(first.phase, first.name)},
        "same_weights": diff.first_given(WEIGHTS) is None if diff.has(WEIGHTS) else None,
        "same_batches": diff.first_given(BATCH) is None if diff.has(BATCH) else None,
    }


def steps_of(diff: ValueDiff) -> list[int]:
    return sorted({found.step for found in diff.tensors if found.phase in _COMPUTED})


def step_to_show(diff: ValueDiff) -> int:
    first = diff.first
    return first.step if first else next(iter(steps_of(diff)), 1)


def _cell(parting: Gap | None) -> Span:
    if parting is None:
        return "", ""
    gap = "0%" if parting.gap < 1e-6 else percent(parting.gap) if parting.gap >= 1e-4 else "<0.01%"
    departs = parting.ratio > 1
    # A gradient whose terms cancel is all rounding.
    limit = "noise" if parting.tolerance > 1 else percent(parting.tolerance)
    return f"{gap:>6} {'>' if departs else '≤'} {limit}", "error" if departs else "dim"


def layer_table(diff: ValueDiff, step: int, width: int = 140) -> Table:
    """Each layer's largest gaps, in the order in which the layers were called."""
    layers: dict[str, dict[str, Gap]] = {}
    for parting in sorted(diff.tensors, key=lambda gap: gap.phase == BACKWARD):  # those come in reverse
        if parting.step == step and parting.phase in _COMPUTED:
            worst = layers.setdefault(layer_of(parting.phase, parting.name), {})
            worst[parting.phase] = max(worst.get(parting.phase, parting), parting, key=lambda found: found.ratio)
    phases = [phase for phase in _COMPUTED if phase != STATE or any(STATE in worst for worst in layers.values())]
    table = Table(["layer", *(TENSOR_OF[phase] for phase in phases)], [])
    for layer, worst in layers.items():
        name = shortened(layer, max(width - _CELL_OF_GAPS * len(phases), 16))
        table.rows.append([name, *(_cell(worst.get(phase)) for phase in phases)])
        table.targets.append(LayerPath(layer))
    return table


def curves(diff: ValueDiff) -> dict[str, list[tuple[int, float]]]:
    """By step, the power of ten of the largest gap over its tolerance. Above 0, rounding does not explain it."""
    largest: dict[str, dict[int, float]] = {}
    for parting in diff.tensors:
        if parting.phase in _COMPUTED:
            power = min(log10(max(parting.ratio, 10**LOWEST)), HIGHEST)
            of_phase = largest.setdefault(TENSOR_OF[parting.phase], {})
            of_phase[parting.step] = max(power, of_phase.get(parting.step, LOWEST))
    return {name: sorted(by_step.items()) for name, by_step in largest.items()}
