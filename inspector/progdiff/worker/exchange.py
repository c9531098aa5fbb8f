"""What ranks tell each other outside the script's own communication."""

import time
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from progdiff.protocol.task import write_whole
from progdiff.recording.records import Key
from progdiff.worker.channel import Message
from progdiff.worker.compat import core
from progdiff.worker.rank import Rank


def meet_all(rank: Rank, doing: str, note: Any) -> list[Any]:
    """Every rank's note."""
    if not rank.has_peers:
        return [note]
    messages = dict.fromkeys(range(rank.task.ranks), Message(note, []))
    return [message.note for message in rank.channel.swap("all", messages, doing)]


def open_paddles_store(rank: Rank) -> None:
    """Paddle moves semi-automatic tensors in C++, over Gloo. A client that comes before the server sleeps for 3 s."""
    if rank.number == 0:
        for peer in range(1, rank.task.ranks):
            rank.channel.post(peer, "store")
    else:
        rank.channel.receive(0, "store", "waits for rank 0 to make a process mesh")
        time.sleep(0.05)
    core.create_or_get_global_tcp_store()


def _spread(rank: Rank, pieces: Iterable[Any], holders: list[int]) -> float:
    """On the first of the holders, the largest difference between their copies."""
    largest = 0.0
    for own in pieces:
        if rank.number != holders[0]:
            rank.channel.post(holders[0], "drift", None, [own])
            continue
        copies = [rank.channel.receive(holder, "drift", "compares replicas").arrays[0] for holder in holders[1:]]
        with np.errstate(invalid="ignore", over="ignore"):
            largest = float(np.max([largest, np.ptp(np.array([own, *copies], "float64"), axis=0).max()]))
        rank.report_progress()
    return largest


def replica_spreads(
    rank: Rank, parameters: dict[Key, Any], checksums: dict[Key, list[int]], is_unchanged: bool
) -> dict[str, float]:
    """The largest difference between the copies of each parameter that has any. Each is given on one rank.

    Each parameter has two checksums: as it is, and as its last update left it. Copies that were equal then have not
    drifted, whatever the script wrote to them afterwards. No copy is kept, so a drift has a size only if every rank's
    parameters are unchanged since the checksums were taken.
    """
    own = [[key, *found, sum(piece.size for piece in parameters[key]())] for key, found in checksums.items()]
    holders: dict[tuple[Key, int], dict[int, int]] = {}
    as_updated: dict[Key, set[int]] = {}
    counts: Counter[Key] = Counter()
    for other, theirs in enumerate(meet_all(rank, "compares replicas", own)):
        for written, checksum, updated, size in theirs:
            name = Key(*written)
            holders.setdefault((name, size), {}).setdefault(checksum, other)
            as_updated.setdefault(name, set()).add(updated)
            counts[name] += 1
    has_drifted = any(len(checksums) > 1 for checksums in as_updated.values())
    if not all(meet_all(rank, "compares replicas", is_unchanged)) and has_drifted:
        return {}
    spreads: dict[str, float] = {}
    for (name, _), differing in holders.items():
        ranks = list(differing.values())  # only copies that differ are sent, one of each
        if counts[name] > 1 and rank.number in ranks:
            spread = _spread(rank, parameters[name](), ranks) if len(ranks) > 1 and len(as_updated[name]) > 1 else 0.0
            if rank.number == ranks[0]:
                spreads[name.name] = float(np.max([spread, spreads.get(name.name, 0)]))
    return spreads


def collect_files(rank: Rank) -> None:
    """Bring other machines' dumps, events and tapes to rank 0's folder."""
    if not rank.has_peers or rank.is_on_one_machine:
        return
    folder = Path(rank.task.folder)
    if rank.number:
        patterns = ("*_program.*.{}", "job_*.{}", "passes.*.{}", "work/events.{}", "work/tape.{}.*")
        paths = [path for pattern in patterns for path in folder.glob(pattern.format(rank.number))]
        paths = [] if rank.number == rank.local_number else paths
        rank.channel.post(0, "files", [path.name for path in paths], [np.fromfile(path, "uint8") for path in paths])
        return
    for other in range(1, rank.task.ranks):
        for name, content in zip(*rank.channel.receive(other, "files", f"waits for rank {other} to end")):
            target = folder / "work" if name.startswith(("events.", "tape.")) else folder
            write_whole(target / Path(name).name, content.tobytes())
