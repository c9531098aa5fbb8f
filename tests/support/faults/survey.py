"""Where things are in a sound program, by plain dataflow and Paddle's names. It asks nothing of the checker."""

import re
from dataclasses import dataclass, field

from progdiff.ir import operands
from progdiff.ir.flow import ENTRY, flow_of
from progdiff.ir.kinds import REDUCTIONS, Kind
from progdiff.ir.program import BACKWARD, LOSS, derived

_STARTS = (Kind.GRADIENT, Kind.SPLIT_LAYER, Kind.CONSTANT, Kind.FILL)


@dataclass
class Route:
    parameter: str
    update: int
    #: The ops that produce the gradient, with what each writes; and the ops from there to the update.
    sources: dict = field(default_factory=dict)
    steps: set = field(default_factory=set)


class Survey:
    def __init__(self, program):
        self.flow = flow = flow_of(program)
        self.accumulators = {}
        self.routes = [
            self._route(parameter, gradient, at)
            for at in flow.of_kind(Kind.UPDATE)
            for parameter, gradient in zip(
                operands.updated_parameters(flow.ops[at]), operands.update_gradients(flow.ops[at])
            )
        ]
        self.updated = {route.parameter for route in self.routes}
        self.computed = {
            route.parameter: [at for at in route.sources if at != ENTRY and flow.ops[at].kind in _STARTS[:2]]
            for route in self.routes
        }
        on_routes = {at for route in self.routes for at in route.steps}
        self.carried = {
            at for at in flow.of_kind(*REDUCTIONS) if at in on_routes or self._reduces_a_named_gradient(flow.ops[at])
        }
        self.averaging_blocks = {op.block for op in flow.ops if any("@SNAPSHOT" in name for name in op.input_names)}
        is_updated_every_step = not any(flow.ops[route.update].block for route in self.routes)
        self.merges = bool(self.accumulators) and not (flow.of_kind(Kind.SEND) and is_updated_every_step)
        self.scalar_reductions = [
            at
            for at in flow.of_kind(Kind.ALL_REDUCE)
            if flow.ops[at].phase == "optimize" and at not in self.carried
            if flow.var(flow.ops[at].input_names[0]).elements == 1
        ]
        self.originals = {
            at: flow.writers[plain][0]
            for at, op in enumerate(flow.ops)
            for name in op.output_names[-1:]
            if (plain := re.sub(r"\.subprog_\d+$", "", name)) != name and plain in flow.writers
        }
        self.seed_steps = [at for at, op in enumerate(flow.ops) if op.role == BACKWARD | LOSS][:1]
        for seed in self.seed_steps[:1]:
            self.seed_steps += [at for at in flow.users(seed) if flow.ops[at].kind is Kind.SCALE]

    def _reduces_a_named_gradient(self, op):
        names = self.flow.with_members(tuple(op.input_names))
        return not operands.is_model_parallel(op) and any("@GRAD" in name and "tmp_" not in name for name in names)

    def _route(self, parameter, gradient, update):
        flow, route, pending = self.flow, Route(parameter, update), [(gradient, update)]
        while pending:
            name, before = pending.pop()
            at = max(flow.last_writer(alias, before) for alias in (name, flow.buffer_of.get(name, name)))
            op = flow.ops[at]
            if name == parameter or at in route.steps:
                continue
            if at != ENTRY and op.block not in (0, flow.ops[update].block):  # Paddle 1.x zeroes gradients in a branch
                pending.append((name, at))
                continue
            is_gradient_of_a_scale = op.kind is Kind.SCALE and op.phase == "backward" and name not in op.input_names
            if at == ENTRY or op.kind in _STARTS or operands.is_model_parallel(op) or is_gradient_of_a_scale:
                route.sources[at] = name
                continue
            route.steps.add(at)
            if op.kind in (Kind.ADD, Kind.PACK):
                earlier = op.input_names
                if name in earlier and name in flow.persistent:
                    earlier.remove(name)
                    self.accumulators[name] = at
            elif name in op.input_names or name not in op.output_names:
                earlier = [name]
            else:
                earlier = [operands.carried_input(op, name) or op.input_names[0]]
            pending += [(other, at) for other in earlier]
        return route


survey_of = derived(Survey)
