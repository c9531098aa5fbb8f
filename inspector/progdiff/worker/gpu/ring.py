"""NCCL's collectives on numpy arrays, for static, PIR and eager ranks alike."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from progdiff.ir import operands
from progdiff.ir.kinds import Kind
from progdiff.ir.program import Op
from progdiff.ir.run import OpPlace
from progdiff.worker.channel import Message
from progdiff.worker.gpu.transfers import Transfer, transfers_of
from progdiff.worker.rank import Rank

#: As Paddle's `reduce_type` numbers them.
REDUCTIONS = ("sum", "max", "min", "prod", "avg")
_FOLDS = {"sum": np.add, "max": np.maximum, "min": np.minimum, "prod": np.multiply, "avg": np.add}


def load_of(values: Any, dtype: str = "") -> str:
    """How much is exchanged, as in `64 float32`. Half precision travels as float32, so it has to be named."""
    return f"{values.size:,} {dtype or values.dtype}"


class Ring:
    """One communicator. A *place* is a rank's position among its members."""

    def __init__(self, rank: Rank, ring_id: int, members: list[int], gpu: Callable[[], str] | None = None) -> None:
        """`gpu` tells which one this rank has now."""
        self._gpu = gpu
        self.rank, self.id, self.members = rank, ring_id, members
        self.place, self.size = members.index(rank.number), len(members)
        self.name = f"ring {ring_id} {members}"
        #: For a program's op that is under way: what to say of a wait in it, and where it is in the dump.
        self._op: tuple[str, OpPlace | None] | None = None

    def meet(self, call: str, given: list[list[Any]], within: str = "") -> list[list[Any]]:
        """Give each member its arrays, and take those from each. All must agree on `call`, as NCCL needs them to."""
        if self.size == 1:
            return given
        doing, op = self._op or (f"waits in {call} on ring {self.id}" + (f" for {within}" if within else ""), None)
        gpu = self._gpu and f"GPU {self._gpu()}"
        note = [call, gpu and [self.rank.number - self.rank.local_number, gpu]]
        messages = {member: Message(note, arrays) for member, arrays in zip(self.members, given)}
        taken = self.rank.channel.swap(self.name, messages, doing, op)
        if any(message.note[0] != call for message in taken):
            self.rank.channel.stay_mismatched(doing, op)
        if gpu and len(sharing := [member for member, found in zip(self.members, taken) if found.note == note]) > 1:
            raise RuntimeError(
                f"ranks {sharing[0]} and {sharing[1]} are both on {gpu}, which NCCL refuses (Duplicate GPU detected). "
                "Give set_device no number, or the one in FLAGS_selected_gpus"
            )
        return [message.arrays for message in taken]

    def barrier(self, call: str = "a barrier") -> None:
        self.meet(call, [[]] * self.size)

    def _fold(self, reduction: str, taken: list[list[Any]]) -> Any:
        with np.errstate(over="ignore", invalid="ignore"):
            total = reduce(_FOLDS[reduction], (values for (values,) in taken))
            return (total / self.size).astype(total.dtype) if reduction == "avg" else total

    def all_reduce(self, values: Any, reduction: str = "sum", dtype: str = "", within: str = "") -> Any:
        call = f"all_reduce ({reduction}) of {load_of(values, dtype)}"
        return self._fold(reduction, self.meet(call, [[values]] * self.size, within))

    def reduce(self, values: Any, root: int, reduction: str = "sum", dtype: str = "") -> Any:
        """Every rank but the root keeps what it had."""
        call = f"reduce to place {root} ({reduction}) of {load_of(values, dtype)}"
        taken = self.meet(call, [[values] if place == root else [] for place in range(self.size)])
        return self._fold(reduction, taken) if self.place == root else values

    def reduce_scatter(self, values: Any, reduction: str = "sum", dtype: str = "") -> Any:
        call = f"reduce_scatter ({reduction}) of {load_of(values, dtype)}"
        return self._fold(reduction, self.meet(call, [[part] for part in np.split(values, self.size)]))

    def all_gather(self, values: Any, dtype: str = "", within: str = "") -> list[Any]:
        taken = self.meet(f"all_gather of {load_of(values, dtype)}", [[values]] * self.size, within)
        return [part for (part,) in taken]

    def from_root(self, parts: list[Any], root: int, call: str) -> Any:
        """This rank's one of the root's parts."""
        given = [[part] for part in parts] if self.place == root else [[]] * self.size
        return self.meet(call, given)[root][0]

    def broadcast(self, values: Any, root: int, dtype: str = "") -> Any:
        return self.from_root([values] * self.size, root, f"broadcast from place {root} of {load_of(values, dtype)}")

    def all_to_all(self, pieces: list[Any], dtype: str = "") -> list[list[Any]]:
        """From each member, its pieces for this one. Each gives the same number of them to each."""
        each = len(pieces) // self.size
        given = [pieces[place * each :][:each] for place in range(self.size)]
        return self.meet(f"all_to_all of {dtype or pieces[0].dtype}", given)

    def run_op(self, op: Op, values: Any, dtype: str, doing: str, place: OpPlace | None, in_order: bool) -> Any:
        """What a program's communication op makes of its input; a receive is given an array of its result's size.

        A send that is not `in_order` has a stream of its own, and is waited for at the end of the step.
        """
        self._op = doing, place
        try:
            if op.kind in (Kind.SEND, Kind.RECV):
                return self._transfer(op, values, dtype, in_order)
            return self._collective(op, values, dtype)
        finally:
            self._op = None

    def _transfer(self, op: Op, values: Any, dtype: str, in_order: bool) -> Any:
        assert self._op is not None
        results = [values]
        peer, is_send = self.members[operands.peer_of(op) or 0], op.kind is Kind.SEND
        load = load_of(values, dtype) if in_order else dtype  # the receives of PIR have no static size
        transfer = Transfer(self.name, peer, load, *self._op, values if is_send else None, results.append)
        transfers_of(self.rank).start([transfer], f"{self.name} {peer} {in_order or is_send}")
        if not is_send or (in_order and op.attrs.get("use_calc_stream", True)):
            transfers_of(self.rank).wait([transfer])
        return results[-1].reshape(values.shape) if in_order else results[-1]

    def _collective(self, op: Op, values: Any, dtype: str) -> Any:
        reduction, root = operands.reduction_of(op) or "sum", operands.root_of(op)
        if op.kind is Kind.BARRIER:
            self.barrier()
            return values
        if op.kind is Kind.ALL_GATHER:
            parts = map(np.atleast_1d, self.all_gather(values, dtype))
            return np.concatenate(list(parts), -1 if op.spec.on_last_dimension else 0)
        if op.kind is Kind.ALL_TO_ALL:
            return np.concatenate([part for (part,) in self.all_to_all(np.split(values, self.size), dtype)])
        if op.kind is Kind.BROADCAST:
            return self.broadcast(values, root or 0, dtype).reshape(values.shape)
        if op.kind is Kind.REDUCE_SCATTER:
            return self.reduce_scatter(values, reduction, dtype)
        flat = values.ravel()
        total = self.all_reduce(flat, reduction, dtype) if root is None else self.reduce(flat, root, reduction, dtype)
        return total.reshape(values.shape)
