"""What the ranks' step reports show when they are set side by side."""

from collections.abc import Iterable
from math import inf, isclose, isnan
from typing import cast

from progdiff.ir.run import (
    DRIFT_TOLERANCE,
    Measured,
    NotFinite,
    RateDrift,
    ReplicatedInput,
    ScaleDrift,
    SkippedBatch,
    TrainedApart,
    UnevenPasses,
    Unmoved,
)
from progdiff.recording.recording import Recording
from progdiff.recording.records import Checksummed, Ending, Key, NotFiniteOrigin, Ready, Step, TrainedAlone


def _by_step(recording: Recording) -> dict[int, list[Step]]:
    found: dict[int, list[Step]] = {}
    for step in recording.of(Step):
        found.setdefault(step.step, []).append(step)
    return dict(sorted(found.items()))


def _replicas(recording: Recording, largest_difference: float | None) -> Measured:
    """Under LocalSGD, copies are compared only after an averaging."""
    start = [Step(rank=ready.rank, keys=ready.keys, checksums=ready.checksums) for ready in recording.of(Ready)]
    since: dict[Key, int] = {}
    holders: dict[Key, set[int]] = {}
    ever_apart: dict[Key, int] = {}
    seen: dict[Key, set[int]] = {}
    averaged: dict[Key, None] = {}
    # Weights that one rank swaps in to evaluate or save are no drift, unless the next update still finds them.
    edited_apart: dict[Key, int] = {}
    for step, reports in ({0: start} | _by_step(recording)).items():
        copies: dict[Key, dict[int, int]] = {}
        as_updated: dict[Key, set[int]] = {}
        for report in (report for report in reports if report.averaged is not False):
            before_edits = dict(report.as_updated)
            for key, checksum in report.by_key.items():
                copies.setdefault(key, {})[report.rank] = checksum
                as_updated.setdefault(key, set()).add(before_edits.get(key, checksum))
        for key, held in copies.items():
            if len(held) > 1:
                holders.setdefault(key, set()).update(held)
                if len(seen.setdefault(key, set())) < 2:  # two show that it has moved
                    seen[key].update(held.values())
                apart_from = edited_apart.pop(key, step)
                if len(set(held.values())) == 1:
                    if since.pop(key, 0) and all(report.reduces_afterwards for report in reports):
                        averaged[key] = None
                elif len(as_updated[key]) == 1:
                    edited_apart[key] = step
                    since.pop(key, None)
                else:
                    since.setdefault(key, apart_from)
                    ever_apart.setdefault(key, apart_from)

    def names(keys: Iterable[Key]) -> list[str]:
        return list(dict.fromkeys(key.name for key in keys))

    measured: Measured = {
        "equal_at_start": names(key for key in holders if ever_apart.get(key) != 0),
        "equal_throughout": names(key for key in holders if key not in ever_apart and len(seen[key]) > 1),
    }
    if averaged:
        measured["averaged"] = names(averaged)
        since = {key: step for key, step in since.items() if key not in averaged}
    if since and (largest_difference is None or not largest_difference <= DRIFT_TOLERANCE):
        measured["drift"] = {
            "step": min(since.values()),
            "parameters": names(sorted(since, key=since.__getitem__)),
            "ranks": sorted({rank for key in since for rank in holders[key]}),
        }
    return measured


def _not_finite(recording: Recording) -> NotFinite | None:
    steps = _by_step(recording)
    bad = {step: found for step, reports in steps.items() if (found := [own for own in reports if own.not_finite])}
    if not bad:
        return None
    lasting = {step: found for step, found in bad.items() if not all(report.was_spared for report in found)}
    step, reports = next(iter((lasting or bad).items()))
    result: NotFinite = {
        "step": step,
        "ranks": [report.rank for report in reports],
        "tensor": reports[0].not_finite or "",
        "recovered": not lasting and len(bad) < len(steps),
    }
    return result | origin_in(recording)


def origin_in(recording: Recording) -> NotFinite:
    # A rank that got it from a peer knows less than the one that made it.
    for found in sorted(recording.of(NotFiniteOrigin), key=lambda found: found.is_received):
        return NotFinite(origin=found.origin) | (NotFinite(op=found.op) if found.op else {})
    return {}


def _scale_drift(recording: Recording) -> ScaleDrift | None:
    for step, reports in _by_step(recording).items():
        scales = {report.rank: report.metrics["loss_scale"] for report in reports if "loss_scale" in report.metrics}
        if len(set(scales.values())) > 1 and reports[0].averaged is None:
            return {"step": step, "scales": list(scales.values()), "ranks": list(scales)}
    return None


def _replicas_of(first: Checksummed, reports: list[Step]) -> list[Step]:
    """The reports of the ranks that hold a copy of one of its parameters."""
    keys = set(first.keys or ())
    return [report for report in reports if not keys.isdisjoint(report.keys or ())]


