"""Choosing where to plant a fault."""

from dataclasses import dataclass

from progdiff.ir import operands
from progdiff.ir.flow import flow_of
from progdiff.ir.kinds import COLLECTIVES, Kind
from progdiff.ir.program import variables
from tests.support.faults.survey import survey_of

FAULTS = {}


class NotApplicable(Exception):
    """The job has no place for this fault."""


def require(condition):
    if not condition:
        raise NotApplicable
    return condition


@dataclass
class Site:
    """An op, chosen at random, in one rank's program."""

    program: object
    op: object

    def __post_init__(self):
        self.flow, self.survey = flow_of(self.program), survey_of(self.program)
        self.position = self.flow.position[self.op]
        self.siblings = self.program.blocks[self.op.block].ops

    def remove(self):
        self.siblings.remove(self.op)

    def insert(self, op, after=True):
        self.siblings.insert(self.siblings.index(self.op) + after, op)
        return op

    def move_to(self, anchor, after):
        self.remove()
        ops = self.program.blocks[anchor.block].ops
        ops.insert(ops.index(anchor) + after, self.op)

    @property
    def routes(self):
        return [route for route in self.survey.routes if self.position in (*route.steps, route.update)]

    @property
    def updates(self):
        return [self.flow.ops[route.update] for route in self.routes]

    @property
    def users(self):
        return [self.flow.ops[at] for at in self.flow.users(self.position)]

    def var(self, name):
        return variables(self.program)[name]


class Planter:
    def __init__(self, job, rng):
        self.job, self.rng = job, rng

    def _candidates(self, find, name):
        return {
            program: [flow_of(program).ops[at] for at in find(program)] for program in self.job.named(name).values()
        }

    def one(self, find, name="main"):
        program, ops = self.rng.choice(require([item for item in self._candidates(find, name).items() if item[1]]))
        return Site(program, self.rng.choice(ops))

    def every(self, find, name="main"):
        """The n-th such op on every rank."""
        found = self._candidates(find, name)
        (count,) = require(len(counts := set(map(len, found.values()))) == 1 and counts)
        at = self.rng.randrange(require(count))
        return [Site(program, ops[at]) for program, ops in found.items()]

    def peers(self, site):
        """The ops that meet this one on the other ranks."""
        require(len(self.job.ranks) > 1)
        ring = operands.ring_of(site.op)

        def on_ring(program):
            return [op for op in flow_of(program).ops if op.kind in COLLECTIVES and operands.ring_of(op) == ring]

        turn = on_ring(site.program).index(site.op)
        others = [program for program in self.job.named(site.program.name).values() if program is not site.program]
        return [op for program in others for op in on_ring(program)[turn : turn + 1]]


def fault(*rules):
    def register(plant):
        FAULTS[plant.__name__.replace("_", " ")] = (plant, rules)
        return plant

    return register


def kind(*kinds, where=lambda op: True):
    return lambda program: [at for at in flow_of(program).of_kind(*kinds) if where(flow_of(program).ops[at])]


def gradient_all_reduces(program):
    return [
        at
        for at in flow_of(program).of_kind(Kind.ALL_REDUCE)
        if at in survey_of(program).carried and not survey_of(program).averaging_blocks
    ]


def unfused_all_reduces(program):
    flow = flow_of(program)
    return [
        at
        for at in gradient_all_reduces(program)
        if program.dialect == "desc" and flow.ops[at].input_names[0] not in flow.members
    ]


def merged_updates(program):
    return flow_of(program).of_kind(Kind.UPDATE) if survey_of(program).merges and program.dialect == "desc" else []


def resets(program):
    flow = flow_of(program)
    return [
        at
        for name in survey_of(program).accumulators
        for at in flow.writers[name]
        if flow.ops[at].kind in (Kind.CONSTANT, Kind.FILL) and program.dialect != "eager"
    ]


def in_averaging(*kinds):
    return lambda program: [
        at
        for at in flow_of(program).of_kind(*kinds)
        if flow_of(program).ops[at].block in survey_of(program).averaging_blocks
    ]


def in_merge_block(*kinds):
    return lambda program: [
        at for at in flow_of(program).of_kind(*kinds) if flow_of(program).ops[at].block and survey_of(program).merges
    ]


def with_reduction(op, name):
    if "reduce_type" in op.attrs:
        op.attrs["reduce_type"] = {"max": 1, "min": 2}[name]
    else:
        op.type = f"c_allreduce_{name}"
