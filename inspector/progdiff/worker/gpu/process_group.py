"""Paddle's process group in Python, in place of NCCL's."""

from functools import cached_property, partialmethod
from typing import Any, ClassVar

import numpy as np

from progdiff.ir.catalogue import spec_of
from progdiff.ir.kinds import Kind
from progdiff.worker.compat import IS_PADDLE_3
from progdiff.worker.gpu.places import Places
from progdiff.worker.gpu.ring import REDUCTIONS, Ring
from progdiff.worker.gpu.streams import Stream
from progdiff.worker.gpu.transfers import Transfer, transfers_of
from progdiff.worker.ops import tensors
from progdiff.worker.ops.group_calls import METHODS, Exchange, exchange_of, group_with_id
from progdiff.worker.rank import Rank
from progdiff.worker.source_lines import is_called_by_script


def _flat(parts: list[Any]) -> Any:
    return np.concatenate([tensors.read(part).ravel() for part in parts]) if parts else np.zeros(0)


def _fill(parts: list[Any], values: Any) -> None:
    sizes = [int(np.prod(part.shape)) for part in parts]
    if values.size != sum(sizes):
        raise ValueError(f"a collective gives {values.size:,} values to a result with room for {sum(sizes):,}")
    for part, piece in zip(parts, np.split(values.ravel(), np.cumsum(sizes)[:-1])):
        tensors.write(part, piece)


def load_of(parts: list[Any], share: int = 1) -> str:
    """How much is exchanged, as in `64 float32`."""
    count = sum(int(np.prod(part.shape)) for part in parts) // share
    return f"{count:,} {tensors.dtype_name(parts[0].dtype)}" if parts else "nothing"


def _dtype(parts: list[Any]) -> str:
    return tensors.dtype_name(parts[0].dtype) if parts else ""


def _ignore(values: Any) -> None:
    """Nothing is delivered to a send."""


class Task:
    """A collective is over when it returns. A transfer goes on until it is waited for."""

    def __init__(self, rank: Rank, transfers: list[Transfer]) -> None:
        self._rank, self._transfers = rank, transfers

    def wait(self, *timeout: Any) -> bool:
        if self._transfers:
            transfers_of(self._rank).wait(self._transfers)
        return True

    synchronize = is_completed = is_sync = wait


