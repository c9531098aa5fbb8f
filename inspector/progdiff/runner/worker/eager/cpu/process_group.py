"""One process group in Python, in place of NCCL's. Gloo lacks reduce-scatter, all-to-all and batched transfers."""

from collections import deque
from collections.abc import Callable
from functools import cached_property, partialmethod, reduce
from typing import Any, ClassVar

import numpy as np

from progdiff.ir.catalogue import spec_of
from progdiff.ir.kinds import Kind
from progdiff.runner.worker.eager import tensors
from progdiff.runner.worker.eager.cpu.transport import Transport
from progdiff.runner.worker.eager.group_calls import METHODS, Exchange, exchange_of, group_with_id

SUM, MAX, AVERAGE = 0, 1, 4
_FOLDS = (np.add, np.maximum, np.minimum, np.multiply, np.add)
_FOLD_NAMES = ("sum", "max", "min", "product", "average")


def _flat(parts: list[Any]) -> Any:
    return np.concatenate([tensors.read(part).ravel() for part in parts]) if parts else np.zeros(0)


def _fill(parts: list[Any], values: Any) -> None:
    sizes = [int(np.prod(part.shape)) for part in parts]
    if values.size != sum(sizes):
        raise ValueError(f"a collective gives {values.size:,} values to a result with room for {sum(sizes):,}")
    for part, piece in zip(parts, np.split(values.ravel(), np.cumsum(sizes)[:-1])):
        tensors.write(part, piece)


def _load(parts: list[Any], share: int = 1) -> str:
    """How much is exchanged, as in `64 float32`."""
    count = sum(int(np.prod(part.shape)) for part in parts) // share
    return f"{count:,} {tensors.dtype_name(parts[0].dtype)}" if parts else "nothing"


class Task:
    """A collective is over when it returns. A receive waits until its result is asked for."""

    def __init__(self, finish: Callable[["Task"], None] | None = None) -> None:
        self.finish = finish

    def wait(self, *timeout: Any) -> bool:
        if self.finish:
            self.finish(self)
        return True

    synchronize = is_completed = is_sync = wait


