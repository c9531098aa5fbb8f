"""What the ranks' step reports show when they are set side by side."""

from collections.abc import Iterable
from math import inf, isclose, isnan
from typing import cast

from progdiff.ir.job import Job
from progdiff.ir.run import (
    DRIFT_TOLERANCE,
    Measured,
    NotFinite,
    RateDrift,
    ReplicatedInput,
    ScaleDrift,
    Settings,
    SkippedBatch,
    TrainedApart,
    UnevenPasses,
    Unmoved,
)
from progdiff.ir.schedule import schedules
from progdiff.ir.traffic import is_pipeline_stage, messages_of
from progdiff.protocol.events import Event, EventReader


def bytes_communicated(job: Job | None, settings: Settings, rank: int, steps: list[Event]) -> int | None:
    """The sizes in the dump, times how often each op ran; and what eager steps exchanged beyond the traced one."""
    main = job.program("main", rank) if job else None
    if job is None or main is None or not steps:
        return None
    when, total = schedules(main, job.program("startup", rank)), 0
    averagings = sum(bool(step.get("averaged")) for step in steps)
    # A trace holds every micro-batch; a program holds one.
    parts = settings.get("pipeline", {}).get("accumulate_steps", 1) if is_pipeline_stage(main) else 1
    merged = settings.get("gradient_merge", {}).get("k_steps", 1) if main.traits.is_partitioned else 1
    parts = 1 if main.traits.is_recorded else parts * merged
    unknown_blocks = [
        block
        for block in dict.fromkeys(message.op.block for message in messages_of(main))
        if block and when[block].steps is None
    ]
    for message in messages_of(main):
        schedule = when[message.op.block]
        if not message.op.block:
            times = len(steps) * (parts if message.op.phase in ("forward", "backward") else 1)
        elif "averaged" in steps[0] and len(unknown_blocks) == 1 and message.op.block in unknown_blocks:
            certain = sum(
                step <= len(steps)
                for found in when.values()
                for step in found.steps or ()
                if found.description.startswith("on the first")
            )
            times = averagings - certain
        elif schedule.steps is None:
            return None
        else:
            later = (
                range(schedule.steps[-1] + schedule.period, len(steps) + 1, schedule.period) if schedule.period else ()
            )
            times = sum(step <= len(steps) for step in schedule.steps) + len(later)
        if message.bytes is None:
            return None
        total += message.bytes * times
    traced = [step["bytes_exchanged"] for step in steps if step.get("recorded") and "bytes_exchanged" in step][:2]
    return total + sum(step["bytes_exchanged"] - traced[-1] for step in steps if traced)


def _by_step(events: Iterable[Event]) -> dict[int, list[Event]]:
    found: dict[int, list[Event]] = {}
    for event in events:
        found.setdefault(event.get("step", 0), []).append(event)
    return dict(sorted(found.items()))


def _replicas(reader: EventReader, largest_difference: float | None) -> Measured:
    """Under LocalSGD, copies are compared only after an averaging."""
    compared = (event for event in reader.of_kind("ready", "step") if event.get("averaged", True))
    since: dict[str, int] = {}
    holders: dict[str, set[int]] = {}
    ever_apart: dict[str, int] = {}
    seen: dict[str, set[int]] = {}
    averaged: dict[str, None] = {}
    # Weights that one rank swaps in to evaluate or save are no drift, unless the next update still finds them.
    edited_apart: dict[str, int] = {}
    for step, events in _by_step(compared).items():
        copies: dict[str, dict[int, int]] = {}
        as_updated: dict[str, set[int]] = {}
        for event in events:
            for name, checksum in event["checksums"].items():
                copies.setdefault(name, {})[event["rank"]] = checksum
                as_updated.setdefault(name, set()).add(event.get("before_edits", {}).get(name, checksum))
        for name, held in copies.items():
            if len(held) > 1:
                holders.setdefault(name, set()).update(held)
                if len(seen.setdefault(name, set())) < 2:  # two show that it has moved
                    seen[name].update(held.values())
                apart_from = edited_apart.pop(name, step)
                if len(set(held.values())) == 1:
                    if since.pop(name, 0) and all(event.get("reduces_afterwards") for event in events):
                        averaged[name] = None
                elif len(as_updated[name]) == 1:
                    edited_apart[name] = step
                    since.pop(name, None)
                else:
                    since.setdefault(name, apart_from)
                    ever_apart.setdefault(name, apart_from)

    def plain(names: Iterable[str]) -> list[str]:
        return list(dict.fromkeys(name.partition("#")[0] for name in names))

    measured: Measured = {
        "equal_at_start": plain(name for name in holders if ever_apart.get(name) != 0),
        "equal_throughout": plain(name for name in holders if name not in ever_apart and len(seen[name]) > 1),
    }
    if averaged:
        measured["averaged"] = plain(averaged)
        since = {name: step for name, step in since.items() if name not in averaged}
    if since and (largest_difference is None or not largest_difference <= DRIFT_TOLERANCE):
        measured["drift"] = {
            "step": min(since.values()),
            "parameters": plain(sorted(since, key=since.__getitem__)),
            "ranks": sorted({rank for name in since for rank in holders[name]}),
        }
    return measured


