"""The one way in which ranks meet and exchange data.

A rank posts a message to a peer under a topic, and the peer takes a topic's messages in order. On one machine they
travel over Unix sockets, so no port is open. Between machines they travel over TCP.
"""

import hmac
import json
import os
import selectors
import socket
import struct
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

import numpy as np

from progdiff.ir.run import OpPlace
from progdiff.protocol.task import Task

_LENGTH = struct.Struct("Q")
#: Smaller arrays go out in one piece with their header.
_JOINED_BYTES = 2**16
_GREETING_SECONDS, _RETRY_SECONDS = 5, 0.005


class Message(NamedTuple):
    note: Any
    arrays: list[Any]


@dataclass(frozen=True)
class Wait:
    """A rank that can go on only when another message comes."""

    #: As in "waits in an all-reduce".
    doing: str
    op: OpPlace | None
    #: How many messages it has posted to each peer, and has had from each. When no rank has any that is still on its
    #: way, none can go on.
    sent: dict[int, int]
    received: dict[int, int]
    is_mismatched: bool = False


def _receive_into(connection: socket.socket, buffer: Any) -> Any:
    room = memoryview(buffer)
    while room:
        if not (count := connection.recv_into(room)):
            raise ConnectionError
        room = room[count:]
    return buffer


def _raw(array: Any) -> Any:
    return array.reshape(-1).view("uint8")


def _new_socket(address: Any) -> socket.socket:
    made = socket.socket(socket.AF_UNIX if isinstance(address, str) else socket.AF_INET)
    made.settimeout(None)  # whatever default the script has set
    if made.family == socket.AF_INET:
        made.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return made


class Channel:
    def __init__(self, task: Task, number: int, store: Any = None) -> None:
        """Ranks on several machines find each other through Paddle's `store`."""
        self._task, self._number, self._store = task, number, store
        self._connections: dict[int, socket.socket] = {}
        self._inboxes: defaultdict[tuple[int, str], deque[Message]] = defaultdict(deque)
        self._arrival, self._posting = threading.Condition(), threading.Lock()
        self.sent, self._received = Counter[int](), Counter[int]()
        self.wait: Wait | None = None
        #: Called at each turn of any wait, to move on what runs in the background.
        self.on_news: Callable[[], None] = lambda: None
        own: Any = (os.environ["PADDLE_CURRENT_ENDPOINT"].rpartition(":")[0], 0) if store else self._local(number)
        self._listener = _new_socket(own)
        self._listener.bind(own)
        self._listener.listen(task.ranks)
        if store:
            store.set(f"progdiff/{number}", json.dumps([self._listener.getsockname(), task.password]))
        threading.Thread(target=self._listen, daemon=True).start()

    def _local(self, number: int) -> str:
        return f"\0{self._task.channel}.{number}"

    def _listen(self) -> NoReturn:
        selector = selectors.DefaultSelector()
        selector.register(self._listener, selectors.EVENT_READ)
        while True:
            for key, _ in selector.select():
                if key.data is None:
                    self._let_in(selector)
                    continue
                try:
                    self._read_message(key.data)
                except OSError:  # the peer has died, which the runner sees
                    selector.unregister(key.data)

    def _let_in(self, selector: selectors.BaseSelector) -> None:
        connection, password = self._listener.accept()[0], self._task.password.encode()
        connection.settimeout(_GREETING_SECONDS)
        try:
            is_peer = hmac.compare_digest(_receive_into(connection, bytearray(len(password))), password)
        except OSError:
            is_peer = False
        if is_peer:
            connection.settimeout(None)
            selector.register(connection, selectors.EVENT_READ, connection)
        else:
            connection.close()

    def _read_message(self, connection: socket.socket) -> None:
        (length,) = _LENGTH.unpack(_receive_into(connection, bytearray(_LENGTH.size)))
        sender, topic, note, layouts = json.loads(_receive_into(connection, bytearray(length)))
        arrays = [np.empty(shape, dtype) for dtype, shape in layouts]
        for array in arrays:
            _receive_into(connection, _raw(array))
        with self._arrival:
            self._inboxes[sender, topic].append(Message(note, arrays))
            self._received[sender] += 1
            self._arrival.notify_all()

    def _connect(self, peer: int) -> socket.socket:
        address: Any = self._local(peer)
        password = self._task.password
        if self._store:
            (host, port), password = json.loads(self._store.get(f"progdiff/{peer}"))
            address = host, port
        while (connection := _new_socket(address)).connect_ex(address):
            connection.close()
            time.sleep(_RETRY_SECONDS)  # the peer has not started yet
        connection.sendall(password.encode())
        return connection

    def post(self, peer: int, topic: str, note: Any = None, arrays: Sequence[Any] = ()) -> None:
        arrays = [np.asarray(array, order="C") for array in arrays]
        header = json.dumps([self._number, topic, note, [(array.dtype.str, array.shape) for array in arrays]]).encode()
        pieces: list[Any] = [_LENGTH.pack(len(header)) + header, *(memoryview(_raw(array)) for array in arrays)]
        with self._posting:
            if peer not in self._connections:
                self._connections[peer] = self._connect(peer)
            self.sent[peer] += 1
            try:
                for piece in [b"".join(pieces)] if sum(map(len, pieces)) < _JOINED_BYTES else pieces:
                    self._connections[peer].sendall(piece)
            except ConnectionError:
                threading.Event().wait()  # the peer has died, and the runner is about to say so

    def has(self, peer: int, topic: str) -> bool:
        return bool(self._inboxes[peer, topic])

    def take(self, peer: int, topic: str) -> Message:
        """One that has come."""
        return self._inboxes[peer, topic].popleft()

    def wait_until(self, is_done: Callable[[], bool], doing: str, op: OpPlace | None = None) -> None:
        while True:
            with self._arrival:
                received = dict(self._received)
            self.on_news()
            if is_done():
                return
            with self._arrival:
                if received == self._received:
                    self.wait = Wait(doing, op, dict(self.sent), received)
                    self._arrival.wait()
                    self.wait = None

    def stay_mismatched(self, doing: str, op: OpPlace | None = None) -> None:
        """Until the runner ends the job."""
        self.wait = replace(Wait(doing, op, dict(self.sent), {}), is_mismatched=True)
        threading.Event().wait()

    def receive(self, peer: int, topic: str, doing: str) -> Message:
        self.wait_until(lambda: self.has(peer, topic), doing)
        return self.take(peer, topic)

    def swap(self, topic: str, messages: dict[int, Message], doing: str, op: OpPlace | None = None) -> list[Message]:
        """Give each of some ranks its message, and take one from each, in the same order."""
        peers = [peer for peer in messages if peer != self._number]
        for peer in peers:
            self.post(peer, topic, *messages[peer])
        self.wait_until(lambda: all(self.has(peer, topic) for peer in peers), doing, op)
        return [own if peer == self._number else self.take(peer, topic) for peer, own in messages.items()]