def _rate_drift(recording: Recording) -> RateDrift | None:
    """Only among replicas, as stages may have rates of their own."""
    for step, reports in _by_step(recording).items():
        told = {own.rank: own.metrics.get("learning_rate") if own.rate is None else own.rate for own in reports}
        rate_of = {rank: rate for rank, rate in told.items() if rate is not None}
        known = [report for report in reports if report.rank in rate_of]
        for first in known if len(set(rate_of.values())) > 1 else ():
            rates = {report.rank: rate_of[report.rank] for report in _replicas_of(first, known)}
            if rates and not isclose(min(rates.values()), max(rates.values()), rel_tol=1e-6):
                return {"step": step, "rates": list(rates.values()), "ranks": list(rates)}
    return None


def _skipped_batch(recording: Recording) -> SkippedBatch | None:
    """Only among replicas, which need each other at every step."""
    for step, reports in _by_step(recording).items():
        for first in (report for report in reports if report.dropped_passes):
            counts = {report.rank: len(report.dropped_passes) for report in _replicas_of(first, reports)}
            if counts and (fewest := min(counts.values())) < counts[first.rank]:
                ranks = [rank for rank, count in counts.items() if count > fewest]
                return {"step": step, "line": first.dropped_passes[0], "ranks": ranks}
    return None


def _replicated_input(recording: Recording) -> ReplicatedInput | None:
    for step, reports in _by_step(recording).items():
        copies: dict[tuple[int, str], dict[int, int]] = {}
        for report in reports:
            for number, part, checksum in report.replicated_data:
                copies.setdefault((number, part), {})[report.rank] = checksum
        for (number, _), held in copies.items():
            if len(set(held.values())) > 1:
                return {"step": step, "input": number + 1, "ranks": list(held)}
    return None


def _uneven_passes(recording: Recording) -> UnevenPasses | None:
    """Among the updates whose losses are all divided by the same number."""
    usual: dict[tuple[int, float], int] = {}
    for report in recording.of(Step):
        if len(set(report.divisors)) == 1 and (divisor := report.divisors[0] or 0) > 1:
            first = usual.setdefault((report.rank, divisor), len(report.divisors))
            if first != len(report.divisors):
                return {"step": report.step, "passes": len(report.divisors), "usual": first, "divisor": divisor}
    return None


def _identical_shards(recording: Recording) -> list[str]:
    parts: dict[str, dict[str, int]] = {}
    for ready in recording.of(Ready):
        checksums = ready.by_key
        for key in ready.drawn:
            # Without Fleet's groups, it is not known which ranks are meant to hold the same part.
            if not key.part.startswith("rank") or ready.setting["world_size"] == 2:
                parts.setdefault(key.name, {})[key.part] = checksums[key]
    return [name for name, held in parts.items() if len(set(held.values())) < len(held)]


def _unused_collectives(recording: Recording) -> list[str]:
    seen = recording.facts.results_used
    return sorted({place for place, _ in seen} - {place for place, is_used in seen if is_used})


def _unmoved(recording: Recording) -> list[Unmoved]:
    found: dict[str, Unmoved] = {}
    for ending in recording.of(Ending):
        for name, (updates, reason) in ending.unmoved.items():
            found.setdefault(name, {"parameter": name, "ranks": [], "updates": updates, "reason": reason})
            found[name]["ranks"].append(ending.rank)
    copies: dict[Key, set[int]] = {}
    for ready in recording.of(Ready):
        for key in ready.keys or ():
            copies.setdefault(key, set()).add(ready.rank)
    holders: dict[str, list[set[int]]] = {}
    for key, ranks in copies.items():
        holders.setdefault(key.name, []).append(ranks)
    # One copy's gradient may be zero before it is summed. Copies that really move apart are drift.
    return [
        own for name, own in found.items() if any(ranks <= set(own["ranks"]) for ranks in holders.get(name, [set()]))
    ]


def _trained_apart(recording: Recording) -> list[TrainedApart]:
    models: dict[str | None, dict[int, list[list[int]]]] = {}
    for model in recording.of(TrainedAlone):
        models.setdefault(model.line, {}).setdefault(model.rank, []).append(model.checksums)
    return [
        {"line": line, "ranks": list(of_rank), "differs": len(set(map(str, of_rank.values()))) > 1}
        for line, of_rank in models.items()
    ]


def largest_spread(recording: Recording) -> tuple[str, float] | tuple[None, None]:
    """The parameter whose copies differ most, and by how much."""
    spreads = [item for ending in recording.of(Ending) for item in ending.spreads.items()]
    return max(spreads, key=lambda item: inf if isnan(item[1]) else item[1], default=(None, None))


def measure(recording: Recording, largest_difference: float | None) -> Measured:
    measured = _replicas(recording, largest_difference) if recording.of(Step) else {}
    if not_finite := _not_finite(recording):
        measured["not_finite"] = not_finite
    elif unmoved := _unmoved(recording):
        measured["unmoved"] = unmoved
    others = {
        "loss_scale_drift": _scale_drift(recording),
        "learning_rate_drift": _rate_drift(recording),
        "skipped_batch": _skipped_batch(recording),
        "replicated_input": _replicated_input(recording),
        "uneven_passes": _uneven_passes(recording),
        "identical_shards": _identical_shards(recording),
        "trained_apart": _trained_apart(recording),
        "without_gradient": recording.facts.without_gradient,
        "unused_collectives": _unused_collectives(recording),
    }
    measured |= cast(Measured, {name: found for name, found in others.items() if found})
    return measured
