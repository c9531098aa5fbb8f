"""Stage 2: pair the ops of two programs, exact matchers before approximate ones.

Matching starts from the inputs and parameters and follows the dataflow. A (the smaller program) drives.
"""

from bisect import bisect_left
from itertools import islice

from progdiff.diff.fingerprint import Side
from progdiff.diff.groups import hold_back, match_by_payload
from progdiff.diff.pairing import UNPAIRED, Pairing, aligned
from progdiff.diff.similarity import may_pair, similarity
from progdiff.ir.flow import ENTRY
from progdiff.ir.kinds import Kind

#: How many candidates are weighed for one op. It keeps matching linear when a tensor has thousands of users.
MAX_CANDIDATES = 12


def match(a: Side, b: Side, names: dict[str, str]) -> Pairing:
    """Pair ops, given B's names for some of A's variables. Swapping the sides mirrors the result."""
    if _size_key(b) < _size_key(a):
        return match(b, a, {name_b: name_a for name_a, name_b in names.items()}).mirrored()
    pairing = Pairing(a, b)
    pairing.bind_names(names)
    hold_back(pairing)
    matcher = _Matcher(pairing)
    matcher.follow_dataflow()
    matcher.follow_consumers()
    matcher.fill_gaps(needs_equal_settings=True)
    match_by_payload(pairing)
    matcher.follow_dataflow()
    matcher.follow_consumers()
    matcher.fill_gaps(needs_equal_settings=True)
    matcher.fill_gaps(needs_equal_settings=False)
    return pairing


def _size_key(side: Side) -> tuple[int, list[str], list[str]]:
    return len(side.family), side.family, side.flow.name


def _first_free(positions: list[int], partners: list[int], held: set[int]) -> list[int]:
    """It drops the paired ones that it passes, so that no later search meets them."""
    found: list[int] = []
    kept, passed = [], 0
    for position in positions:
        passed += 1
        if partners[position] == UNPAIRED:
            kept.append(position)
            found += [position] * (position not in held)
            if len(found) == MAX_CANDIDATES:
                break
    positions[:passed] = kept
    return found


