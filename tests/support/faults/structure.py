"""Faults in initialisation, roles and the order of ops."""

import re

from progdiff.ir.flow import flow_of
from progdiff.ir.job import Request
from progdiff.ir.kinds import Kind
from progdiff.ir.program import BACKWARD, FORWARD, variables
from tests.support.editing import copy_op, rename
from tests.support.faults.sites import (
    fault,
    kind,
    require,
)
from tests.support.faults.survey import survey_of


def _random_broadcasts(program):
    flow = flow_of(program)
    return [
        at
        for at in flow.of_kind(Kind.BROADCAST)
        if flow.ops[flow.writers[flow.ops[at].input_names[0]][0]].kind is Kind.RANDOM
    ]


@fault("replica-initialisation")
def parameter_not_broadcast(planter):
    sites = planter.every(_random_broadcasts, "startup")
    for site in sites:
        site.siblings[:] = [
            op for op in site.siblings if op.kind is not Kind.BROADCAST or op.input_names != site.op.input_names
        ]
    return [op for site in sites for op in site.siblings if op.output_names == site.op.output_names]


@fault("replica-initialisation")
def parameter_initialised_again(planter):
    sites = planter.every(_random_broadcasts, "startup")
    again = [copy_op(site.flow.ops[site.flow.writers[site.op.input_names[0]][0]]) for site in sites]
    for site, op in zip(sites, again):
        site.siblings.append(op)
    return again


@fault("gradient-not-synchronised")
def weight_shared_by_stages_without_sync(planter):
    require(len(planter.job.ranks) == 2 and flow_of(planter.job.programs[0]).of_kind(Kind.SEND))
    site = planter.one(kind(Kind.UPDATE))
    own, other = site.routes[0].parameter, planter.job.program("main", 1 - site.program.rank)
    twins = [
        name
        for name in sorted(survey_of(other).updated - site.survey.updated)
        if variables(other)[name].shape == site.var(own).shape
    ]
    twin = planter.rng.choice(require(twins))
    for program in planter.job.programs:
        if program.rank == site.program.rank:
            rename(program, {name: name.replace(own, twin, 1) for name in variables(program) if name.startswith(own)})
    return [site.op]


@fault("op-role")
def update_with_the_backward_role(planter):
    site = planter.one(kind(Kind.UPDATE, where=lambda op: not op.role_inferred))
    require(site.program.dialect != "eager")
    site.op.role = BACKWARD
    return [site.op]


@fault("op-role")
def gradient_op_with_the_forward_role(planter):
    site = planter.one(kind(Kind.GRADIENT, where=lambda op: "." not in op.type))
    site.op.role = FORWARD
    return [site.op]


def _producers(program):
    flow = flow_of(program)
    return [
        at
        for at in flow.of_kind(Kind.MATMUL)
        if flow.users(at) and program.dialect != "eager" and len(flow.writers[flow.ops[at].output_names[0]]) == 1
    ]


@fault("read-before-write")
def producer_dropped(planter):
    site = planter.one(_producers)
    site.remove()
    return site.users


@fault("read-before-write")
def producer_after_its_reader(planter):
    site = planter.one(_producers)
    site.move_to(site.users[0], after=True)
    return [site.op, site.users[0]]


@fault("uninitialised-state")
def optimizer_state_never_initialised(planter):
    site = planter.one(
        kind(
            Kind.CONSTANT,
            Kind.PUBLISH,
            where=lambda op: any(word in op.output_names[0] for word in ("moment", "velocity")),
        ),
        "startup",
    )
    site.remove()
    return require(
        [
            op
            for op in planter.job.program("main", site.program.rank).live_ops()
            if site.op.output_names[0] in op.input_names and op.kind is Kind.UPDATE
        ]
    )


_SIGNS = {
    "gradient_merge": "(?i)merge",
    "recompute": "subprog|recompute",
    "amp": "cast",
    "localsgd": "SNAPSHOT",
    "sharding": "c_reduce_sum|reduce_scatter",
    "lamb": "lamb",
    "dgc": "dgc",
}


@fault("strategy-not-applied")
def strategy_that_left_no_mark(planter):
    text = " ".join(
        word
        for found in planter.job.programs
        for op in found.live_ops()
        for word in (op.type, *op.attrs, *op.output_names)
    )
    absent = sorted(name for name, signs in _SIGNS.items() if not re.search(signs, text))
    planter.job.request = Request({planter.rng.choice(absent): {}}, "the benchmark")
    return require([op for program in planter.job.programs for op in program.live_ops() if op.kind is Kind.UPDATE])
