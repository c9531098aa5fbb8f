"""How often each gradient counts in a norm or an overflow flag, once the ranks have reduced it."""

from collections.abc import Iterator
from functools import cache

from progdiff.analysis.domain import OWNED, PARTIAL, REPLICATED, Share, Summary
from progdiff.analysis.ranks import RankGroup, Ranks
from progdiff.analysis.state import State
from progdiff.ir import operands


class Tally:
    """`summaries` has the same summary as each group computes it."""

    def __init__(self, ranks: Ranks, states: dict[RankGroup, State], summaries: dict[RankGroup, Summary]) -> None:
        self._ranks, self._states, self._summaries = ranks, states, summaries
        self._senders = cache(self._count_senders)
        self._members = cache(self._members_of)

    def _members_of(self, rank: int, ring: int) -> frozenset[int] | None:
        communicator = self._ranks.communicators.of(rank, ring)
        return None if communicator is None or None in communicator.members else communicator.as_set

    def _count_senders(self, group: RankGroup, rings: tuple[int, ...], receiver: int) -> int | None:
        """By how many ways a share gets from the group's ranks to the receiver."""
        ways = dict.fromkeys(group.ranks, 1)
        for ring in rings:
            totals: dict[frozenset[int], int] = {}
            for rank, count in ways.items():
                own = self._ring_for(rank, group, ring)
                if own is None:
                    return None
                totals[own] = totals.get(own, 0) + count
            ways = {rank: total for members, total in totals.items() for rank in members}
        return ways.get(receiver, 0)

    def _ring_for(self, rank: int, sender: RankGroup, position: int) -> frozenset[int] | None:
        """Another rank's part of the same all-reduce may have another ring id, so it is found by its turn."""
        own = self._ranks.group_of[rank]
        turn = self._turns(sender).index(position)
        turns = self._turns(own)
        at = turns[turn] if len(turns) == len(self._turns(sender)) else None
        op = sender.flow.ops[position] if at is None else own.flow.ops[at]
        return self._members(rank, operands.ring_of(op))

    def _turns(self, group: RankGroup) -> list[int]:
        parts = self._summaries[group].shares if group in self._summaries else ()
        return sorted({at for part in parts for at in part.reductions})

    def counts(self, receiver: RankGroup) -> Iterator[tuple[str, float, int, bool]]:
        """For each parameter: how often it counts, how often it should, and whether every slice of it is there."""
        shares: dict[str, list[tuple[RankGroup, Share]]] = {}
        for group, summary in self._summaries.items():
            for part in summary.shares:
                shares.setdefault(part.parameter, []).append((group, part))
        for parameter, held in shares.items():
            senders = [self._senders(group, part.reductions, receiver.rank) for group, part in held]
            if None in senders or any(part.factor is None for _, part in held):
                continue
            group, part = held[0]
            mesh = self._states[group].mesh
            sliced = tuple(axis for axis, place in enumerate(part.places) if place not in (REPLICATED, OWNED))
            spanned = {
                axis for at in part.reductions for axis in mesh.spans.get(operands.ring_of(group.flow.ops[at]), ())
            }
            total = sum((count or 0) * (share.factor or 0) for count, (_, share) in zip(senders, held))
            yield parameter, total, mesh.size_of(sliced), spanned.issuperset(sliced)


def read_early(summary: Summary) -> list[Share]:
    return [part for part in summary.shares if PARTIAL in part.places]
