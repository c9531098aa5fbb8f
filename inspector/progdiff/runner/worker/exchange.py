"""What ranks tell each other outside the program, through Paddle's store: it works across machines too."""

import base64
import json
import os
import time
import zlib
from collections import Counter
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from paddle.base import core

from progdiff.runner.protocol import free_port, write_whole
from progdiff.runner.worker.rank import Rank

_STARTED_IN = Path.cwd()


@cache
def store() -> Any:
    """Paddle's global store, which rank 0 serves."""
    # A client that comes before the server sleeps for 3 s, so ranks on its machine wait for a sign.
    sign, rank = _STARTED_IN / "store-is-starting", os.environ.get("PADDLE_TRAINER_ID", "0")
    if rank == "0":
        sign.touch()
    elif rank == os.environ.get("PADDLE_LOCAL_RANK"):
        while not sign.exists():
            time.sleep(0.02)
        time.sleep(0.1)
    return core.create_or_get_global_tcp_store()


@cache
def store_for(group: str, is_host: bool) -> Any:
    """A store of a Gloo group's own. Groups that share one overwrite each other's addresses."""
    if not is_host:
        return core.TCPStore(*_get(f"stores/{group}"), False, 0)
    host = os.environ["PADDLE_CURRENT_ENDPOINT"].rpartition(":")[0]
    port = free_port(host)
    own = core.TCPStore(host, port, True, 0)
    _put(f"stores/{group}", [host, port])
    return own


def _put(key: str, value: Any) -> None:
    store().set(f"progdiff/{key}", json.dumps(value))


def _get(key: str) -> Any:
    return json.loads(store().get(f"progdiff/{key}"))


def _encode(data: bytes) -> str:
    return base64.b64encode(data).decode()


def replica_drift(rank: Rank, parameters: dict[str, Any] | None) -> dict[str, Any] | None:
    """On rank 0, the largest difference between copies of one parameter, and its name. None if none has copies."""
    if rank.task.ranks == 1:
        return None
    own = {name: np.ascontiguousarray(values, "float64") for name, values in (parameters or {}).items()}
    _put(f"checksums/{rank.number}", {name: zlib.crc32(values) for name, values in own.items()})
    copies: dict[str, dict[int, int]] = {}
    counts: Counter[str] = Counter()
    for other in range(rank.task.ranks):
        for name, checksum in _get(f"checksums/{other}").items():
            copies.setdefault(name, {})[checksum] = other
            counts[name] += 1
    # Only copies that differ are sent, one of each.
    differing = {name: list(holders.values()) for name, holders in copies.items() if len(holders) > 1}
    for name, holders in differing.items():
        if rank.number in holders:
            _put(f"values/{name}/{rank.number}", _encode(own[name].tobytes()))
    if rank.number or max(counts.values(), default=0) < 2:
        return None
    drift: dict[str, Any] = {"value": 0.0, "parameter": None}
    for name, holders in differing.items():
        values = [np.frombuffer(base64.b64decode(_get(f"values/{name}/{holder}"))) for holder in holders]
        if (
            len({copy.size for copy in values}) == 1
            and not (spread := float(np.ptp(values, axis=0).max())) <= drift["value"]
        ):
            drift = {"value": spread, "parameter": name}
        rank.report("progress")
    return drift


def collect_files(rank: Rank) -> None:
    """Bring other machines' dumps and events to rank 0's folder. Rank 0 holds the store, so it leaves last."""
    if rank.task.ranks == 1:
        return
    folder, local = Path(rank.task.folder), int(os.environ.get("PADDLE_LOCAL_SIZE", rank.task.ranks))
    if rank.number:
        is_remote = rank.number != int(os.environ.get("PADDLE_LOCAL_RANK", rank.number))
        paths = (
            [*folder.glob(f"*_program.*.{rank.number}"), folder / "work" / f"events.{rank.number}"] if is_remote else []
        )
        _put(f"files/{rank.number}", {path.name: _encode(zlib.compress(path.read_bytes())) for path in paths})
        return
    for other in range(1, rank.task.ranks):
        for name, packed in _get(f"files/{other}").items():
            target = folder / "work" if name.startswith("events.") else folder
            if other >= local:
                write_whole(target / Path(name).name, zlib.decompress(base64.b64decode(packed)))
