"""How strongly the evidence so far says that two ops are the same op."""

from typing import NamedTuple

from progdiff.diff.fingerprint import Side
from progdiff.diff.pairing import UNPAIRED, Pairing, aligned
from progdiff.ir.flow import ENTRY
from progdiff.ir.kinds import Kind

SHARED_TENSOR, SHARED_STATE, DIFFERENT_TENSOR = 4, 6, 3
#: A tensor with more users of one family than this, like a learning rate, says little about any of them.
COMMON_TENSOR_USERS = 6
_READS_WEIGHED = 64


class Similarity(NamedTuple):
    score: int
    #: The weight of shared tensors less that of differing ones.
    dataflow: int


def _is_foreign(side: Side, position: int, other: Side) -> bool:
    """Whether the op belongs to a strategy that the other program does not have."""
    claims = side.marks.claims.get(position)
    # Any program may read its data the way that a pipeline must.
    return (
        claims is not None
        and side.flow.ops[position].kind is not Kind.FEED
        and next(iter(claims)) not in other.marks.strategies
    )


def may_pair(pairing: Pairing, in_a: int, in_b: int) -> bool:
    a, b = pairing.a, pairing.b
    if a.family[in_a] != b.family[in_b]:
        return False
    if a.program.name != "startup" and (_is_foreign(a, in_a, b) or _is_foreign(b, in_b, a)):
        return False
    if a.flow.ops[in_a].kind in (Kind.UPDATE, Kind.DECLARE) or a.program.name == "startup":
        return not _touch_different_state(pairing, in_a, in_b)
    return True


def _touch_different_state(pairing: Pairing, in_a: int, in_b: int) -> bool:
    """Updating or initialising one variable is never a changed form of doing so to another."""
    a, b = pairing.a, pairing.b
    if a.flow.ops[in_a].kind is Kind.SYNC_COMM:
        return False
    if a.program.name == "startup" and bool(a.anchors[in_a]) != bool(b.anchors[in_b]):
        return True
    for value_a, value_b in aligned(a.anchor_slots[in_a], a.anchors[in_a], b.anchor_slots[in_b], b.anchors[in_b]):
        name_a, name_b = a.flow.name[value_a], b.flow.name[value_b]
        if a.flow.ops[in_a].kind is Kind.UPDATE and name_a not in a.parameters:
            continue
        if pairing.value_in_b[value_a] == value_b or not a.flow.var(name_a).dtype:
            continue
        if name_a in a.flow.persistent and name_b in b.flow.persistent:
            is_taken = pairing.value_in_b[value_a] != UNPAIRED or pairing.value_in_a[value_b] != UNPAIRED
            if is_taken or a.names_are_settled or a.flow.var(name_a).shape != b.flow.var(name_b).shape:
                return True
    return False


def similarity(pairing: Pairing, in_a: int, in_b: int) -> Similarity:
    a, b = pairing.a, pairing.b
    flow_a, flow_b, to_b = a.flow, b.flow, pairing.value_in_b
    op_a, op_b = flow_a.ops[in_a], flow_b.ops[in_b]
    dataflow = 0
    if pairing.has_unordered_list(in_a):
        dataflow = SHARED_TENSOR * min(3, len({to_b[value] for value in a.anchors[in_a]} & set(b.anchors[in_b])))
    else:
        for value_a, value_b in aligned(a.anchor_slots[in_a], a.anchors[in_a], b.anchor_slots[in_b], b.anchors[in_b]):
            if to_b[value_a] == value_b:
                is_common = len(a.anchored(a.family[in_a])[value_a]) > COMMON_TENSOR_USERS
                dataflow += 1 if is_common else SHARED_STATE if flow_a.producer[value_a] == ENTRY else SHARED_TENSOR
            elif to_b[value_a] != UNPAIRED and pairing.value_in_a[value_b] != UNPAIRED:
                dataflow -= DIFFERENT_TENSOR
    score = dataflow + 2 * (a.settings[in_a] == b.settings[in_b]) + 2 * (op_a.phase == op_b.phase)
    score += sum(to_b[read_a] == read_b for read_a, read_b in zip(flow_a.reads[in_a][:4], flow_b.reads[in_b]))
    guards_a, guards_b = flow_a.guards_of(in_a), flow_b.guards_of(in_b)
    score += len(guards_a) == len(guards_b) and (not guards_a or pairing.op_in_b[guards_a[-1]] == guards_b[-1])
    if flow_a.writes[in_a] and flow_b.writes[in_b]:
        written_a, written_b = flow_a.name[flow_a.writes[in_a][-1]], flow_b.name[flow_b.writes[in_b][-1]]
        score += flow_a.var(written_a).shape == flow_b.var(written_b).shape
        written = flow_b.writes[in_b]
        for user in flow_a.users(in_a, COMMON_TENSOR_USERS):
            partner = pairing.op_in_b[user]
            if partner != UNPAIRED and any(value in written for value in flow_b.reads[partner][:_READS_WEIGHED]):
                score += 3
                break
    return Similarity(score, dataflow)
