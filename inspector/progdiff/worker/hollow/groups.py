"""Process groups whose members do not meet. Each rank takes the others to hold what it holds itself."""

from functools import cached_property
from typing import Any

import numpy as np
import paddle

from progdiff.ir.catalogue import spec_of
from progdiff.ir.kinds import Kind
from progdiff.worker.gpu.process_group import ProcessGroup, Task, load_of
from progdiff.worker.gpu.ring import REDUCTIONS, Ring
from progdiff.worker.hollow.mailbox import Mailbox
from progdiff.worker.ops import tensors
from progdiff.worker.ops.group_calls import Exchange, group_with_id
from progdiff.worker.source_lines import current_line

#: By the ring, or by a sender and a receiver on one: this rank's calls with their lines, for the runner to compare.
CALLS: dict[str, list[tuple[str, str | None]]] = {}


def _note(where: str, call: str) -> None:
    CALLS.setdefault(where, []).append((call, current_line()))


class MirroredRing(Ring):
    @property
    def mailbox(self) -> Mailbox:
        mailbox: Any = self.rank.channel
        return mailbox  # type: ignore[no-any-return]

    def meet(self, call: str, given: list[list[Any]], within: str = "") -> list[list[Any]]:
        _note(self.name, call)
        return [given[self.place]] * self.size

    def all_to_all(self, pieces: list[Any], dtype: str = "") -> list[list[Any]]:
        """It gets back what it gave, since pieces may differ in size."""
        each = len(super().all_to_all(pieces, dtype)[0])
        return [pieces[place * each :][:each] for place in range(self.size)]

    def _fold(self, reduction: str, taken: list[list[Any]]) -> Any:
        return taken[0][0] if tensors.is_too_large(taken[0][0]) else super()._fold(reduction, taken)


def _fill_floats(parts: list[Any]) -> None:
    """What comes from another rank has no values. It still needs its memory."""
    for part in parts:
        if not tensors.has_values(part):
            paddle.ones(part.shape, part.dtype)._share_underline_tensor_to(part)


class HollowGroup(ProcessGroup):
    @cached_property
    def ring(self) -> MirroredRing:
        return MirroredRing(self._rank, self._ring_id, list(group_with_id(self._ring_id).ranks))

    def _pass_integers(self, exchange: Exchange, sender: int, receiver: int | None) -> None:
        parts, mailbox = exchange.given or exchange.result, self.ring.mailbox
        if any(part.is_floating_point() for part in parts):
            _fill_floats(exchange.result)
        elif sender == self._rank.number:
            mailbox.post(receiver, self.ring.name, None, arrays := [tensors.read(part) for part in exchange.given])
            self._take(exchange, arrays)
        else:
            self._take(exchange, mailbox.receive(sender, self.ring.name, is_for_all=receiver is None).arrays)

    def _take(self, exchange: Exchange, arrays: list[Any]) -> None:
        values = np.concatenate([array.ravel() for array in arrays]) if arrays else np.zeros(0)
        if spec_of(exchange.op).kind is Kind.ALL_TO_ALL:  # a scatter
            values = np.array_split(values, self._size)[self._place]
        for result in exchange.result:
            if values.size == np.prod(result.shape):  # otherwise the comparison of the calls says what is wrong
                tensors.write(result, values)

    def _transfer(self, exchange: Exchange, is_sync: bool) -> Task:
        own, peer = self._rank.number, self.ring.members[exchange.peer or 0]
        sender, receiver = (own, peer) if exchange.given else (peer, own)
        _note(
            f"{self.ring.name} from rank {sender} to rank {receiver}",
            f"a transfer of {load_of(exchange.given or exchange.result, exchange.parts)}",
        )
        self._pass_integers(exchange, sender, receiver)
        return Task(self._rank, [])

    def _from_root(self, exchange: Exchange, kind: Kind) -> None:
        _note(self.ring.name, f"{exchange.op} from place {exchange.root} of {load_of(exchange.result)}")
        self._pass_integers(exchange, self.ring.members[exchange.root or 0], None)

    def _is_hollow(self, exchange: Exchange) -> bool:
        """If so, it is only noted."""
        if not any(map(tensors.is_hollow, (*exchange.given, *exchange.result))):
            return False
        how = "" if exchange.reduction is None else f" ({REDUCTIONS[exchange.reduction]})"
        root = "" if exchange.root is None else f" to place {exchange.root}"
        may_differ_in_size = spec_of(exchange.op).kind is Kind.ALL_TO_ALL
        load = tensors.dtype_name(exchange.given[0].dtype) if may_differ_in_size else load_of(exchange.given)
        _note(self.ring.name, f"{exchange.op}{root}{how} of {load}")
        _fill_floats(exchange.result)
        return True

    def _reduce(self, exchange: Exchange, kind: Kind) -> None:
        if not self._is_hollow(exchange):
            super()._reduce(exchange, kind)

    def _gather(self, exchange: Exchange) -> None:
        if not self._is_hollow(exchange):
            super()._gather(exchange)

    def _swap(self, exchange: Exchange) -> None:
        if not self._is_hollow(exchange):
            super()._swap(exchange)