def _not_finite(reader: EventReader) -> NotFinite | None:
    steps = _by_step(reader.of_kind("step"))
    bad = {step: found for step, events in steps.items() if (found := [e for e in events if e["not_finite"]])}
    if not bad:
        return None
    lasting = {step: found for step, found in bad.items() if not all(event["was_spared"] for event in found)}
    step, events = next(iter((lasting or bad).items()))
    result: NotFinite = {
        "step": step,
        "ranks": sorted(event["rank"] for event in events),
        "tensor": events[0]["not_finite"][0].partition("#")[0],
        "recovered": not lasting and len(bad) < len(steps),
    }
    return result | origin_in(reader)


def origin_in(reader: EventReader) -> NotFinite:
    # A rank that got it from a peer knows less than the one that made it.
    for event in sorted(reader.of_kind("origin"), key=lambda event: (event["is_received"], event["rank"])):
        return NotFinite(origin=event["origin"]) | (NotFinite(op=event["op"]) if event["op"] else {})
    return {}


def _scale_drift(reader: EventReader) -> ScaleDrift | None:
    for step, events in _by_step(reader.of_kind("step")).items():
        scales = {event["rank"]: event["metrics"]["loss_scale"] for event in events if "loss_scale" in event["metrics"]}
        if len(set(scales.values())) > 1 and "averaged" not in events[0]:
            return {"step": step, "scales": [scales[rank] for rank in sorted(scales)], "ranks": sorted(scales)}
    return None


def _replicas_of(first: Event, events: list[Event]) -> list[Event]:
    """The reports of the ranks that hold a copy of one of its parameters."""
    return [event for event in events if event["checksums"].keys() & first["checksums"].keys()]


def _rate_drift(reader: EventReader) -> RateDrift | None:
    """Only among replicas, as stages may have rates of their own."""
    for step, events in _by_step(reader.of_kind("step")).items():
        rate_of = {event["rank"]: event.get("rate", event["metrics"].get("learning_rate")) for event in events}
        if len(set(rate_of.values()) - {None}) < 2:
            continue
        known = [event for event in events if rate_of[event["rank"]] is not None]
        for first in known:
            rates = {event["rank"]: rate_of[event["rank"]] for event in _replicas_of(first, known)}
            if rates and not isclose(min(rates.values()), max(rates.values()), rel_tol=1e-6):
                return {"step": step, "rates": [rates[rank] for rank in sorted(rates)], "ranks": sorted(rates)}
    return None


def _skipped_batch(reader: EventReader) -> SkippedBatch | None:
    """Only among replicas, which need each other at every step."""
    for step, events in _by_step(reader.of_kind("step")).items():
        for first in (event for event in events if event.get("dropped_passes")):
            counts = {event["rank"]: len(event["dropped_passes"]) for event in _replicas_of(first, events)}
            if counts and (fewest := min(counts.values())) < counts[first["rank"]]:
                ranks = sorted(rank for rank, count in counts.items() if count > fewest)
                return {"step": step, "line": first["dropped_passes"][0], "ranks": ranks}
    return None


