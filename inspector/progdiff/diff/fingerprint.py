"""Stage 1: what can be said of each op without trusting any temporary's name."""

from collections import defaultdict
from functools import cached_property

from progdiff.diff.attributes import AttributeView
from progdiff.ir.catalogue import family_of
from progdiff.ir.flow import ENTRY, flow_of
from progdiff.ir.gradients import gradients_of
from progdiff.ir.kinds import Kind
from progdiff.ir.lineage import lineage_of
from progdiff.ir.program import Program
from progdiff.strategies.marks import Marks

#: Query, key and value projections look alike until their results meet, four ops on.
OUTLOOK_DEPTH = 5


class Side:
    """One program, ready to be matched. Lists are indexed by position."""

    def __init__(self, program: Program, marks: Marks, view: AttributeView) -> None:
        self.program, self.marks = program, marks
        self.flow = flow = flow_of(program)
        self.root = root = lineage_of(program).root
        self.original = lineage_of(program).original
        self.family = [family_of(op.type) for op in flow.ops]
        for copy in self.original:
            self.family[copy] += " (recomputed)"
        self.settings = list(map(view.number, flow.ops))
        #: The tensors that each op reads, then the persistent ones that it writes.
        self.anchors = [[root[value] for value in values] for values in flow.reads]
        self.anchor_slots = list(flow.read_slots)
        self._anchor_to_state()
        self._anchor_gradient_users()
        #: Set for a startup program whose main program has already shown which variable is which.
        self.names_are_settled = False
        self._anchored: dict[str, dict[int, list[int]]] = {}
        self._outlooks: dict[tuple[int, int], int] = {}

    def _anchor_to_state(self) -> None:
        flow, slots = self.flow, dict[int, list[str]]()
        for value, (name, position) in enumerate(zip(flow.name, flow.producer)):
            if name in flow.persistent and position != ENTRY and self.root[value] not in self.anchors[position]:
                self.anchors[position].append(self.root[value])
                slot = flow.write_slots[position][flow.writes[position].index(value)]
                slots.setdefault(position, []).append(f"->{slot}")
        for position, written in slots.items():
            self.anchor_slots[position] += tuple(written)

    def _anchor_gradient_users(self) -> None:
        """Clipping and weight decay read a parameter's gradient, in whatever form a strategy has left it."""
        flow = self.flow
        kinds = (Kind.SQUARE, Kind.MULTIPLY, Kind.ADD, Kind.CLIP)
        users = [at for at in flow.of_kind(*kinds) if flow.ops[at].phase == "optimize"]
        routes = gradients_of(self.program).routes if users else []
        owners = {form: flow.entry.get(route.parameter) for route in routes for form in route.forms}
        for position in users:
            for at, value in enumerate(flow.reads[position]):
                if (parameter := owners.get((flow.producer[value], flow.name[value]))) is not None:
                    self.anchors[position][at] = parameter

    @cached_property
    def _by_family(self) -> dict[str, list[int]]:
        found: defaultdict[str, list[int]] = defaultdict(list)
        for position, family in enumerate(self.family):
            found[family].append(position)
        return found

    def anchored(self, family: str) -> dict[int, list[int]]:
        """The ops of a family that use each tensor."""
        if family not in self._anchored:
            found = self._anchored[family] = {}
            for position in self._by_family.get(family, ()):
                for anchor in self.anchors[position]:
                    found.setdefault(anchor, []).append(position)
        return self._anchored[family]

    @cached_property
    def parameters(self) -> set[str]:
        return gradients_of(self.program).parameters

    @cached_property
    def parameter_order(self) -> list[str]:
        return [name for name in self.flow.entry if name in self.parameters]

    @cached_property
    def payloads(self) -> dict[int, list[str]]:
        """The parameters served by each op that can serve many at once."""
        flow, gradients = self.flow, gradients_of(self.program)
        found = dict(gradients.carried)
        for route in gradients.routes:
            found.setdefault(route.update, []).append(route.parameter)
        if self.program.traits.is_recorded:
            # Once parameters are fused, so are the ops that scale and clip their gradients.
            for route in gradients.routes:
                steps = [
                    step for step in route.steps if flow.ops[step].phase == "optimize" and step not in gradients.carried
                ]
                norms = [user for step in steps for user in flow.users(step) if flow.ops[user].kind is Kind.SQUARE]
                for step in (*steps, *norms):
                    found.setdefault(step, []).append(route.parameter)
        return found

    def outlook(self, position: int, depth: int = OUTLOOK_DEPTH) -> int:
        """A hash of what becomes of an op's results. It tells twins apart."""
        if (position, depth) not in self._outlooks:
            flow = self.flow
            phase, users = flow.ops[position].phase, []
            for value in flow.writes[position] if depth else ():
                for user in flow.consumers.get(value, ()):
                    if flow.ops[user].phase == phase:
                        slot = flow.read_slots[user][flow.reads[user].index(value)]
                        users.append((slot, self.outlook(user, depth - 1)))
            self._outlooks[position, depth] = hash((self.family[position], self.settings[position], *sorted(users)))
        return self._outlooks[position, depth]
