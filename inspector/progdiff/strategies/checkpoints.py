"""Chooses recompute's checkpoints for a model that names none: the tensors between its repeated layers."""

from collections import Counter
from math import isqrt

from progdiff.ir.flow import ENTRY, Flow, flow_of
from progdiff.ir.program import Program


def _activations(flow: Flow, loss: str) -> list[int]:
    """The ops that lead to the loss and depend on both a batch and a parameter, in order."""
    from_batch = {
        value for name, value in flow.entry.items() if name not in flow.persistent or not flow.var(name).dtype
    }
    from_weight = {value for name, value in flow.entry.items() if name in flow.persistent and flow.var(name).dtype}
    for reads, writes in zip(flow.reads, flow.writes):
        for sources in (from_batch, from_weight):
            if not sources.isdisjoint(reads):
                sources.update(writes)
    needed = set(flow.writers.get(loss, ())[-1:])
    for position in reversed(range(len(flow.ops))):
        if position in needed:
            needed.update(flow.suppliers(position))
    both = from_batch & from_weight
    return [position for position in sorted(needed) if not both.isdisjoint(flow.writes[position])]


def _segments(flow: Flow, positions: list[int]) -> list[tuple[tuple[str, ...], str]]:
    """The runs of ops after which just one activation is still needed: the types in each, and that activation."""
    inside = set(positions)
    last_use = {value: at for at in positions for value in flow.reads[at] if flow.producer[value] in inside}
    live: set[int] = set()
    segments, types = [], []
    for position in positions:
        live = {value for value in (*live, *flow.writes[position]) if last_use.get(value, ENTRY) > position}
        types.append(flow.ops[position].type)
        if len(live) == 1 and len(flow.writers[name := flow.name[next(iter(live))]]) == 1:
            segments.append((tuple(types), name))
            types = []
    return segments


def choose_checkpoints(forward: Program, loss: str) -> list[str]:
    """Empty if no tensor carries the whole forward pass."""
    flow = flow_of(forward)
    segments = _segments(flow, _activations(flow, loss))
    counts = Counter(types for types, _ in segments)
    # The repeated run that covers most ops marks where each layer starts.
    layer = max(
        (types for types in counts if counts[types] > 1), key=lambda types: len(types) * counts[types], default=()
    )
    starts = [at for at, (types, _) in enumerate(segments) if types == layer]
    if not starts:
        stride = max(isqrt(len(segments)), 1)
        return [name for _, name in segments[stride - 1 :: stride]]
    starts.append(2 * starts[-1] - starts[-2])
    return [segments[at - 1][1] for at in starts if 0 < at <= len(segments)]
