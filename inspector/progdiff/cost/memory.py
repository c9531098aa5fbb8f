"""Which tensors are alive at each op of a step."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from progdiff.ir import operands
from progdiff.ir.catalogue import Transfer
from progdiff.ir.flow import ENTRY, flow_of
from progdiff.ir.gradients import gradients_of
from progdiff.ir.inventory import state_kinds
from progdiff.ir.kinds import MARKERS, Kind
from progdiff.ir.lineage import lineage_of
from progdiff.ir.names import gradient_name, is_gradient
from progdiff.ir.program import Program, dtype_bytes

PARTS = PARAMETERS, OPTIMIZER_STATE, GRADIENTS, ACTIVATIONS = (
    "parameters",
    "optimizer state",
    "gradients",
    "activations",
)
_PART_OF_STATE = {"parameters": PARAMETERS, "accumulators": GRADIENTS}
#: The gradients of these need no more of the forward operands than their shapes.
_LINEAR = frozenset({Transfer.ADDITIVE, Transfer.RESHAPE, Transfer.SLICE, Transfer.SUM, Transfer.MEAN, Transfer.LINEAR})


@dataclass(slots=True)
class Allocation:
    """One stretch of memory, from the op at `start` to that at `end`."""

    #: The value that it was made for.
    value: int
    bytes: int
    start: int
    end: int
    #: How many micro-batches hold one at a time.
    copies: int = 1


class Memory:
    def __init__(self, program: Program, counts: list[int | None], in_flight: int) -> None:
        self._program, self._flow, self._traits = program, flow_of(program), program.traits
        dtypes = [var.dtype for var in self._flow.declarations()]
        widths = {dtype: dtype_bytes(dtype) or 0 for dtype in set(dtypes)}
        #: By value.
        self._bytes = [(count or 0) * widths[dtype] for count, dtype in zip(counts, dtypes)]
        self._last = max(len(self._flow.ops) - 1, 0)
        self.allocations: list[Allocation] = []
        self._allocate(self._last_reads())
        if self._traits.is_recorded:
            self._add_what_a_trace_hides()
        self._add_micro_batches(in_flight)

    @cached_property
    def _reads(self) -> list[list[int]]:
        """The values that each op really reads.

        Under recompute with `use_reentrant=False`, a gradient op belongs to the first forward pass, and a trace lists
        that pass's values. Those were dropped, and Paddle hands it the recomputed ones.
        """
        flow, lineage = self._flow, lineage_of(self._program)
        reads = [list(values) for values in flow.reads]
        if not (self._traits.is_recorded and lineage.original):
            return reads
        recomputed: dict[tuple[int, str, int], int] = {}
        for position, op in enumerate(flow.ops):
            if op.spec.forward:
                for at, value in enumerate(reads[position]):
                    maker = flow.producer[value]
                    if maker != ENTRY and flow.ops[maker].phase == "forward":
                        identity = lineage.root[value], flow.ops[maker].type, self._bytes[value]
                        reads[position][at] = recomputed.get(identity, value)
            elif op.phase == "backward":
                for value in flow.writes[position]:
                    recomputed[lineage.root[value], op.type, self._bytes[value]] = value
        return reads

    def _last_reads(self) -> list[int]:
        flow, copies = self._flow, lineage_of(self._program).original
        last, is_recorded, makers = flow.producer.copy(), self._traits.is_recorded, dict[tuple[str, int], int]()
        for position, op in enumerate(flow.ops):
            forward = op.spec.forward
            if op.spec.transfer is Transfer.SHAPE and not op.is_in_place:
                continue
            needs_shapes_only = forward and forward.transfer in _LINEAR
            reads = self._reads[position]
            for value, listed in zip(reads, flow.reads[position]):
                if needs_shapes_only:
                    maker = flow.producer[listed]
                    is_forward = maker == ENTRY or maker in copies or flow.ops[maker].phase == "forward"
                    if is_forward and "float" in (flow.var(flow.name[value]).dtype or ""):
                        continue
                if not (is_recorded and forward and forward.gradient_needs_result and value != reads[-1]):
                    last[value] = position
            if is_recorded and forward and forward.gradient_needs_result:
                # A trace lists a gradient op's forward operands, though this one keeps the result instead.
                made_at = makers.get((forward.name, reads[0]))
                for value in flow.writes[made_at][:1] if made_at is not None else ():
                    last[value] = position
            elif is_recorded and op.spec.gradient_needs_result and reads:
                makers[op.spec.name, reads[0]] = position
        return last

    def _host(self, position: int, value: int, holders: list[Allocation | None]) -> Allocation | None:
        """The memory of an operand that the result shares or takes over."""
        flow, op = self._flow, self._flow.ops[position]
        spec, reads = op.spec.forward or op.spec, flow.reads[position]
        if not reads or value not in flow.writes[position][:2]:
            return None
        is_view = spec.keeps_elements and spec.only_moves_values and self._traits.has_views
        if (op.kind is Kind.DEPEND or is_view) and value == flow.writes[position][0]:
            return holders[reads[-1 if op.spec.forward else 0]]
        if not self._traits.reuses_memory or not (
            spec.gradient_may_overwrite if op.spec.forward else spec.may_overwrite
        ):
            return None
        for read in reads:
            host, name = holders[read], flow.name[read]
            if not host or host.end != position or host.start == ENTRY or host.bytes != self._bytes[value]:
                continue
            if op.spec.forward:
                # The gradient of a loss takes the place of the probabilities.
                is_offered = is_gradient(name) or spec.transfer is Transfer.NORMALISATION
                is_offered |= read == reads[-1] and not self._traits.has_stable_names
            else:
                is_offered = name in operands.data_inputs(op)[:1]
            if is_offered:
                return host
        return None

    def _allocate(self, last_reads: list[int]) -> None:
        flow, is_eager = self._flow, self._traits.is_recorded
        # An eager parameter keeps its gradient's memory from step to step.
        lasting = flow.persistent | {gradient_name(name) for name in flow.persistent if is_eager}
        holders: list[Allocation | None] = [None] * len(flow.name)
        by_name: dict[str, Allocation] = {}
        hollow = {name for op in flow.ops if len(op.outputs) > 1 for name in operands.result(op, "hollow")}
        packing = set(flow.of_kind(Kind.PACK, Kind.UNPACK))
        for value, (name, position) in enumerate(zip(flow.name, flow.producer)):
            if name in hollow or position in packing:
                continue
            is_lasting = name in lasting or position == ENTRY
            key = name if flow.buffer_of.get(name) in self._buckets else flow.buffer_of.get(name, name)
            holder = by_name.get(key)
            if holder is None and not is_lasting and key not in flow.members:
                holder = self._host(position, value, holders)
            if holder is None:
                holder = Allocation(value, self._bytes[value], ENTRY if is_lasting else position, position)
                if key in flow.members:
                    # Fleet declares its buffers with no shape, which reads as one value.
                    members = sum(flow.var(part).bytes or 0 for part in flow.members[key])
                    holder.bytes = max(flow.var(key).bytes or 0, members)
                self.allocations.append(holder)
            holders[value] = by_name[key] = holder
            if is_lasting:
                holder.end = self._last
            elif holder.end < last_reads[value]:
                holder.end = last_reads[value]
        for position in reversed(flow.of_kind(Kind.PACK, Kind.UNPACK, *MARKERS)):
            # A vector of tensors keeps its members alive.
            end = max((last_reads[value] for value in flow.writes[position]), default=position)
            for value in flow.reads[position]:
                last_reads[value] = max(last_reads[value], end)
                if holder := holders[value]:
                    holder.end = max(holder.end, end)

    @cached_property
    def _buckets(self) -> dict[str, int]:
        """The buffers that DataParallel copies gradients into, each with the op that stands for the copy."""
        flow = self._flow
        copies = [
            at for at in flow.of_kind(Kind.COALESCE) if self._traits.is_recorded and flow.ops[at].attrs.get("copy_data")
        ]
        return {name: at for at in copies for name in operands.result(flow.ops[at], "buffer")}

    def _add_what_a_trace_hides(self) -> None:
        """A bucket lives from its last gradient to the end of the pass, and a dropout's mask until its gradient op."""
        flow = self._flow
        for allocation in self.allocations:
            if (copy := self._buckets.get(name := flow.name[allocation.value])) is not None:
                allocation.start = max(max(flow.last_writer(member, copy), 0) for member in flow.members[name])
                allocation.end = min(max(self._buckets.values()) + 1, self._last)
        for position in flow.of_kind(Kind.DROPOUT):
            given, result = flow.reads[position][0], flow.writes[position][0]
            users = [at for at in flow.consumers[given] if flow.ops[at].spec.forward == flow.ops[position].spec]
            if users and operands.draws_random_numbers(flow.ops[position]):
                self.allocations.append(
                    Allocation(result, flow.var(flow.name[result]).elements or 0, position, users[0])
                )

    def _add_micro_batches(self, in_flight: int) -> None:
        """What the forward pass leaves for the backward pass is there once for each micro-batch under way."""
        ops = self._flow.ops
        for found in self.allocations if in_flight > 1 else ():
            if found.start != ENTRY and ops[found.start].phase == "forward" and ops[found.end].phase == "backward":
                found.copies = in_flight

    @cached_property
    def curve(self) -> list[int]:
        """The live bytes while each op runs."""
        changes = [0] * (self._last + 2)
        for found in self.allocations:
            changes[max(found.start, 0)] += found.bytes
            changes[found.end + 1] -= found.bytes
            changes[0] += found.bytes * (found.copies - 1)
        return list(accumulate(changes[:-1]))

    @cached_property
    def peak_position(self) -> int:
        return self.curve.index(max(self.curve))

    @cached_property
    def at_peak(self) -> list[tuple[Allocation, int]]:
        """What is alive then, with the bytes that each takes. The largest come first."""
        peak = self.peak_position
        sizes = ((found, found.copies - (not found.start <= peak <= found.end)) for found in self.allocations)
        return sorted(((found, found.bytes * n) for found, n in sizes if n and found.bytes), key=lambda pair: -pair[1])

    def part_of(self, allocation: Allocation) -> str:
        flow, name = self._flow, self._flow.name[allocation.value]
        if name in self._parts_of_state:
            return self._parts_of_state[name]
        root = flow.name[lineage_of(self._program).root[allocation.value]]
        if root in gradients_of(self._program).parameters or root in self._gradients[1]:
            return PARAMETERS
        return GRADIENTS if name in self._gradients[0] or name in flow.buffer_of else ACTIVATIONS

    @cached_property
    def _parts_of_state(self) -> dict[str, str]:
        rest = OPTIMIZER_STATE if gradients_of(self._program).routes else PARAMETERS
        return {name: _PART_OF_STATE.get(kind, rest) for name, kind in state_kinds(self._program).items()}

    @cached_property
    def _gradients(self) -> tuple[set[str], set[str]]:
        """The variables that hold a parameter's gradient, and the parameters that this rank only borrows."""
        gradients = gradients_of(self._program)
        forms = {name for route in gradients.routes for _, name in route.forms}
        has_all = len(gradients.updated) == len(gradients.parameters) and not self._flow.of_kind(Kind.BROADCAST)
        return (forms, set()) if has_all and forms else (forms | gradients.owner.keys(), set(gradients.computed))

    def parts_of_peak(self) -> dict[str, int]:
        parts = dict.fromkeys(PARTS, 0)
        for found, size in self.at_peak:
            parts[self.part_of(found)] += size
        return parts