class ProcessGroup:
    #: The transfers of the batch that is being posted, by their group.
    _batch: ClassVar["dict[ProcessGroup, list[Transfer]] | None"] = None

    def __init__(self, rank: Rank, places: Places | None, place: int, size: int, ring_id: int) -> None:
        """With no `places`, the script has asked for Gloo, which takes tensors on the host."""
        self._places = places
        self._rank, self._place, self._size, self._ring_id = rank, place, size, ring_id

    def rank(self) -> int:
        return self._place

    def size(self) -> int:
        return self._size

    def name(self) -> str:
        return "NCCL"

    @cached_property
    def ring(self) -> Ring:
        """Paddle notes a group's members only after it has made the process group."""
        gpu = self._places.physical if self._places else None
        return Ring(self._rank, self._ring_id, list(group_with_id(self._ring_id).ranks), gpu)

    def _reduce(self, exchange: Exchange, kind: Kind) -> None:
        values, how = _flat(exchange.given), (REDUCTIONS[exchange.reduction or 0], _dtype(exchange.given))
        if kind is Kind.REDUCE_SCATTER:
            _fill(exchange.result, self.ring.reduce_scatter(values, *how))
        elif exchange.root is None:
            _fill(exchange.result, self.ring.all_reduce(values, *how))
        else:
            _fill(exchange.result, self.ring.reduce(values, exchange.root, *how))

    def _from_root(self, exchange: Exchange, kind: Kind) -> None:
        call = f"{exchange.op} from place {exchange.root} of {load_of(exchange.result)}"
        parts: list[Any] = []
        if exchange.root == self._place:
            values = _flat(exchange.given)
            parts = [values] * self._size if kind is Kind.BROADCAST else np.split(values, self._size)
        _fill(exchange.result, self.ring.from_root(parts, exchange.root or 0, call))

    def _gather(self, exchange: Exchange) -> None:
        own = np.split(_flat(exchange.given), exchange.parts)[exchange.part]
        dtype = _dtype(exchange.given) + ("" if exchange.root is None else f" to place {exchange.root}")
        values = np.concatenate(self.ring.all_gather(own, dtype))
        if exchange.root in (None, self._place):
            _fill(exchange.result, values)

    def _swap(self, exchange: Exchange) -> None:
        pieces = [tensors.read(part) for part in exchange.given]
        if exchange.given_rows:
            pieces = np.split(pieces[0], np.cumsum(exchange.given_rows)[:-1])
        elif len(pieces) != self._size:
            pieces = np.split(_flat(exchange.given), self._size)
        taken = [piece for (piece,) in self.ring.all_to_all(pieces, _dtype(exchange.given))]
        if exchange.given_rows and exchange.result_rows and list(map(len, taken)) != list(exchange.result_rows):
            raise ValueError(f"all_to_all expects {exchange.result_rows} rows, and is sent {list(map(len, taken))}")
        _fill(exchange.result, np.concatenate([piece.ravel() for piece in taken]))

    def _transfer(self, exchange: Exchange, is_sync: bool) -> Task:
        """Paddle gives each pair of ranks a communicator with a stream of its own. A batch uses the group's."""

        def deliver(values: Any) -> None:
            parts = np.split(_flat(exchange.result), exchange.parts)
            parts[exchange.part] = values
            _fill(exchange.result, np.concatenate(parts))

        ring, batch = self.ring, ProcessGroup._batch
        peer, load = ring.members[exchange.peer or 0], load_of(exchange.given or exchange.result, exchange.parts)
        values = np.split(_flat(exchange.given), exchange.parts)[exchange.part] if exchange.given else None
        doing = f"send {load} to" if exchange.given else f"receive {load} from"
        doing = f"waits to {doing} rank {peer} on ring {ring.id}" + ("" if batch is None else ", in a batch")
        communicator = f"{ring.name} {'pair' if batch is None else 'batch'}"
        # A send keeps only its copy, so that the peak does not depend on when the peer takes it.
        transfer = Transfer(communicator, peer, load, doing, None, values, _ignore if exchange.given else deliver)
        task = Task(self._rank, [transfer])
        if batch is not None:
            batch.setdefault(self, []).append(transfer)
            return task
        transfers_of(self._rank).start([transfer], f"{communicator} {peer}")
        if is_sync:
            task.wait()
        return task

    def _refuse_as_nccl_would(self, exchange: Exchange) -> None:
        parts = [part for part in (*exchange.given, *exchange.result) if tensors.extent(part)]
        if IS_PADDLE_3 and not all(part.is_contiguous() for part in parts):
            raise ValueError(f"{exchange.op} is given a tensor that is not contiguous, which Paddle refuses")
        if len(dtypes := {tensors.dtype_name(part.dtype) for part in parts}) > 1:
            raise ValueError(
                f"{exchange.op} is given tensors of {' and '.join(sorted(dtypes))}, and NCCL takes one dtype"
            )
        if self._places is None:
            return
        if "int16" in dtypes:
            raise ValueError(f"{exchange.op} is given int16, a dtype that NCCL lacks")
        if any(map(self._places.is_on_host, parts)) and is_called_by_script():
            raise ValueError(f"{exchange.op} is given a tensor on the host, and NCCL takes only those on a GPU")

    def _perform(self, method: str, *arguments: Any, **options: Any) -> Task:
        exchange = exchange_of(method, arguments, options)
        spec = spec_of(exchange.op)
        self._refuse_as_nccl_would(exchange)
        if exchange.peer is not None:
            return self._transfer(exchange, options.get("sync_op", arguments[-1]) is not False)
        if exchange.reduction is not None:
            self._reduce(exchange, spec.kind)
        elif spec.kind is Kind.BARRIER:
            self.ring.barrier()
        elif spec.kind is Kind.ALL_GATHER:
            self._gather(exchange)
        elif spec.has_root:
            self._from_root(exchange, spec.kind)
        else:
            self._swap(exchange)
        return Task(self._rank, [])

    @staticmethod
    def _start_coalescing() -> None:
        ProcessGroup._batch = {}

    @staticmethod
    def _end_coalescing(tasks: Any = None) -> None:
        """Paddle passes the tasks of a batch that runs in the background. Any other is on the computing stream."""
        batch, ProcessGroup._batch = ProcessGroup._batch or {}, None
        for group, transfers in batch.items():
            transfers_of(group._rank).start(transfers, f"{group.ring.name} batch")
        for group, transfers in batch.items():
            if not tasks:
                Task(group._rank, transfers).wait()

    def get_stream(self, place: Any) -> Stream:
        return Stream.current

    def _needs_nothing(self, *arguments: Any) -> None:
        """There are no streams, and no connections to make or break."""

    eager_connect = eager_connect_ring_exchange = set_outer_wait = shutdown = restart = _needs_nothing


for _method in METHODS:
    for _name in (_method, f"{_method}_on_calc_stream"):
        setattr(ProcessGroup, _name, partialmethod(ProcessGroup._perform, _name))
