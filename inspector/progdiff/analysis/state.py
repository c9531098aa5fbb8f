"""One group of ranks in the middle of a program."""

from dataclasses import dataclass
from functools import cached_property

from progdiff.analysis.assume.layout import Layout
from progdiff.analysis.domain import (
    BATCH,
    REPLICATED,
    SPLIT,
    Misuse,
    Placement,
    Places,
    Summary,
    Tensor,
    Term,
    Value,
    Violation,
    describe,
)
from progdiff.analysis.ranks import RankGroup, Ranks
from progdiff.ir import operands
from progdiff.ir.flow import flow_of
from progdiff.ir.kinds import Kind
from progdiff.ir.names import base_name, is_borrowed
from progdiff.ir.program import Op, Program, derived

#: The attributes by which a rank's op can be told to do something else than its peers'.
_SETTINGS = ("starts", "value", "str_value", "index", "seed", "scale")


@dataclass
class Update:
    """What an optimizer's op is given for one parameter."""

    parameter: str
    position: int
    #: The variable that it reads as the gradient, and what that holds.
    gradient: str
    given: Value
    #: Empty if that is no gradient.
    terms: tuple[Term, ...]
    rate: Value | None


class State:
    def __init__(self, ranks: Ranks, group: RankGroup, layout: Layout, program: Program) -> None:
        self.ranks, self.group, self.layout, self.program, self.flow = ranks, group, layout, program, flow_of(program)
        self.mesh, self.uses = layout.mesh, layout.uses
        self.whole: Places = (REPLICATED,) * len(self.uses)
        self.batch: Places = tuple(BATCH if use.has_own_batches else REPLICATED for use in self.uses)
        self.is_startup = program is not group.main
        self.parameters = set() if self.is_startup else group.gradients.parameters | group.gradients.computed.keys()
        self.members = (flow_of(group.startup).members if group.startup and group.is_stage else {}) | self.flow.members
        #: What the startup program has left, and what earlier steps have changed of that.
        self.start: dict[str, Value] = {}
        self.carried: dict[str, Tensor] = {}
        self.reset()

    def reset(self) -> None:
        self.values: dict[str, Value] = {}
        #: For each open branch, what its writes have replaced.
        self.replaced: list[dict[str, Value | None]] = []
        #: The dimension of each split weight, by its name and axis, once a use has decided it.
        self.split_dims: dict[tuple[str, int], int] = {}
        #: The results of the scales that undo an excess, with their factors. The other factors are the model's.
        self.corrections: dict[str, float] = {}
        self.model_factors: set[float | None] = set()
        self.assumptions = self.layout.assumptions()
        self.updates: list[Update] = []
        #: By the op that takes the square root, or that acts on the flag.
        self.norms: dict[int, Summary] = {}
        self.flags: dict[int, Summary] = {}
        #: By the branch or loop.
        self.conditions: dict[int, Tensor] = {}
        #: For each parameter that something else than its update changes, the last op that does.
        self.changed_by: dict[str, int] = {}
        #: The gradient ops whose result nothing reads, with the parameter that it is the gradient of, if any.
        self.dropped: list[tuple[int, str | None]] = []
        #: The outputs of each op, by name.
        self.results: dict[int, dict[str, Value]] = {}

    def violation(self, misuse: Misuse, *positions: int, is_of_parameter: bool = False) -> Violation:
        return Violation(misuse, self.group, tuple(at for at in dict.fromkeys(positions) if at >= 0), is_of_parameter)

    def places_of(self, parameter: str) -> Places:
        return tuple(SPLIT if parameter in use.split else REPLICATED for use in self.uses)

    def axes_of(self, op: Op) -> tuple[int, ...]:
        return self.mesh.spans.get(operands.ring_of(op), ())

    def parameter(self, name: str) -> Tensor:
        return Tensor(self.places_of(name), has_weights=True, parameter=name)

    def shard_of(self, tensor: Tensor, axis: int) -> Placement:
        place = tensor.places[axis]
        return Placement(SPLIT.kind, self.split_dims.get((tensor.parameter or "", axis))) if place == SPLIT else place

    @cached_property
    def _rates(self) -> set[str]:
        return {name for at in self.flow.of_kind(Kind.UPDATE) for name in operands.learning_rates(self.flow.ops[at])}

    def _initial(self, name: str) -> Value:
        if name in self.parameters or (is_borrowed(name) and base_name(name) in self.parameters):
            return self.parameter(base_name(name) if is_borrowed(name) else name)
        if name in self.carried:
            return self.carried[name]
        if name in self.flow.persistent or name in self._rates:
            start = self.start.get(name) if name not in self.flow.writers else None
            return Tensor(self.whole, constant=start.constant if isinstance(start, Tensor) else None)
        return Tensor(self.batch, has_data=True)

    def read(self, name: str) -> Value:
        if members := self.members.get(name):
            return [self.read(member) for member in members]
        if (value := self.values.get(name)) is None:
            value = self.values[name] = self._initial(name)
        return value

    def write(self, name: str, value: Value) -> None:
        if members := self.members.get(name):
            for member, part in zip(members, value if isinstance(value, list) else [value] * len(members)):
                self.write(member, part)
            return
        if self.replaced and name not in self.replaced[-1]:
            self.replaced[-1][name] = self.read(name) if name in self.flow.persistent else self.values.get(name)
        self.values[name] = value

    def placements(self, op: Op) -> dict[str, str]:
        results, axes = self.results.get(self.flow.position[op], {}), [axis.name for axis in self.mesh.axes]
        return {name: describe(value, axes) for name, value in results.items()} if axes else {}

    def differs_on(self, axis: int, position: int) -> bool:
        """Whether a peer's op has other attributes or constants, as a slice for each rank has."""
        for peer in self.layout.peers[axis]:
            program = peer.startup if self.is_startup else peer.main
            twin = _twin(self.program, position, program) if program else None
            if program and twin is not None and _settings(program, twin) != _settings(self.program, position):
                return True
        return False


def _settings(program: Program, position: int) -> object:
    flow = flow_of(program)
    constants = [at for at in flow.suppliers(position) if flow.ops[at].kind is Kind.CONSTANT]
    return [[flow.ops[at].attrs.get(name) for name in _SETTINGS] for at in (position, *constants)]


def _identity(program: Program, op: Op) -> object:
    return op.type, op.callstack if program.traits.is_recorded else tuple(op.output_names)


@derived
def _by_identity(program: Program) -> dict[object, list[int]]:
    positions: dict[object, list[int]] = {}
    for position, op in enumerate(flow_of(program).ops):
        positions.setdefault(_identity(program, op), []).append(position)
    return positions


def _twin(program: Program, position: int, other: Program) -> int | None:
    """The same op on another rank, which may run a few ops that this one does not."""
    identity = _identity(program, flow_of(program).ops[position])
    own, theirs = _by_identity(program)[identity], _by_identity(other).get(identity, [])
    return theirs[own.index(position)] if len(own) == len(theirs) else None
