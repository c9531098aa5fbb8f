"""Telling from what ranks report that they can never go on, and saying where each one is."""

from progdiff.checks.findings import rank_list
from progdiff.ir.run import Hang, Stuck
from progdiff.runner.protocol import Event

_PLACES_SHOWN = 6


def _is_satisfied(waiting: Event, latest: dict[int, Event]) -> bool:
    """Whether every member has come to the meeting that this rank waits in."""
    return all(
        latest[member]["arrivals"].get(waiting["group"], 0) >= waiting["number"] for member in waiting["members"]
    )


def find_hang(latest: dict[int, Event], ranks: int) -> Hang | None:
    """`latest` has each rank's last event. A stale one does no harm: a wait that has ended was satisfied."""
    waiting = [event for event in latest.values() if event["kind"] == "waiting"]
    if sum(event["kind"] in ("waiting", "finished") for event in latest.values()) < len(latest):
        return None
    if any(event["is_mismatched"] for event in waiting):
        return hang_of("mismatch", latest)
    if not waiting or len(latest) < ranks or any(_is_satisfied(event, latest) for event in waiting):
        return None
    return hang_of("deadlock", latest)


def hang_of(kind: str, latest: dict[int, Event]) -> Hang:
    ranks: list[Stuck] = [
        {"rank": rank, "where": event.get("where", "is running"), "op": event.get("op")}
        for rank, event in sorted(latest.items())
    ]
    return {"kind": kind, "ranks": ranks}


def describe(hang: Hang) -> str:
    alike: dict[str, list[int]] = {}
    for stuck in hang["ranks"]:
        alike.setdefault(stuck["where"], []).append(stuck["rank"])
    told = [f"{'each of ' * (len(ranks) > 1)}{rank_list(ranks)} {where}" for where, ranks in alike.items()]
    return "; ".join(told[:_PLACES_SHOWN] + ["…"] * (len(told) > _PLACES_SHOWN)) or "no rank started"
