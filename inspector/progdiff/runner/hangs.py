"""Telling from what ranks report that they can never go on, and saying where each one is."""

import re
from pathlib import Path

from progdiff.checks.findings import rank_list
from progdiff.ir.authors import is_users
from progdiff.ir.run import Hang, Stuck
from progdiff.protocol.events import Event

_PLACES_SHOWN = 6


def _has_news(waiting: Event, latest: dict[int, Event]) -> bool:
    """Whether a message was on its way to this rank, or one of the reports is older than a message that it had."""
    own = str(waiting["rank"])
    return any(event["sent"].get(own, 0) != waiting["received"].get(str(peer), 0) for peer, event in latest.items())


def find_hang(latest: dict[int, Event], ranks: int) -> Hang | None:
    """`latest` has each rank's last event. A stale one does no harm: the counts then disagree."""
    waiting = [event for event in latest.values() if event["kind"] == "waiting"]
    if sum(event["kind"] in ("waiting", "finished") for event in latest.values()) < len(latest):
        return None
    if any(event["is_mismatched"] for event in waiting):
        return hang_of("mismatch", latest)
    if not waiting or len(latest) < ranks or any(_has_news(event, latest) for event in waiting):
        return None
    return hang_of("deadlock", latest)


def hang_of(kind: str, latest: dict[int, Event]) -> Hang:
    ranks: list[Stuck] = [
        {
            "rank": rank,
            "where": event.get("where", "is running"),
            "op": event.get("op"),
            "is_mismatched": bool(event.get("is_mismatched")),
        }
        for rank, event in sorted(latest.items())
    ]
    return {"kind": kind, "ranks": ranks}


def line_in_stack(log: Path) -> str | None:
    """The script's innermost line in the main thread's stack, with which `faulthandler` has ended the log."""
    stack = log.read_text(errors="replace").rpartition("(most recent call first):")[2] if log.is_file() else ""
    places = re.findall(r'File "(.+)", line (\d+) in ', stack)
    return next((f"{Path(path).name}:{line}" for path, line in places if is_users(path)), None)


def describe(hang: Hang) -> str:
    alike: dict[str, list[int]] = {}
    ranks_stuck = hang["ranks"]
    if len({stuck["where"] for stuck in ranks_stuck}) > _PLACES_SHOWN:
        # The others only wait for those that disagree.
        ranks_stuck = sorted(ranks_stuck, key=lambda stuck: not stuck.get("is_mismatched"))
    for stuck in ranks_stuck:
        alike.setdefault(stuck["where"], []).append(stuck["rank"])
    told = [f"{'each of ' * (len(ranks) > 1)}{rank_list(ranks)} {where}" for where, ranks in alike.items()]
    return "; ".join(told[:_PLACES_SHOWN] + ["…"] * (len(told) > _PLACES_SHOWN)) or "no rank started"
