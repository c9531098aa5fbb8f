"""How the batch and each parameter lie on an axis. Dumps do not say so; the collectives around a layer show it.

Each collective of a split layer is evidence by itself, so that a missing one does not hide the split.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from progdiff.ir import operands
from progdiff.ir.catalogue import Transfer
from progdiff.ir.flow import ENTRY, flow_of
from progdiff.ir.gradients import gradients_of
from progdiff.ir.kinds import COLLECTIVES, COMMUNICATION, MARKERS, Kind
from progdiff.ir.lineage import lineage_of
from progdiff.ir.program import Program, derived
from progdiff.ir.traffic import model_parallel_rings

_WEIGHTED = (Transfer.CONTRACTION, Transfer.LOOKUP)
_POOLS = {Transfer.MEAN, Transfer.SUM}
_OPENS_ON_A_WHOLE_BATCH = (Kind.SPLIT_INPUT, Kind.SPLIT_LAYER, Kind.SPLIT_LOSS, Kind.FUSED_COLLECTIVE)


@dataclass
class Use:
    """What one axis of the mesh is for."""

    has_own_batches: bool = True
    split: set[str] = field(default_factory=set)
    #: Split parameters that serve whichever samples an all-to-all brings.
    experts: set[str] = field(default_factory=set)
    #: False if samples do not come back from where an all-to-all takes them.
    is_routing_paired: bool = True


class _Forward:
    """The forward pass, as activations and the weights that meet them."""

    def __init__(self, main: Program) -> None:
        self.flow = flow = flow_of(main)
        self.gradients = gradients = gradients_of(main)
        names, root = gradients.parameters | gradients.computed.keys(), lineage_of(main).root
        #: The parameters behind each value that depends on no batch.
        self.weights = {value: {flow.name[origin]} for value, origin in enumerate(root) if flow.name[origin] in names}
        self.learned: set[int] = set()
        batch = {
            value for name, value in flow.entry.items() if name not in flow.persistent and value not in self.weights
        }
        self.positions = [at for at, op in enumerate(flow.ops) if op.phase == "forward" and op.kind not in MARKERS]
        for at in self.positions:
            reads, writes = flow.reads[at], [value for value in flow.writes[at] if value not in self.weights]
            behind = set[str]().union(*(self.weights.get(value, ()) for value in reads))
            is_given = flow.ops[at].kind is Kind.BROADCAST and not behind
            if flow.ops[at].kind in (Kind.FEED, Kind.RECV) or is_given or not batch.isdisjoint(reads):
                batch.update(writes)
                is_learned = behind or flow.ops[at].kind is Kind.RECV or not self.learned.isdisjoint(reads)
                self.learned.update(writes if is_learned and flow.ops[at].spec.transfer is not Transfer.SHAPE else ())
            elif behind:
                self.weights.update(dict.fromkeys(writes, behind))

    def met(self, position: int) -> set[str]:
        return set[str]().union(*(self.weights.get(value, ()) for value in self.flow.reads[position]))

    def is_weighted(self, position: int) -> bool:
        """Whether the op takes its input through a weight matrix."""
        return self.flow.ops[position].spec.transfer in _WEIGHTED and bool(self.met(position))

    def _matrices(self, position: int) -> set[str]:
        return {name for name in self.met(position) if len(self.flow.var(name).shape or (0, 0)) > 1}

    def spread(self, values: Iterable[int], whole: set[str]) -> set[str]:
        """The parameters around these activations, whose features are split: from the layer before to the one after."""
        flow, matches, pending = self.flow, set[str](), list(values)
        seen = set(pending)
        while pending:
            value, new = pending.pop(), []
            for at in (flow.producer[value], *flow.consumers.get(value, ())):
                op = flow.ops[at]
                if at == ENTRY or op.phase != "forward" or op.kind in COMMUNICATION or op.kind is Kind.SPLIT_INPUT:
                    continue
                is_producer = at == flow.producer[value]
                if self.is_weighted(at):
                    matches |= self.met(at) if is_producer else self._matrices(at)
                elif op.spec.transfer not in (Transfer.SHAPE, Transfer.SLICE if is_producer else None):
                    matches |= self.met(at)
                    size = flow.var(flow.name[value]).elements or 0
                    peers = [other for other in flow.reads[at] if (flow.var(flow.name[other]).elements or size) >= size]
                    new += [*flow.writes[at], *(peers if not self.met(at) & whole else ())]
            pending += [value for value in new if value in self.learned and value not in seen]
            seen.update(new)
        return matches

    def _back_to_weight(self, value: int) -> int | None:
        """The weighted op whose result reaches a value with no more than a bias or a change of shape."""
        at = self.flow.producer[value]
        while at != ENTRY and not self.is_weighted(at):
            op, inputs = self.flow.ops[at], [read for read in self.flow.reads[at] if read in self.learned]
            is_linear = op.spec.transfer in (Transfer.LINEAR, Transfer.RESHAPE, Transfer.ADDITIVE, Transfer.PRODUCT)
            if len(inputs) != 1 or not is_linear:
                return None
            at = self.flow.producer[inputs[0]]
        return None if at == ENTRY else at

    def before_sum(self, value: int, whole: set[str]) -> set[str]:
        """A sum over ranks completes a layer that is split by rows."""
        at = self._back_to_weight(value)
        if at is None:
            return set()
        return self._matrices(at) | self.spread((read for read in self.flow.reads[at] if read in self.learned), whole)

    def after_whole(self, value: int, whole: set[str]) -> set[str]:
        """Each rank takes a whole input through a layer that is split by columns."""
        matches: set[str] = set()
        for at in self.flow.consumers.get(value, ()):
            if self.is_weighted(at):
                matches |= self.spread(self.flow.writes[at], whole)
            elif self.flow.ops[at].spec.transfer in (Transfer.LINEAR, Transfer.RESHAPE) and self.flow.writes[at]:
                matches |= (
                    self.after_whole(self.flow.writes[at][0], whole) if self.flow.ops[at].phase == "forward" else set()
                )
        return matches

    def between(self, exchanges: list[int]) -> set[str]:
        """The parameters that samples meet after one all-to-all and before the next."""
        flow, away, matches = self.flow, set[int](), set[str]()
        for at in self.positions:
            is_away = not away.isdisjoint(flow.reads[at]) and flow.ops[at].spec.transfer is not Transfer.SHAPE
            matches |= self.met(at) if is_away else set()
            away.update(flow.writes[at] if is_away != (at in exchanges) else ())
        return matches

    def differentiated_by(self, value: int) -> set[str]:
        """The weights of the layers whose input has this gradient."""
        flow, at = self.flow, self.flow.producer[value]
        op = flow.ops[at]
        if at != ENTRY and op.kind is Kind.GRADIENT and op.spec.transfer is Transfer.CONTRACTION:
            return self._matrices(at)
        passes_on = at != ENTRY and op.phase == "backward" and op.kind in (Kind.ADD, Kind.CAST, Kind.PACK)
        return set[str]().union(*(self.differentiated_by(read) for read in flow.reads[at] if passes_on))


@derived
def _forward_of(main: Program) -> _Forward:
    return _Forward(main)


def exchanges_on(main: Program, rings: set[int]) -> list[int]:
    """The ops on these rings that move more than a number, and neither a weight nor its gradient."""
    flow, gradients, root = flow_of(main), gradients_of(main), lineage_of(main).root
    matches = []
    for at in flow.of_kind(Kind.SPLIT_INPUT, Kind.SPLIT_LAYER, *COLLECTIVES - {Kind.BROADCAST, Kind.BARRIER}):
        op, names = flow.ops[at], [flow.name[root[value]] for value in flow.reads[at]]
        is_on_ring = (
            operands.ring_of(op) in rings
            if op.kind is not Kind.SPLIT_LAYER
            else bool(rings & model_parallel_rings(main))
        )
        is_activation = names and names[0] not in gradients.computed and flow.var(names[0]).elements != 1
        is_activation = is_activation and "int" not in (flow.var(names[0]).dtype or "")  # not the experts' counts
        is_of_a_layer = op.phase in ("forward", "backward") and not operands.completes_transfer(op)
        # PIR gathers the losses of all samples, only to tell their mean's gradient how many there are.
        is_counted = op.kind is Kind.ALL_GATHER and {flow.ops[user].spec.transfer for user in flow.users(at)} <= _POOLS
        is_of_a_layer &= at not in gradients.carried and not (is_counted and op.phase == "backward")
        if is_on_ring and is_of_a_layer and (is_activation or op.kind in _OPENS_ON_A_WHOLE_BATCH):
            matches.append(at)
    return matches


def _gathers_features(main: Program, gather: int) -> bool:
    """PIR stacks the parts, cuts them apart, and joins them along the dimension that is meant."""
    flow = flow_of(main)
    joins = [join for cut in flow.users(gather) for join in flow.users(cut) if flow.writes[join]]
    if not main.traits.is_partitioned or not joins:
        return True
    part, whole = (flow.var(flow.name[value]) for value in (flow.reads[gather][0], flow.writes[joins[0]][0]))
    is_join = whole.shape and part.shape and len(whole.shape) == len(part.shape) and whole.shape[0] == part.shape[0]
    return not is_join or (whole.shape or ())[-1:] != (part.shape or ())[-1:]


def use_in(main: Program, exchanges: list[int], whole: set[str]) -> Use:
    forward, flow, use = _forward_of(main), flow_of(main), Use()
    ahead = [
        at
        for at in exchanges
        if flow.ops[at].phase == "forward"
        and (flow.ops[at].kind in _OPENS_ON_A_WHOLE_BATCH or not forward.learned.isdisjoint(flow.reads[at]))
    ]
    kinds = [flow.ops[at].kind for at in ahead]
    is_sequence_split = Kind.REDUCE_SCATTER in kinds or any(
        flow.ops[at].kind is Kind.SPLIT_INPUT and flow.ops[at].attrs.get("axis") == 0 for at in ahead
    )
    if kinds[:1] == [Kind.ALL_GATHER] and is_sequence_split:
        before = forward.positions[: forward.positions.index(ahead[0])]
        use.has_own_batches = not any(flow.ops[at].spec.transfer is Transfer.SLICE for at in before)
        if any(flow.ops[at].kind is Kind.RECV for at in before):  # an earlier stage may have sliced them
            use.has_own_batches &= kinds[-1] is Kind.REDUCE_SCATTER
    else:
        use.has_own_batches = kinds[:1] == [Kind.ALL_TO_ALL]
    for at in ahead:
        op = flow.ops[at]
        given = [value for value in flow.reads[at] if value in forward.learned][:1]
        root = lineage_of(main).root
        use.split |= {
            flow.name[root[value]] for value in flow.reads[at] if flow.name[value] in operands.split_weights(op)
        }
        if op.kind in (Kind.ALL_REDUCE, Kind.REDUCE_SCATTER):
            use.split |= forward.before_sum(given[0], whole)
        elif op.kind is Kind.SPLIT_INPUT and op.spec.on_last_dimension:
            use.split |= forward.spread(flow.writes[at] if op.attrs.get("axis") != 0 else (), whole)
        elif op.kind is Kind.SPLIT_INPUT or (
            op.kind is Kind.ALL_GATHER and is_sequence_split and not op.spec.on_last_dimension
        ):
            use.split |= forward.after_whole(flow.writes[at][0], whole)
        elif op.kind is Kind.SPLIT_LOSS or (op.kind is Kind.ALL_GATHER and _gathers_features(main, at)):
            use.split |= forward.spread(given, whole)
    behind = [at for at in exchanges if flow.ops[at].phase == "backward"]
    columns = set[str]().union(
        *(
            forward.differentiated_by(flow.reads[at][0])
            for at in behind
            if flow.ops[at].kind in (Kind.ALL_REDUCE, Kind.REDUCE_SCATTER) and flow.reads[at]
        )
    )
    for at in forward.positions if columns - use.split - whole else ():
        if forward.is_weighted(at) and forward.met(at) & (columns - whole):
            use.split |= forward.spread(flow.writes[at], whole)
    routing = [at for at in ahead if flow.ops[at].kind is Kind.ALL_TO_ALL]
    returning = sum(flow.ops[at].kind is Kind.ALL_TO_ALL for at in behind)
    use.is_routing_paired = len(routing) % 2 == 0 or returning > len(routing)
    if routing and use.is_routing_paired:
        met = forward.between(routing)
        has_matrix = any(len(flow.var(name).shape or ()) > 1 for name in met)
        use.experts = (met - whole or met) if has_matrix and len(routing) % 2 == 0 else met - whole if whole else set()
    use.split = (use.split - whole) | use.experts
    return use


def _rings_of_own_sums(main: Program) -> Iterator[int]:
    """Those on which a script completes a layer. One whose gradient is reduced too is a replica, and only logged."""
    forward, flow = _forward_of(main), flow_of(main)
    reduced = {
        (operands.ring_of(flow.ops[at]), name) for at, matches in forward.gradients.carried.items() for name in matches
    }
    for at in flow.of_kind(Kind.ALL_REDUCE):
        if flow.ops[at].phase == "forward" and flow.reads[at] and flow.reads[at][0] in forward.learned:
            ring, layer = operands.ring_of(flow.ops[at]), forward.before_sum(flow.reads[at][0], set())
            if layer and flow.users(at) and not any((ring, name) in reduced for name in layer):
                yield ring


def split_by_use(main: Program) -> set[str]:
    """The parameters that differ by design between the ranks that one program's collectives join."""
    flow = flow_of(main)
    rings = model_parallel_rings(main) | {operands.ring_of(flow.ops[at]) for at in flow.of_kind(Kind.ALL_TO_ALL)}
    rings |= set(_rings_of_own_sums(main)) if main.traits.is_recorded else set()
    return use_in(main, exchanges_on(main, rings), set()).split if rings else set()
