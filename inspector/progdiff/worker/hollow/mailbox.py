"""Messages between ranks that need not run at the same time. Each is a file in the task's work folder."""

import json
import time
from collections import Counter
from collections.abc import Sequence
from hashlib import sha1
from typing import Any

import numpy as np

from progdiff.protocol.mail import Mail
from progdiff.protocol.task import write_whole
from progdiff.worker.channel import Message
from progdiff.worker.rank import Rank

_LOOK_SECONDS = 0.02


class Mailbox:
    """In the place of the channel."""

    wait = None

    def __init__(self, rank: Rank) -> None:
        self._rank, self._mail = rank, Mail(rank.task.folder)
        self._turns, self.sent = Counter[object](), Counter[int]()

    def _next_name(self, sender: int, receiver: int | None, topic: str) -> str:
        self._turns[sender, receiver, topic] += 1
        return sha1(repr((sender, receiver, topic, self._turns[sender, receiver, topic])).encode()).hexdigest()

    def post(self, peer: int | None, topic: str, note: Any = None, arrays: Sequence[Any] = ()) -> None:
        """With no peer, it is for whoever asks."""
        name = self._next_name(self._rank.number, peer, topic)
        write_whole(self._mail.message(name), json.dumps([note, [array.tolist() for array in arrays]]))

    def receive(self, peer: int, topic: str, doing: str = "", is_for_all: bool = False) -> Message:
        """An empty one if none can come: the peer has ended, or waits for this rank in turn."""
        own = self._rank.number
        path = self._mail.message(name := self._next_name(peer, None if is_for_all else own, topic))
        if not path.exists():
            self._mail.begin_wait(own, peer, name)
            while not (self._mail.has_ended(peer) or self._mail.is_in_cycle(own) or path.exists()):
                self._rank.report_progress()
                time.sleep(_LOOK_SECONDS)
            self._mail.end_wait(own)
        note, arrays = json.loads(path.read_text()) if path.exists() else (None, [])
        return Message(note, [np.array(values) for values in arrays])
