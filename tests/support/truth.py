"""What a right diff is, worked out without the matcher."""

from collections import Counter

from progdiff.ir.names import base_name


def _identities(program):
    """Two builds of one model give an op's results the same names. Ops whose names repeat are left out."""
    ops = [op for op in program.live_ops() if op.output_names]
    keys = [(op.type, op.phase, *op.output_names) for op in ops]
    counts = Counter(keys)
    return {key: (op.block, op.index) for key, op in zip(keys, ops) if counts[key] == 1}


def pairs_by_name(a, b):
    """The model's ops and the updates, which no strategy numbers differently."""
    in_a, in_b = _identities(a), _identities(b)
    plain = (
        key
        for key in in_a
        if key in in_b and not base_name(key[2]).startswith(("tmp_", "_generated", "Fused", "concat", "memcpy", "seed"))
    )
    return {in_a[key]: in_b[key] for key in plain}


def wrongly_paired(program_diff, truth):
    found = {
        (op.block, op.index): {(other.block, other.index) for other in entry.b}
        for entry in program_diff.entries
        for op in entry.a
    }
    return [place for place, partner in truth.items() if partner not in found[place]]


def least_added_and_removed(program_diff):
    """What the counts of each op type allow, among the ops that are not fused or split."""
    single = [entry for entry in program_diff.entries if entry.status not in ("fused", "split")]
    in_a, in_b = (
        Counter(op.type for entry in single for op in entry.a),
        Counter(op.type for entry in single for op in entry.b),
    )
    return (in_b - in_a).total(), (in_a - in_b).total()
