"""Pairing many ops with one: all-reduces and updates, by the parameters that they serve."""

from progdiff.diff.fingerprint import Side
from progdiff.diff.pairing import Pairing


def hold_back(pairing: Pairing) -> None:
    """Keep ops from the one-to-one matchers wherever either side fuses their family."""
    sides = ((pairing.a, pairing.held_a), (pairing.b, pairing.held_b))
    fused = {side.family[at] for side, _ in sides for at, served in side.payloads.items() if len(served) > 1}
    for side, held in sides:
        held.update(at for at in side.payloads if side.family[at] in fused)


def _serving(side: Side, positions: set[int], names: dict[str, str] | None) -> dict[tuple[str, str, int], int]:
    """The op that is the n-th of its family to serve each parameter, under B's name for the parameter."""
    found: dict[tuple[str, str, int], int] = {}
    for position in sorted(positions):
        for parameter in side.payloads[position]:
            name = parameter if names is None else names.get(parameter)
            turn = 0
            while (side.family[position], name, turn) in found:
                turn += 1
            if name is not None:
                found[side.family[position], name, turn] = position
    return found


def match_by_payload(pairing: Pairing) -> None:
    in_a, in_b = _serving(pairing.a, pairing.held_a, pairing.names()), _serving(pairing.b, pairing.held_b, None)
    partners_of_a: dict[int, list[int]] = {}
    partners_of_b: dict[int, list[int]] = {}
    for key in in_a.keys() & in_b.keys():
        partners_of_a.setdefault(in_a[key], []).append(in_b[key])
        partners_of_b.setdefault(in_b[key], []).append(in_a[key])
    pairing.held_a, pairing.held_b = set(), set()
    done: set[int] = set()
    for start in sorted(partners_of_a):
        if start in done:
            continue
        group_a, group_b, pending = {start}, set[int](), [start]
        while pending:
            for partner in set(partners_of_a[pending.pop()]) - group_b:
                group_b.add(partner)
                pending += set(partners_of_b[partner]) - group_a
                group_a.update(partners_of_b[partner])
        done |= group_a
        if len(group_a) == len(group_b):
            _pair_by_overlap(pairing, group_a, group_b, partners_of_a)
        else:
            pairing.groups.append((sorted(group_a), sorted(group_b)))
            pairing.held_a |= group_a
            pairing.held_b |= group_b


def _pair_by_overlap(pairing: Pairing, group_a: set[int], group_b: set[int], partners: dict[int, list[int]]) -> None:
    left = sorted(group_b)
    for in_a in sorted(group_a):
        best = max(left, key=partners[in_a].count)
        left.remove(best)
        pairing.link(in_a, best, "payload")
