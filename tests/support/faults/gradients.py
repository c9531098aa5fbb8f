"""Faults on a gradient's way to its update, on every rank."""

from progdiff.ir import operands
from progdiff.ir.kinds import Kind
from tests.support.editing import copy_op
from tests.support.faults.sites import (
    fault,
    gradient_all_reduces,
    in_merge_block,
    kind,
    require,
    unfused_all_reduces,
    with_reduction,
)
from tests.support.faults.survey import survey_of


def _unwire(site):
    """Remove an op that passes a tensor on, so that its readers get its input."""
    source, result = operands.data_inputs(site.op)[0], operands.data_outputs(site.op)[0]
    for user in site.users:
        user.inputs = {
            slot: tuple(source if name == result else name for name in names) for slot, names in user.inputs.items()
        }
    site.remove()


@fault("gradient-not-synchronised")
def all_reduce_dropped_everywhere(planter):
    sites = planter.every(gradient_all_reduces)
    for site in sites:
        _unwire(site)
    return [op for site in sites for op in site.updates]


@fault("gradient-not-synchronised")
def member_left_out_of_its_buffer(planter):
    sites = planter.every(
        lambda program: (
            kind(Kind.COALESCE)(program) if gradient_all_reduces(program) and program.dialect == "desc" else []
        )
    )
    right = []
    for site in sites:
        *kept, dropped = site.op.outputs["Output"]
        site.op.outputs["Output"], site.op.inputs["Input"] = tuple(require(kept)), site.op.inputs["Input"][:-1]
        right += [
            site.flow.ops[route.update]
            for route in site.survey.routes
            if dropped.startswith((f"{route.parameter}@", f"{route.parameter}.cast"))
        ]
    return require(right)


@fault("gradient-not-synchronised")
def all_reduce_after_the_update(planter):
    sites = planter.every(unfused_all_reduces)
    for site in sites:
        site.move_to(site.updates[0], after=True)
    return [site.op for site in sites]


@fault("gradient-synchronised-early")
def all_reduce_before_the_last_write(planter):
    sites = planter.every(
        lambda program: [
            at
            for at in gradient_all_reduces(program)
            if program.dialect == "desc" and not survey_of(program).accumulators
        ]
    )
    for site in sites:
        last = max(at for route in site.routes for at in (*route.sources, *route.steps) if at < site.position)
        site.move_to(site.flow.ops[last], after=False)
    return [site.op for site in sites]


@fault("gradient-reduction")
def all_reduce_twice(planter):
    sites = planter.every(gradient_all_reduces)
    return [
        site.insert(
            copy_op(
                site.op,
                inputs={slot: names and operands.data_outputs(site.op) for slot, names in site.op.inputs.items()},
            )
        )
        for site in sites
    ]


@fault("gradient-reduction")
def maximum_in_place_of_sum(planter):
    sites = planter.every(gradient_all_reduces)
    for site in sites:
        with_reduction(site.op, "max")
    return [site.op for site in sites]


@fault("gradient-reduction")
def gradient_reduced_to_the_wrong_shard(planter):
    sites = planter.every(kind(Kind.REDUCE))
    for site in sites:
        site.op.attrs["root_id"] = 1 - site.op.attrs["root_id"]
    return [site.op for site in sites]


@fault("gradient-reduction")
def parameter_broadcast_from_the_wrong_shard(planter):
    sites = planter.every(kind(Kind.BROADCAST, where=lambda op: "." not in op.type))
    for site in sites:
        site.op.attrs["root"] = 1 - site.op.attrs["root"]
    return [site.op for site in sites]


@fault("gradient-scale")
def loss_gradient_not_divided_by_the_ranks(planter):
    require(planter.job.named("startup"))
    sites = planter.every(lambda program: survey_of(program).seed_steps[1:] if gradient_all_reduces(program) else [])
    for site in sites:
        site.remove()
    return [site.flow.ops[site.survey.seed_steps[0]] for site in sites]


@fault("gradient-scale")
def one_gradient_averaged_wrongly(planter):
    sites = planter.every(
        lambda program: [
            at
            for at in in_merge_block(Kind.SCALE)(program)
            if any(at in route.steps for route in survey_of(program).routes)
        ]
    )
    for site in sites:
        site.op.attrs["scale"] *= 2
    return [site.op for site in sites]


@fault("gradient-scale")
def one_gradient_never_unscaled(planter):
    site = planter.one(kind(Kind.UNSCALE, where=lambda op: "X" in op.inputs))
    name = planter.rng.choice(site.op.inputs["X"])
    site.op.inputs["X"] = site.op.outputs["Out"] = tuple(other for other in site.op.inputs["X"] if other != name)
    return site.updates


@fault("missing-update")
def update_dropped(planter):
    site = planter.one(kind(Kind.UPDATE))
    require(len(site.survey.routes) > 1 and len(site.routes) == 1)
    site.remove()
    return [site.flow.ops[at] for at in require(site.survey.computed.get(site.routes[0].parameter))]


@fault("missing-update")
def update_from_another_gradient(planter):
    site = planter.one(kind(Kind.UPDATE, where=lambda op: "Grad" in op.inputs))
    other = planter.rng.choice(require([op for op in site.siblings[: site.op.index] if op.kind is Kind.UPDATE]))
    site.op.inputs["Grad"] = other.inputs["Grad"]
    return [site.op]
