"""The changes of order that matter, though every op reads what it read before."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate, pairwise

from progdiff.diff.pairing import UNPAIRED, Pairing
from progdiff.ir import operands
from progdiff.ir.catalogue import Transfer
from progdiff.ir.flow import Flow
from progdiff.ir.kinds import COMMUNICATION, MARKERS, SETUP, SYNCS, Kind

#: A class of ops: what they do, and to which variable.
_Class = tuple[str, str]
_WORDS = {
    "exchange": "takes another turn among the collectives",
    "sync": "moved across a stream sync",
    "any": "waits at another point",
    "effect": "takes another turn among the ops with side effects",
    "random": "draws its random numbers in another turn",
    "write": "takes another turn among the writes to its variable",
    "buffer": "moved across a use of the buffer that holds its operand",
    "member": "moved across a use of a member of its buffer",
}


def longest_increasing(numbers: list[int]) -> list[int]:
    """The indices of a longest increasing subsequence."""
    tails: list[int] = []
    tail_indices: list[int] = []
    previous = []
    for at, number in enumerate(numbers):
        length = bisect_left(tails, number)
        previous.append(tail_indices[length - 1] if length else -1)
        tails[length : length + 1], tail_indices[length : length + 1] = [number], [at]
    chain, at = [], tail_indices[-1] if tail_indices else -1
    while at != -1:
        chain.append(at)
        at = previous[at]
    return chain[::-1]


def _ties(flow: Flow, position: int, with_exchanges: bool) -> Iterator[tuple[_Class, _Class]]:
    """Each class that an op is in, with the class that it may not pass for that reason."""
    op = flow.ops[position]
    if op.kind is Kind.DECLARE:
        return
    if with_exchanges:
        yield (("sync", ""), ("any", "")) if op.kind in SYNCS else (("any", ""), ("sync", ""))
        if op.kind in SYNCS or op.kind in COMMUNICATION or op.kind in SETUP:
            yield ("exchange", ""), ("exchange", "")
    if op.spec.has_side_effects or (op.spec.transfer is Transfer.UNKNOWN and op.kind is not Kind.UNTRACED):
        yield ("effect", ""), ("effect", "")
    if op.spec.is_random and operands.draws_random_numbers(op) and not operands.has_fixed_seed(op):
        yield ("random", ""), ("random", "")
    for name in op.output_names if op.kind not in MARKERS else ():
        if name in flow.persistent and len(flow.writers.get(name, ())) > 1:
            yield ("write", name), ("write", name)
    for name in {*op.input_names, *op.output_names} if flow.members and op.kind is not Kind.COALESCE else ():
        if name in flow.members:
            yield ("buffer", name), ("member", name)
        elif name in flow.buffer_of:
            yield ("member", flow.buffer_of[name]), ("buffer", flow.buffer_of[name])


class _Fence:
    """Some ops, in A's order, and where they stand in B."""

    def __init__(self, positions: list[int], to_b: list[int]) -> None:
        self._positions, self._to_b = positions, to_b
        self._latest = [-1, *accumulate((to_b[at] for at in positions), max)]
        self._earliest = [*accumulate((to_b[at] for at in reversed(positions)), min)][::-1]

    def is_crossed_by(self, position: int) -> bool:
        at, there = bisect_left(self._positions, position), self._to_b[position]
        return self._latest[at] > there or (at < len(self._earliest) and self._earliest[at] < there)


def reordered(pairing: Pairing, with_exchanges: bool) -> dict[int, tuple[str, str]]:
    """The fewest ops of A whose moving explains each such change, with the kind of change and words for it."""
    flow, ops_b, to_b = pairing.a.flow, pairing.b.flow.ops, pairing.op_in_b
    by_blocks: dict[tuple[int, int], list[int]] = {}
    for position, partner in enumerate(to_b):
        if partner != UNPAIRED:
            by_blocks.setdefault((flow.ops[position].block, ops_b[partner].block), []).append(position)
    moved: dict[int, tuple[str, str]] = {}
    for positions in by_blocks.values():
        places = [to_b[at] for at in positions]
        if all(first < second for first, second in pairwise(places)):
            continue
        ties = {at: list(_ties(flow, at, with_exchanges)) for at in positions}
        classes: dict[_Class, list[int]] = {}
        for at in positions:
            for own, _ in ties[at]:
                classes.setdefault(own, []).append(at)
        fences = {name: _Fence(members, to_b) for name, members in classes.items()}
        for at in set(positions) - {positions[kept] for kept in longest_increasing(places)}:
            crossed = (other for _, other in reversed(ties[at]) if other in fences and fences[other].is_crossed_by(at))
            if found := next(crossed, None):
                moved[at] = ("ring" if found[0] == "exchange" else found[0]), _WORDS[found[0]]
    return moved