class ProcessGroup:
    #: The receives of the batch that is being posted, on any group.
    _batch: ClassVar[list[Task] | None] = None

    def __init__(self, transport: Transport, place: int, size: int, ring: int) -> None:
        self._transport, self._place, self._size, self.ring = transport, place, size, ring
        self._posted: dict[int, deque[tuple[Task, Exchange]]] = {}

    def rank(self) -> int:
        return self._place

    def size(self) -> int:
        return self._size

    def name(self) -> str:
        return "NCCL"

    @cached_property
    def members(self) -> list[int]:
        return list(group_with_id(self.ring).ranks)

    @cached_property
    def _key(self) -> str:
        return f"eager {self.ring} {self.members}"

    def share(self, call: str, *arrays: Any, within: str = "") -> list[list[Any]]:
        """Each member's arrays. `call` is what all must agree on, as NCCL needs them to."""
        doing = f"waits in {call} on ring {self.ring}" + f" for {within}" * bool(within)
        return self._transport.share(self._key, self.members, call, doing, list(arrays))

    def reduced(
        self, values: Any, reduction: int = SUM, within: str = "", load: str = "", op: str = "all_reduce"
    ) -> Any:
        call = f"{op} ({_FOLD_NAMES[reduction]}) of {load or f'{values.size:,} {values.dtype}'}"
        with np.errstate(over="ignore", invalid="ignore"):
            total = reduce(_FOLDS[reduction], (arrays[0] for arrays in self.share(call, values, within=within)))
            return total / self._size if reduction == AVERAGE else total

    def gathered(self, values: Any, load: str = "", within: str = "") -> list[Any]:
        call = f"all_gather of {load or f'{values.size:,} {values.dtype}'}"
        return [arrays[0] for arrays in self.share(call, values, within=within)]

    def swapped(self, pieces: list[Any], dtype: Any) -> list[list[Any]]:
        """From each member, its pieces for this one. Each gives the same number of them to each."""
        each, call = len(pieces) // self._size, f"all_to_all of {tensors.dtype_name(dtype)}"
        return [arrays[self._place * each :][:each] for arrays in self.share(call, *pieces)]

    def send_array(self, place: int, values: Any) -> None:
        self._transport.send(self._key, self.members[place], "", values)

    def receive_array(self, place: int) -> Any:
        peer = self.members[place]
        return self._transport.receive(self._key, peer, "", f"waits to receive from rank {peer} on ring {self.ring}")

    def _reduce(self, exchange: Exchange, kind: Kind) -> None:
        op = exchange.op if exchange.root is None else f"{exchange.op} to place {exchange.root}"
        total = self.reduced(_flat(exchange.given), exchange.reduction or SUM, load=_load(exchange.given), op=op)
        if kind is Kind.REDUCE_SCATTER:
            _fill(exchange.result, np.split(total, self._size)[self._place])
        elif exchange.root in (None, self._place):
            _fill(exchange.result, total)

    def _from_root(self, exchange: Exchange, kind: Kind) -> None:
        call = f"{exchange.op} from place {exchange.root} of {_load(exchange.result)}"
        own = [_flat(exchange.given)] if exchange.root == self._place else []
        (values,) = self.share(call, *own)[exchange.root or 0]
        _fill(exchange.result, values if kind is Kind.BROADCAST else np.split(values, self._size)[self._place])

    def _gather(self, exchange: Exchange) -> None:
        own = np.split(_flat(exchange.given), exchange.parts)[exchange.part]
        load = _load(exchange.given, exchange.parts) + f" to place {exchange.root}" * (exchange.root is not None)
        values = np.concatenate(self.gathered(own, load))
        if exchange.root in (None, self._place):
            _fill(exchange.result, values)

    def _swap(self, exchange: Exchange) -> None:
        pieces = [tensors.read(part) for part in exchange.given]
        if exchange.given_rows:
            pieces = np.split(pieces[0], np.cumsum(exchange.given_rows)[:-1])
        elif len(pieces) != self._size:
            pieces = np.split(_flat(exchange.given), self._size)
        taken = [piece for (piece,) in self.swapped(pieces, exchange.given[0].dtype)]
        if exchange.given_rows and exchange.result_rows and list(map(len, taken)) != list(exchange.result_rows):
            raise ValueError(f"all_to_all expects {exchange.result_rows} rows, and is sent {list(map(len, taken))}")
        _fill(exchange.result, np.concatenate([piece.ravel() for piece in taken]))

    def _receive_up_to(self, peer: int, last: Task) -> None:
        """Receives from one peer are matched in the order in which they were posted."""
        while last.finish:
            task, exchange = self._posted[peer].popleft()
            task.finish, load = None, _load(exchange.result, exchange.parts)
            doing = f"waits to receive {load} from rank {peer} on ring {self.ring}"
            parts = np.split(_flat(exchange.result), exchange.parts)
            parts[exchange.part] = self._transport.receive(self._key, peer, load, doing)
            _fill(exchange.result, np.concatenate(parts))

    def _transfer(self, exchange: Exchange, is_sync: bool) -> Task:
        peer = self.members[exchange.peer or 0]
        if exchange.given:
            own = np.split(_flat(exchange.given), exchange.parts)[exchange.part]
            self._transport.send(self._key, peer, _load(exchange.given, exchange.parts), own)
            return Task()
        task = Task(lambda last: self._receive_up_to(peer, last))
        self._posted.setdefault(peer, deque()).append((task, exchange))
        if ProcessGroup._batch is not None:
            ProcessGroup._batch.append(task)
        elif is_sync:
            task.wait()
        return task

    def _perform(self, method: str, *arguments: Any, **options: Any) -> Task:
        exchange = exchange_of(method, arguments, options)
        spec = spec_of(exchange.op)
        if exchange.peer is not None:
            return self._transfer(exchange, options.get("sync_op", arguments[-1]) is not False)
        if exchange.reduction is not None:
            self._reduce(exchange, spec.kind)
        elif spec.kind is Kind.BARRIER:
            self.share("a barrier")
        elif spec.kind is Kind.ALL_GATHER:
            self._gather(exchange)
        elif spec.has_root:
            self._from_root(exchange, spec.kind)
        else:
            self._swap(exchange)
        return Task()

    @staticmethod
    def _start_coalescing() -> None:
        ProcessGroup._batch = []

    @staticmethod
    def _end_coalescing(tasks: Any = None) -> None:
        batch, ProcessGroup._batch = ProcessGroup._batch or [], None
        for task in batch:
            task.wait()

    def _needs_nothing(self, *arguments: Any) -> None:
        """There are no streams, and no connections to make or break."""

    eager_connect = eager_connect_ring_exchange = set_outer_wait = shutdown = restart = _needs_nothing


for _method in METHODS:
    for _name in (_method, f"{_method}_on_calc_stream"):
        setattr(ProcessGroup, _name, partialmethod(ProcessGroup._perform, _name))
