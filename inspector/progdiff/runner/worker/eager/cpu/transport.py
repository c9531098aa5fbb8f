"""Arrays from rank to rank: through files on one machine, and through Paddle's store between machines."""

import base64
import io
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from progdiff.runner.protocol import digest, work_folder, write_whole
from progdiff.runner.worker import exchange, meetings
from progdiff.runner.worker.rank import Rank


def _packed(arrays: list[Any]) -> bytes:
    stream = io.BytesIO()
    for array in arrays:
        np.lib.format.write_array(stream, np.asarray(array), allow_pickle=False)
    return stream.getvalue()


def _unpacked(data: bytes) -> list[Any]:
    stream, arrays = io.BytesIO(data), []
    while stream.tell() < len(data):
        arrays.append(np.lib.format.read_array(stream, allow_pickle=False))
    return arrays


@cache
def _key(name: str) -> str:
    return f"message.{digest(name.encode())}"


class Transport:
    def __init__(self, rank: Rank) -> None:
        self.rank = rank
        self._folder: Path | None = work_folder(rank.task.folder) if exchange.is_one_machine(rank) else None

    def _put(self, key: str, arrays: list[Any]) -> None:
        if self._folder:
            write_whole(self._folder / key, _packed(arrays))
        else:
            exchange.put(self.rank, key, base64.b64encode(_packed(arrays)).decode())

    def _get(self, key: str) -> list[Any]:
        return _unpacked(
            (self._folder / key).read_bytes() if self._folder else base64.b64decode(exchange.get(self.rank, key))
        )

    def share(self, group: str, members: list[int], call: str, doing: str, arrays: list[Any]) -> list[list[Any]]:
        """Each member's arrays, once all have made the same call."""
        if len(members) == 1:
            return [arrays]
        # A member can be one meeting ahead of another but never two, so two places for its arrays are enough.
        key = f"{_key(group)}.{self.rank.arrivals[group] % 2}"
        self._put(f"{key}.{self.rank.number}", arrays)
        meetings.agree(self.rank, group, members, call, doing)
        return [arrays if member == self.rank.number else self._get(f"{key}.{member}") for member in members]

    def send(self, group: str, peer: int, call: str, array: Any) -> None:
        channel = f"{group}/{self.rank.number}>{peer}"
        self._put(f"{_key(channel)}.{self.rank.arrivals[channel] + 1}", [np.array(call), array])
        self.rank.arrivals[channel] += 1

    def receive(self, group: str, peer: int, call: str, doing: str) -> Any:
        channel = f"{group}/{peer}>{self.rank.number}"
        with meetings.waiting(self.rank, channel, [peer, self.rank.number], doing) as wait:
            key = f"{_key(channel)}.{wait.number}"
            if self._folder:
                meetings.wait_until((self._folder / key).exists)
            sent, array = self._get(key)
            if sent.item() != call:
                wait.doing += f", and is sent {sent.item()}"
                meetings.stay_mismatched(self.rank, wait)
        if self._folder:
            (self._folder / key).unlink()
        return array
