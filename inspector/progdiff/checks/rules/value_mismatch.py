"""Values that must be the same are computed alike: by replicas, in recomputation, and for a gradient op."""

from collections.abc import Iterator

from progdiff.analysis.ranks import RankGroup
from progdiff.checks.context import Context
from progdiff.checks.findings import ERROR
from progdiff.checks.measured import equals_one_card
from progdiff.checks.rule import Fault, Reports, Rule
from progdiff.ir.catalogue import Transfer
from progdiff.ir.flow import Flow
from progdiff.ir.kinds import CARRIERS, COMMUNICATION, CONTROL, MARKERS, Kind
from progdiff.ir.lineage import lineage_of
from progdiff.ir.names import base_name, before_recompute, differentiated, is_gradient, is_recomputed
from progdiff.ir.numbers import numbers_of, settings_of

RANKS_DIFFER = Fault(
    ERROR,
    "The replicas compute different things: {op} on rank {rank} has no like on rank {other}",
    "They train different models with one set of weights.",
    "Build the same model on every rank.",
)
RECOMPUTED = Fault(
    ERROR,
    "A recomputed {op} is not the one of the forward pass",
    "The backward pass differentiates other values than the loss came from.",
    "Make the copy the same op, with the same operands and attributes.",
)
READS_OTHER = Fault(
    ERROR,
    "{op} reads another value as {slot} than its forward op had",
    "Its gradients are those of another computation.",
    "Give the gradient op its forward op's operands and results.",
)
WRITES_OTHER = READS_OTHER._replace(what="{op} gives the gradient of its forward op's {slot} to another variable")
SET_OTHERWISE = READS_OTHER._replace(what="{op} has another {slot} than its forward op")
_COMPUTES_NOTHING = CARRIERS | COMMUNICATION | MARKERS | CONTROL | {Kind.COALESCE, Kind.DEPEND, Kind.SEED}


def _forward_positions(flow: Flow) -> Iterator[int]:
    return (at for at, op in enumerate(flow.ops) if op.phase == "forward" and not op.block)


def _check_recomputation(group: RankGroup) -> Reports:
    """Only the first op that goes wrong is named. Those that read its result follow from it."""
    flow, repeats = group.flow, lineage_of(group.main).original
    copies = [
        at for name, writers in flow.writers.items() if is_recomputed(name) for at in writers if at not in repeats
    ]
    if not (copies := [at for at in sorted(set(copies)) if flow.ops[at].kind not in _COMPUTES_NOTHING]):
        return
    numbers = numbers_of(group.main)
    known = {numbers[value] for at in _forward_positions(flow) for value in (*flow.reads[at], *flow.writes[at])}
    for at in copies:
        op, value = flow.ops[at], flow.writes[at][0]
        firsts = [first for first in flow.writers.get(before_recompute(flow.name[value]), ()) if first < at]
        if is_gradient(flow.name[value]) or not firsts or not known.issuperset(numbers[own] for own in flow.reads[at]):
            continue
        if not any(numbers[own] == numbers[value] for first in firsts for own in flow.writes[first]):
            yield RECOMPUTED.at(group.at(at, firsts[-1]), flow.name[value], op=op.type)


def _by_slot(values: list[int], slots: tuple[str, ...]) -> dict[str, list[int]]:
    by_slot: dict[str, list[int]] = {}
    for value, slot in zip(values, slots):
        by_slot.setdefault(slot, []).append(value)
    return by_slot


def _unlike_forward(group: RankGroup, gradient: int, forward: int) -> tuple[Fault, str] | None:
    flow, op, original = group.flow, group.flow.ops[gradient], group.flow.ops[forward]
    had = original.outputs | original.inputs
    for slot, names in op.inputs.items():
        if names and had.get(slot) and names != had[slot] and tuple(map(before_recompute, names)) != had[slot]:
            numbers = numbers_of(group.main)
            values = _by_slot(
                flow.writes[forward] + flow.reads[forward], flow.write_slots[forward] + flow.read_slots[forward]
            )
            read = _by_slot(flow.reads[gradient], flow.read_slots[gradient])[slot]
            are_named_alike = list(map(base_name, names)) == list(map(base_name, had[slot]))
            if not are_named_alike and not {numbers[value] for value in read} <= {
                numbers[value] for value in values[slot]
            }:
                return READS_OTHER, slot
    for slot, names in op.outputs.items():
        for name, operand in zip(names, original.inputs.get(differentiated(slot), ())):
            if is_gradient(name) and differentiated(name) != operand and base_name(name) != base_name(operand):
                return WRITES_OTHER, differentiated(slot)
    if op.attrs is not original.attrs and any(
        original.attrs.get(name, value) != value for name, value in op.attrs.items()
    ):
        own, expected = settings_of(op, flow), settings_of(original, flow)
        is_axis_alike = op.attrs.get("axis") == original.attrs.get("axis")
        for name in own.keys() & expected.keys() - ({"axis"} if is_axis_alike else set()):
            if own[name] != expected[name] and isinstance(own[name], (int, float)):
                return SET_OTHERWISE, name
    return None


def _check_gradient_ops(group: RankGroup) -> Reports:
    """A gradient op's forward op is the one that wrote what it is given the gradient of."""
    flow = group.flow
    for at in flow.of_kind(Kind.GRADIENT):
        op = flow.ops[at]
        given = (differentiated(name) for slot, names in op.inputs.items() if is_gradient(slot) for name in names)
        writers = (first for name in given for first in flow.writers.get(before_recompute(name), ()))
        forwards = [first for first in writers if flow.ops[first].spec is op.spec.forward and not op.block]
        faults = [_unlike_forward(group, at, forward) for forward in forwards]
        if faults and all(faults) and (fault := faults[0]):
            yield fault[0].at(group.at(at, forwards[0]), op=op.type, slot=fault[1])


def _weights_of(group: RankGroup) -> set[str]:
    names = (name for at in _forward_positions(group.flow) for name in group.flow.ops[at].input_names)
    return {base_name(name) for name in names} & set(group.gradients.computed)


def _check_replicas(first: RankGroup, group: RankGroup) -> Reports:
    """Each rank may take its own slice, and make constants of its own."""
    flow, numbers, known = group.flow, numbers_of(group.main), set(numbers_of(first.main))
    differentiated_names = {differentiated(name) for name in flow.writers if is_gradient(name)}
    for at in _forward_positions(flow):
        op, writes = flow.ops[at], flow.writes[at]
        may_differ = op.kind in _COMPUTES_NOTHING or op.spec.transfer is Transfer.SLICE or not flow.reads[at]
        if may_differ or differentiated_names.isdisjoint(op.output_names) or numbers[writes[0]] in known:
            continue
        if known.issuperset(numbers[value] for value in flow.reads[at]):
            yield RANKS_DIFFER.at(group.at(at), op=op.type, rank=group.rank, other=first.rank)
            return


def check(context: Context) -> Reports:
    groups = [group for group in context.groups if group.main.traits.has_stable_names]
    for group in groups:
        yield from _check_recomputation(group)
        yield from _check_gradient_ops(group)
    are_whole = [group for group in groups if not (group.is_stage or group.flow.of_kind(Kind.ALL_TO_ALL))]
    for group in are_whole[1:]:
        if group.main.cache is not are_whole[0].main.cache and _weights_of(group) == _weights_of(are_whole[0]):
            yield from _check_replicas(are_whole[0], group)


RULE = Rule("value-mismatch", check, is_refuted=equals_one_card)