class _Matcher:
    def __init__(self, pairing: Pairing) -> None:
        self.pairing, self.a, self.b = pairing, pairing.a, pairing.b
        b = self.b
        self._unpaired_users: dict[int, list[int]] = {}
        self.exact: dict[tuple[object, ...], list[int]] = {}
        for position, (op, family, settings, anchors) in enumerate(zip(b.flow.ops, b.family, b.settings, b.anchors)):
            self.exact.setdefault((family, settings, op.role, *anchors), []).append(position)

    def _free_in_a(self) -> list[int]:
        held = self.pairing.held_a
        return [at for at, partner in enumerate(self.pairing.op_in_b) if partner == UNPAIRED and at not in held]

    def follow_dataflow(self) -> None:
        for position in self._free_in_a():
            if self.a.anchors[position] and not self._match_exactly(position):
                self._match_by_shared_tensors(position)

    def _match_exactly(self, in_a: int) -> bool:
        a, pairing = self.a, self.pairing
        to_b = pairing.value_in_b
        key = (a.family[in_a], a.settings[in_a], a.flow.ops[in_a].role, *[to_b[value] for value in a.anchors[in_a]])
        twins = self.exact.get(key)
        if not twins:
            return False
        if len(twins) == 1:
            best = twins[0] if pairing.is_free_b(twins[0]) else None
        else:
            free = _first_free(twins, pairing.op_in_a, pairing.held_b)
            # Of ops that overwrite their operand, only one can read the same version of it.
            reads = [to_b[value] for value in a.flow.reads[in_a]] if a.flow.works_in_place(in_a) else None
            best = self._best(in_a, [in_b for in_b in free if self.b.flow.reads[in_b] == reads] or free)
        if best is not None:
            pairing.link(in_a, best, "exact", learn=False)
        return best is not None

    def _best(self, in_a: int, candidates: list[int]) -> int | None:
        """The most similar candidate; among equals, one whose results go the same way, else the earliest."""
        if len(candidates) < 2:
            return candidates[0] if candidates else None
        scores = [similarity(self.pairing, in_a, in_b).score for in_b in candidates]
        highest = max(scores)
        equals = [in_b for in_b, score in zip(candidates, scores) if score == highest]
        if len(equals) == 1:
            return equals[0]
        outlook = self.a.outlook(in_a)
        return next((in_b for in_b in equals if self.b.outlook(in_b) == outlook), equals[0])

    def _neighbours(self, side: Side, position: int) -> list[int]:
        """The free ops on the other side that use a tensor which this op uses."""
        pairing = self.pairing
        if side is self.a:
            other, across, partners, held = self.b, pairing.value_in_b, pairing.op_in_a, pairing.held_b
        else:
            other, across, partners, held = self.a, pairing.value_in_a, pairing.op_in_b, pairing.held_a
        anchored = other.anchored(side.family[position])
        lists = (anchored.get(across[value]) for value in side.anchors[position][:32])
        found: set[int] = set()
        for users in sorted(filter(None, lists), key=len):
            if found and len(users) > MAX_CANDIDATES:
                break
            if id(users) not in self._unpaired_users:
                self._unpaired_users[id(users)] = users.copy()
            found.update(_first_free(self._unpaired_users[id(users)], partners, held))
        return sorted(found)

    def _match_by_shared_tensors(self, in_a: int) -> bool:
        pairing = self.pairing
        best = self._best(in_a, [in_b for in_b in self._neighbours(self.a, in_a) if may_pair(pairing, in_a, in_b)])
        if best is None:
            return False
        found = similarity(pairing, in_a, best)
        if found.dataflow <= 0:
            return False
        for rival in self._neighbours(self.b, best):
            if (
                rival != in_a
                and may_pair(pairing, rival, best)
                and similarity(pairing, rival, best).score > found.score
            ):
                return False
        pairing.link(in_a, best, "shared tensors")
        return True

    def follow_consumers(self) -> None:
        """Pair ops that feed the same input of a pair, which reaches constants and ops after a rewrite."""
        pairing, flow_a, flow_b = self.pairing, self.a.flow, self.b.flow
        for in_a in reversed(self._free_in_a()):
            for user_a in flow_a.users(in_a):
                user_b = pairing.op_in_b[user_a]
                if user_b == UNPAIRED or not pairing.is_free_a(in_a):
                    continue
                places = aligned(
                    flow_a.read_slots[user_a], flow_a.reads[user_a], flow_b.read_slots[user_b], flow_b.reads[user_b]
                )
                values = [value_b for value_a, value_b in places if flow_a.producer[value_a] == in_a]
                if pairing.has_unordered_list(user_a):
                    values = flow_b.reads[user_b]
                suppliers = (flow_b.producer[source] for value in values for source in (value, self.b.root[value]))
                free = (in_b for in_b in suppliers if in_b != ENTRY and pairing.is_free_b(in_b))
                candidates = [in_b for in_b in islice(free, MAX_CANDIDATES) if may_pair(pairing, in_a, in_b)]
                if (best := self._best(in_a, candidates)) is not None:
                    pairing.link(in_a, best, "consumers")

    def fill_gaps(self, needs_equal_settings: bool) -> None:
        """Pair what dataflow cannot reach, by where it stands among the pairs around it."""
        a, b, pairing = self.a, self.b, self.pairing
        free_in_a = set(self._free_in_a())
        if not free_in_a:
            return
        free: dict[tuple[str, int], list[int]] = {}
        for in_b in filter(pairing.is_free_b, range(len(b.family))):
            free.setdefault((b.family[in_b], b.settings[in_b] * needs_equal_settings), []).append(in_b)
        expected = 0
        for in_a in range(max(free_in_a) + 1):
            if in_a in free_in_a and not (
                a.anchors[in_a] and (self._match_exactly(in_a) or self._match_by_shared_tensors(in_a))
            ):
                self._match_nearby(
                    in_a, free.get((a.family[in_a], a.settings[in_a] * needs_equal_settings), []), expected
                )
            if pairing.op_in_b[in_a] != UNPAIRED and a.flow.ops[in_a].kind is not Kind.DECLARE:
                expected = pairing.op_in_b[in_a] + 1

    def _match_nearby(self, in_a: int, pool: list[int], expected: int) -> None:
        pairing, start = self.pairing, bisect_left(pool, expected)
        while start < len(pool) and not pairing.is_free_b(pool[start]):
            del pool[start]
        # Ops that follow the last pair come first, so that equals keep their order.
        nearby = pool[start : start + MAX_CANDIDATES] + pool[max(0, start - MAX_CANDIDATES) : start][::-1]
        candidates = [in_b for in_b in nearby if pairing.is_free_b(in_b) and may_pair(pairing, in_a, in_b)]
        if (best := self._best(in_a, candidates)) is not None:
            pairing.link(in_a, best, "position")
            del pool[bisect_left(pool, best)]
