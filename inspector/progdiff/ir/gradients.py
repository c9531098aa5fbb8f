"""The way each parameter's gradient takes from the backward pass to its update."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from progdiff.ir import operands
from progdiff.ir.flow import ENTRY, Flow, flow_of
from progdiff.ir.kinds import CARRIERS, MARKERS, REDUCTIONS, Kind
from progdiff.ir.lineage import lineage_of
from progdiff.ir.names import (
    Origin,
    base_name,
    before_cast,
    differentiated,
    has_origin,
    is_borrowed,
    is_gradient,
    snapshot_name,
)
from progdiff.ir.program import BACKWARD, LOSS, OPTIMIZE, Program, derived

#: Tracing stops here, so that a damaged program cannot make it run for ever.
MAX_STEPS_PER_ROUTE = 20_000
_PASSES_THROUGH = (
    CARRIERS | MARKERS | REDUCTIONS | {Kind.UNSCALE, Kind.LOSS_SCALE_UPDATE, Kind.CLIP, Kind.COMPRESS, Kind.COALESCE}
)


class Branch(NamedTuple):
    """One contribution to a gradient."""

    #: The op that produced it, or ENTRY if nothing in this step did.
    source: int
    #: The variable that the source wrote.
    name: str
    #: The ops it then passes, in execution order.
    steps: tuple[int, ...] = ()
    accumulator: str | None = None
    #: The step that adds it to the accumulator.
    accumulation: int | None = None


@dataclass(slots=True)
class Route:
    parameter: str
    update: int
    gradient: str
    branches: list[Branch] = field(default_factory=list)
    #: Every op between the sources and the update, in execution order.
    steps: list[int] = field(default_factory=list)
    #: Each form that the gradient takes on the way: the op that wrote it, and the variable.
    forms: list[tuple[int, str]] = field(default_factory=list)


class Gradients:
    def __init__(self, program: Program) -> None:
        self.flow = flow = flow_of(program)
        self._root = lineage_of(program).root
        self.routes: list[Route] = []
        for position in flow.of_kind(Kind.UPDATE):
            op = flow.ops[position]
            parameters = self._unpacked(operands.updated_parameters(op), position)
            for parameter, gradient in zip(parameters, self._unpacked(operands.update_gradients(op), position)):
                members = flow.members.get(parameter)
                for index, member in enumerate(members or (parameter,)):
                    self.routes.append(self._trace(member, position, gradient, index if members else None))
        self.updated = {route.parameter for route in self.routes}
        self.parameters = self.updated | {
            name for name, var in flow.vars.items() if var.parameter and name not in flow.members
        }

    def _unpacked(self, names: tuple[str, ...], before: int) -> list[str]:
        writer = self.flow.last_writer(names[0], before) if len(names) == 1 else ENTRY
        if writer != ENTRY and self.flow.ops[writer].kind is Kind.PACK:
            return self.flow.ops[writer].input_names
        return list(names)

    def _writer(self, name: str, before: int, member: int | None) -> tuple[int, str, int | None]:
        """The last op to write a tensor, directly or through a fused buffer; and the name that it wrote."""
        flow = self.flow
        if member is not None and member < len(flow.members.get(name, ())):
            name, member = flow.members[name][member], None
        writer = flow.last_writer(name, before)
        buffer = flow.buffer_of.get(name)
        if buffer is not None and (buffer_writer := flow.last_writer(buffer, before)) > writer:
            return buffer_writer, buffer, flow.members[buffer].index(name)
        return writer, name, member

    def _trace(self, parameter: str, update: int, gradient: str, member: int | None) -> Route:
        flow, route = self.flow, Route(parameter, update, gradient)
        pending: list[tuple[str, int, int | None, Branch]] = [(gradient, update, member, Branch(ENTRY, gradient))]
        for _ in range(MAX_STEPS_PER_ROUTE):
            if not pending:
                break
            name, before, member, branch = pending.pop()
            if name in (parameter, flow.buffer_of.get(parameter)) and branch.steps:
                continue  # weight decay
            writer, name, member = self._writer(name, before, member)
            if writer != ENTRY and flow.ops[writer].block and self._only_sometimes_replaces(writer, name, update):
                pending.append((name, writer, member, branch))
                continue
            route.forms.append((writer, name))
            step = None if writer == ENTRY else self._step_back(writer, name, member, branch)
            if step is None:
                route.branches.append(Branch(writer, name, *branch[2:]))
                continue
            inputs, member, branch = step
            branch = Branch(ENTRY, gradient, (writer, *branch.steps), *branch[3:])
            pending += [(earlier, writer, member, branch) for earlier in reversed(inputs)]
        else:
            route.branches = [Branch(ENTRY, gradient)]
        route.steps = sorted({step for branch in route.branches for step in branch.steps})
        return route

    def _only_sometimes_replaces(self, writer: int, name: str, update: int) -> bool:
        """Paddle 1.x zeroes gradients in a branch that runs after an overflow."""
        if self.flow.ops[writer].block == self.flow.ops[update].block:
            return False
        guards = self.flow.guards_of(writer)
        return guards != self.flow.guards_of(update)[: len(guards)] and name not in self.flow.ops[writer].input_names

    def _step_back(
        self, position: int, name: str, member: int | None, branch: Branch
    ) -> tuple[list[str], int | None, Branch] | None:
        """The inputs that the op makes `name` from, or None if the gradient starts here."""
        flow = self.flow
        op = flow.ops[position]
        kind, data = op.kind, operands.data_inputs(op)
        if kind is Kind.GRADIENT or operands.is_model_parallel(op):
            return None
        if kind is Kind.COALESCE:
            if not op.attrs.get("copy_data") or name not in operands.result(op, "members"):
                return None
            at = operands.result(op, "members").index(name)
            return list(data[at : at + 1]), member, branch
        if kind is Kind.COMPRESS:
            return list(data[:1]), member, branch
        if kind is Kind.UNPACK and name in op.output_names:
            return list(data[:1]), op.output_names.index(name), branch
        if kind is Kind.PACK and member is not None:
            return op.input_names[member : member + 1], None, branch
        if kind in _PASSES_THROUGH and (carried := operands.carried_input(op, name)) is not None:
            return [carried], member, branch
        if kind in (Kind.ADD, Kind.PACK):
            inputs = op.input_names
            if name in inputs and len(inputs) > 1 and self._outlives_the_step(name):
                inputs.remove(name)
                branch = branch._replace(accumulator=name, accumulation=position)
            return inputs, member, branch
        if kind is Kind.SCALE and data:
            if (op.role or 0) & BACKWARD and name not in data:
                return None  # the gradient of a forward scale
            return [data[0]], member, branch
        if kind in (Kind.MULTIPLY, Kind.DIVIDE) and data and (op.role or 0) & OPTIMIZE:
            return [data[0]], member, branch
        if data and kind not in (Kind.CONSTANT, Kind.FILL) and not (op.role or 0) & BACKWARD:
            return [data[0]], member, branch
        return None

    def _outlives_the_step(self, name: str) -> bool:
        return name in self.flow.persistent or not self.flow.persistent.isdisjoint(self.flow.members.get(name, ()))

    @cached_property
    def computed(self) -> dict[str, list[int]]:
        """For each parameter, here or on another shard, the backward ops that write its gradient."""
        flow, found = self.flow, dict[str, list[int]]()
        for position, parameter, _ in self._gradient_writes:
            found.setdefault(parameter, []).append(position)
        return {name: writers for name, writers in found.items() if name in flow.entry}

    @cached_property
    def owner(self) -> dict[str, str]:
        """The parameter that each variable written by the backward pass is the gradient of."""
        return {name: parameter for _, parameter, name in self._gradient_writes}

    @cached_property
    def _gradient_writes(self) -> list[tuple[int, str, str]]:
        flow = self.flow
        borrowed = {base_name(name) for name in flow.writers if is_borrowed(name)}
        # Old dumps and pipeline stages do not say which persistent variables are parameters.
        known = (
            self.parameters | borrowed | {name for name in flow.persistent if flow.entry.get(name) in flow.consumers}
        )
        return [
            (position, parameter, name)
            for position in flow.of_kind(Kind.GRADIENT, Kind.SPLIT_LAYER)
            for parameter, name in self._differentiated(position)
            if parameter in known
        ]

    def _differentiated(self, position: int) -> Iterator[tuple[str, str]]:
        """Pairs of a gradient op's forward input and the output that holds its gradient."""
        flow = self.flow
        for slot, value in zip(flow.write_slots[position], flow.writes[position]):
            name, forward_slot = flow.name[value], differentiated(slot)
            if is_gradient(name):
                yield before_cast(differentiated(name)), name
            elif flow.read_slots[position].count(forward_slot) == 1:
                read = flow.reads[position][flow.read_slots[position].index(forward_slot)]
                if flow.var(flow.name[read]).shape == flow.var(name).shape:
                    yield flow.name[self._root[read]], name

    @cached_property
    def carried(self) -> dict[int, list[str]]:
        """For each reduction of gradients, the parameters whose gradients it carries."""
        flow, found = self.flow, dict[int, list[str]]()
        for route in self.routes:
            for step in route.steps:
                if flow.ops[step].kind in REDUCTIONS:
                    found.setdefault(step, []).append(route.parameter)
        for position in flow.of_kind(*REDUCTIONS):
            op = flow.ops[position]
            if operands.is_model_parallel(op):
                continue
            # A shard also reduces gradients that only another rank applies.
            names = flow.with_members(operands.data_inputs(op))
            if len(names) == len(found.get(position, ())) == 1:
                continue
            roots = [flow.name[self._root[value]] for value in flow.reads[position]]
            owners = [self.owner.get(name) or self._accumulated_for(name) for name in (*names, *roots)]
            if any(owners) and set(found.get(position, ())).issubset(owners):
                found[position] = list(dict.fromkeys(filter(None, owners)))
        return found

    def _accumulated_for(self, name: str) -> str | None:
        base = base_name(name)
        return base if is_gradient(name) and base in self.computed else None

    @cached_property
    def accumulators(self) -> dict[str, Branch]:
        return {branch.accumulator: branch for route in self.routes for branch in route.branches if branch.accumulator}

    @cached_property
    def seed_steps(self) -> list[int]:
        """The op that fills the loss's gradient, then the ops that scale it."""
        flow = self.flow
        seeds = [at for at in flow.of_kind(Kind.CONSTANT, Kind.FILL) if flow.ops[at].role == BACKWARD | LOSS]
        if len(seeds) != 1:
            return []
        while scales := [at for at in flow.users(seeds[-1]) if flow.ops[at].kind is Kind.SCALE]:
            seeds.append(scales[0])
        return seeds

    @cached_property
    def loss_scaling(self) -> tuple[int, str] | None:
        """The op that multiplies the loss by AMP's loss scale, and the variable that holds the scale."""
        flow = self.flow
        for position in flow.of_kind(Kind.MULTIPLY):
            op, scale = flow.ops[position], operands.second_input(flow.ops[position]) or ""
            is_state = scale in flow.persistent and scale not in self.parameters and flow.var(scale).elements == 1
            if (
                is_state
                and op.phase == "forward"
                and (has_origin(scale, Origin.LOSS_SCALE) or (op.role == LOSS and scale in flow.writers))
            ):
                return position, scale
        return None

    def unscales(self, position: int) -> bool:
        op = self.flow.ops[position]
        scale = self.loss_scaling and self.loss_scaling[1]
        return op.kind is Kind.UNSCALE or (op.kind is Kind.DIVIDE and operands.second_input(op) == scale)


@derived
def gradients_of(program: Program) -> Gradients:
    return Gradients(program)


def steps_of_kind(flow: Flow, steps: tuple[int, ...] | list[int], *kinds: Kind) -> list[int]:
    return [step for step in steps if flow.ops[step].kind in kinds]


@derived
def averaging_blocks(program: Program) -> dict[int, set[str]]:
    """The blocks that average parameters over ranks, with the parameters that each one writes."""
    flow, gradients = flow_of(program), gradients_of(program)
    blocks: dict[int, set[str]] = {}
    for route in gradients.routes:
        for writer in flow.writers.get(route.parameter, ()):
            op = flow.ops[writer]
            from_snapshot = op.kind is Kind.SUBTRACT and snapshot_name(route.parameter) in op.input_names
            if writer > route.update and (op.kind is Kind.ALL_REDUCE or from_snapshot):
                blocks.setdefault(op.block, set()).add(route.parameter)
    return blocks