def _replicated_input(reader: EventReader) -> ReplicatedInput | None:
    for step, events in _by_step(reader.of_kind("step")).items():
        copies: dict[str, dict[int, int]] = {}
        for event in events:
            for key, checksum in event.get("replicated_data", {}).items():
                copies.setdefault(key, {})[event["rank"]] = checksum
        for key, held in copies.items():
            if len(set(held.values())) > 1:
                return {"step": step, "input": int(key.partition("#")[0]) + 1, "ranks": sorted(held)}
    return None


def _uneven_passes(reader: EventReader) -> UnevenPasses | None:
    """Among the updates whose losses are all divided by the same number."""
    usual: dict[tuple[int, float], int] = {}
    for event in reader.of_kind("step"):
        divisors = event.get("divisors", [])
        if len(set(divisors)) == 1 and (divisors[0] or 0) > 1:
            first = usual.setdefault((event["rank"], divisors[0]), len(divisors))
            if first != len(divisors):
                return {"step": event["step"], "passes": len(divisors), "usual": first, "divisor": divisors[0]}
    return None


def _identical_shards(reader: EventReader) -> list[str]:
    parts: dict[str, dict[str, int]] = {}
    for event in reader.of_kind("ready"):
        for key, checksum in event["drawn"].items():
            # Without Fleet's groups, it is not known which ranks are meant to hold the same part.
            if not key.partition("#")[2].startswith("rank") or event["setting"]["world_size"] == 2:
                parts.setdefault(key.partition("#")[0], {})[key] = checksum
    return [name for name, held in parts.items() if len(set(held.values())) < len(held)]


def _unused_collectives(reader: EventReader) -> list[str]:
    seen = [(place, is_used) for event in reader.of_kind("facts") for place, is_used in event.get("results_used", ())]
    return sorted({place for place, _ in seen} - {place for place, is_used in seen if is_used})


def _unmoved(reader: EventReader) -> list[Unmoved]:
    found: dict[str, Unmoved] = {}
    for event in reader.of_kind("measured"):
        for name, (updates, reason) in event["unmoved"].items():
            name = name.partition("#")[0]
            found.setdefault(name, {"parameter": name, "ranks": [], "updates": updates, "reason": reason})
            found[name]["ranks"].append(event["rank"])
    return list(found.values())


def _trained_apart(reader: EventReader) -> list[TrainedApart]:
    models: dict[str | None, list[Event]] = {}
    for event in reader.of_kind("trained alone"):
        models.setdefault(event["line"], []).append(event)
    apart: list[TrainedApart] = []
    for line, events in models.items():
        of_rank: dict[int, list[list[int]]] = {}
        for event in events:
            of_rank.setdefault(event["rank"], []).append(event["checksums"])
        apart.append({"line": line, "ranks": sorted(of_rank), "differs": len(set(map(str, of_rank.values()))) > 1})
    return apart


def largest_spread(reader: EventReader) -> tuple[str, float] | tuple[None, None]:
    """The parameter whose copies differ most, and by how much."""
    spreads = [item for event in reader.of_kind("measured") for item in event["spreads"].items()]
    return max(spreads, key=lambda item: inf if isnan(item[1]) else item[1], default=(None, None))


def measure(reader: EventReader, largest_difference: float | None) -> Measured:
    measured = _replicas(reader, largest_difference) if reader.of_kind("step") else {}
    if not_finite := _not_finite(reader):
        measured["not_finite"] = not_finite
    elif unmoved := _unmoved(reader):
        measured["unmoved"] = unmoved
    others = {
        "loss_scale_drift": _scale_drift(reader),
        "learning_rate_drift": _rate_drift(reader),
        "skipped_batch": _skipped_batch(reader),
        "replicated_input": _replicated_input(reader),
        "uneven_passes": _uneven_passes(reader),
        "identical_shards": _identical_shards(reader),
        "trained_apart": _trained_apart(reader),
        "unused_collectives": _unused_collectives(reader),
    }
    measured |= cast(Measured, {name: found for name, found in others.items() if found})
    return measured
