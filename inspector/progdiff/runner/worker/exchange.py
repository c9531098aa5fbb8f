"""What ranks tell each other outside the program, through Paddle's store: it works across machines too."""

import base64
import contextlib
import json
import os
import socket
import time
import zlib
from collections import Counter
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from progdiff.runner.protocol import free_port, work_folder, write_whole
from progdiff.runner.worker.compat import core
from progdiff.runner.worker.rank import Rank


@cache
def store(rank: Rank) -> Any:
    """Paddle's global store, which rank 0 serves."""
    # A client that comes before the server sleeps for 3 s, so ranks on its machine wait for a sign.
    sign = work_folder(rank.task.folder) / "store-is-starting"
    if rank.number == 0:
        sign.touch()
    elif _is_beside_rank_0(rank):
        while not sign.exists():
            time.sleep(0.01)
        time.sleep(0.05)
    return _without_delay(core.create_or_get_global_tcp_store)


def _without_delay(connect: Callable[..., Any], *arguments: Any) -> Any:
    """A store writes each request in pieces, which TCP holds back for 40 ms unless it is told not to."""
    connected = connect(*arguments)
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError), socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as found:
            found.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connected


def is_one_machine(rank: Rank) -> bool:
    return int(os.environ["PADDLE_LOCAL_SIZE"]) == rank.task.ranks


def _is_beside_rank_0(rank: Rank) -> bool:
    return rank.number == int(os.environ["PADDLE_LOCAL_RANK"])


@cache
def store_for(rank: Rank, group: str, is_host: bool) -> Any:
    """A store of a Gloo group's own. Groups that share one overwrite each other's addresses."""
    if not is_host:
        return _without_delay(core.TCPStore, *get(rank, f"stores/{group}"), False, 0)
    host = os.environ["PADDLE_CURRENT_ENDPOINT"].rpartition(":")[0]
    port = free_port(host)
    own = _without_delay(core.TCPStore, host, port, True, 0)
    put(rank, f"stores/{group}", [host, port])
    return own


def put(rank: Rank, key: str, value: Any) -> None:
    store(rank).set(f"progdiff/{key}", json.dumps(value))


def get(rank: Rank, key: str) -> Any:
    return json.loads(store(rank).get(f"progdiff/{key}"))


def _encode(data: bytes) -> str:
    return base64.b64encode(data).decode()


def replica_drift(rank: Rank, parameters: dict[str, Any], checksums: dict[str, list[int]]) -> dict[str, Any] | None:
    """On rank 0, the largest difference between copies of one parameter, and its name. None if none has copies.

    Each parameter has two checksums: as it is, and as its last update left it. Copies that were equal then have not
    drifted, whatever the script wrote to them afterwards.
    """
    if not rank.has_peers:
        return None
    put(rank, f"checksums/{rank.number}", checksums)
    copies: dict[str, dict[int, int]] = {}
    as_updated: dict[str, set[int]] = {}
    counts: Counter[str] = Counter()
    for other in range(rank.task.ranks):
        for name, (checksum, updated) in get(rank, f"checksums/{other}").items():
            copies.setdefault(name, {})[checksum] = other
            as_updated.setdefault(name, set()).add(updated)
            counts[name] += 1
    # Only copies that differ are sent, one of each.
    differing = {
        name: list(held.values()) for name, held in copies.items() if len(held) > 1 and len(as_updated[name]) > 1
    }
    for name, holders in differing.items():
        if rank.number in holders:
            put(rank, f"values/{name}/{rank.number}", _encode(parameters[name].astype("float64").tobytes()))
    if rank.number or max(counts.values(), default=0) < 2:
        return None
    drift: dict[str, Any] = {"value": 0.0, "parameter": None}
    for name, holders in differing.items():
        values = [np.frombuffer(base64.b64decode(get(rank, f"values/{name}/{holder}"))) for holder in holders]
        if (
            len({copy.size for copy in values}) == 1
            and not (spread := float(np.ptp(values, axis=0).max())) <= drift["value"]
        ):
            drift = {"value": spread, "parameter": name}
        rank.report_progress()
    return drift


def collect_files(rank: Rank) -> bool:
    """Bring other machines' dumps, events and recordings to rank 0's folder. False if there is only this one."""
    folder = Path(rank.task.folder)
    if not rank.has_peers or is_one_machine(rank):
        return False
    if rank.number:
        patterns = ("*_program.*.{}", "job_*.{}", "work/events.{}", "work/recording.{}.*") * (
            not _is_beside_rank_0(rank)
        )
        paths = [path for pattern in patterns for path in folder.glob(pattern.format(rank.number))]
        put(rank, f"files/{rank.number}", {path.name: _encode(zlib.compress(path.read_bytes(), 1)) for path in paths})
        return True
    for other in range(1, rank.task.ranks):
        for name, packed in get(rank, f"files/{other}").items():
            target = folder / "work" if name.startswith(("events.", "recording.")) else folder
            write_whole(target / Path(name).name, zlib.decompress(base64.b64decode(packed)))
    return True
