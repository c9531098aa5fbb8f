"""One group of ranks in the middle of its step."""

from dataclasses import dataclass, field
from functools import cached_property

from progdiff.checks.context import Context, RankGroup
from progdiff.checks.placement.mesh import mesh_of
from progdiff.checks.placement.uses import use_of
from progdiff.checks.placement.values import (
    BATCH,
    REPLICATED,
    SPLIT,
    Flaw,
    Places,
    Slip,
    Summary,
    Tensor,
    Term,
    Value,
    describe,
)
from progdiff.ir import operands
from progdiff.ir.flow import flow_of
from progdiff.ir.kinds import Kind
from progdiff.ir.names import base_name, is_borrowed
from progdiff.ir.program import Op, Program, derived
from progdiff.ir.schedule import initial_values


@dataclass
class Arrival:
    """What an update is given for one parameter."""

    parameter: str
    update: int
    #: Empty if it reads no gradient.
    terms: tuple[Term, ...]
    given: Value
    rate: Value | None


@dataclass
class Outcome:
    """All that the rules ask about a step."""

    arrivals: list[Arrival] = field(default_factory=list)
    #: By the op that takes the square root, or that acts on the flag.
    norms: dict[int, Summary] = field(default_factory=dict)
    flags: dict[int, Summary] = field(default_factory=dict)
    #: By the branch or loop.
    conditions: dict[int, Tensor] = field(default_factory=dict)
    #: The parameters that the step fills with each rank's own random numbers, and the op that does so.
    drawn_anew: dict[str, int] = field(default_factory=dict)
    #: The outputs of each op, by name.
    results: dict[int, dict[str, Value]] = field(default_factory=dict)


class Frame:
    def __init__(self, context: Context, group: RankGroup) -> None:
        self.context, self.group, self.flow = context, group, group.flow
        self.mesh = mesh_of(context, group)
        self.uses = [use_of(context, group, self.mesh, axis) for axis in range(len(self.mesh.axes))]
        self.whole: Places = (REPLICATED,) * len(self.uses)
        self.batch: Places = tuple(BATCH if use.has_own_batches else REPLICATED for use in self.uses)
        self.parameters = group.gradients.parameters | group.gradients.computed.keys()
        self.members = (flow_of(group.startup).members if group.startup and group.is_stage else {}) | self.flow.members
        self.updates = self.flow.of_kind(Kind.UPDATE)
        self.values: dict[str, Value] = {}
        #: State that the step before left different on each rank.
        self.carried: dict[str, Tensor] = {}
        self.outcome = Outcome()

    def flaw(self, slip: Slip, *positions: int, is_of_parameter: bool = False) -> Flaw:
        return Flaw(slip, self.group, tuple(at for at in dict.fromkeys(positions) if at >= 0), is_of_parameter)

    def places_of(self, parameter: str) -> Places:
        return tuple(SPLIT if parameter in use.split else REPLICATED for use in self.uses)

    def axes_of(self, op: Op) -> tuple[int, ...]:
        return self.mesh.spans.get(operands.ring_of(op), ())

    def parameter(self, name: str) -> Tensor:
        return Tensor(self.places_of(name), has_weights=True, parameter=name)

    @cached_property
    def _rates(self) -> set[str]:
        return {name for at in self.updates for name in operands.learning_rates(self.flow.ops[at])}

    def _initial(self, name: str) -> Value:
        if name in self.parameters or (is_borrowed(name) and base_name(name) in self.parameters):
            return self.parameter(base_name(name) if is_borrowed(name) else name)
        if name in self.carried:
            return self.carried[name]
        if name in self.flow.persistent or name in self._rates:
            is_fixed = self.group.startup is not None and name not in self.flow.writers
            start = initial_values(self.group.startup).get(name) if self.group.startup and is_fixed else None
            return Tensor(self.whole, constant=start)
        return Tensor(self.batch, has_data=True)

    def read(self, name: str) -> Value:
        if members := self.members.get(name):
            return [self.read(member) for member in members]
        found = self.values.get(name)
        if found is None:
            found = self.values[name] = self._initial(name)
        return found

    def write(self, name: str, value: Value) -> None:
        members = self.members.get(name)
        if not members:
            self.values[name] = value
            return
        for member, part in zip(members, value if isinstance(value, list) else [value] * len(members)):
            self.write(member, part)

    def placements(self, op: Op) -> dict[str, str]:
        results, axes = self.outcome.results.get(self.flow.position[op], {}), [axis.name for axis in self.mesh.axes]
        return {name: describe(value, axes) for name, value in results.items()} if axes else {}

    @cached_property
    def forward_scales(self) -> set[float | None]:
        flow = self.flow
        return {flow.scale_factor(at) for at in flow.of_kind(Kind.SCALE) if flow.ops[at].phase == "forward"}

    def axes_that_differ(self, position: int) -> list[int]:
        """The axes on which a peer's op has other attributes or constants, as a slice for each rank has."""

        def settings(group: RankGroup, position: int) -> object:
            flow = group.flow
            ops = [flow.ops[at] for at in (position, *flow.suppliers(position)) if at == position or not flow.reads[at]]
            return [(op.attrs.get("starts"), op.attrs.get("value"), op.attrs.get("index")) for op in ops]

        found = []
        for at, axis in enumerate(self.mesh.axes):
            peers = {self.context.group_of[rank] for rank in self.context.mains.keys() & axis.members} - {self.group}
            twins = ((peer, twin) for peer in peers if (twin := _twin(self.group, position, peer)) is not None)
            found += [at] * any(settings(*twin) != settings(self.group, position) for twin in twins)
        return found


@derived
def _by_line(program: Program) -> dict[object, list[int]]:
    found: dict[object, list[int]] = {}
    for position, op in enumerate(flow_of(program).ops):
        found.setdefault((op.type, op.callstack), []).append(position)
    return found


def _twin(group: RankGroup, position: int, peer: RankGroup) -> int | None:
    """The same op on another rank. An eager rank may run a few ops that its peers do not."""
    if group.main.dialect != "eager":
        return position if len(peer.flow.ops) == len(group.flow.ops) else None
    op = group.flow.ops[position]
    own, theirs = (_by_line(side.main).get((op.type, op.callstack), []) for side in (group, peer))
    return theirs[own.index(position)] if len(own) == len(theirs) else None


def flattened(values: list[Value]) -> list[Value]:
    if list not in map(type, values):
        return values
    return [found for value in values for found in (flattened(value) if isinstance(value, list) else [value])]
