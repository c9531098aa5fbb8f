"""Faults in what streams, gradient merge, recompute, AMP, clipping and LocalSGD add."""

from progdiff.ir import operands
from progdiff.ir.flow import flow_of
from progdiff.ir.kinds import Kind
from progdiff.ir.program import BACKWARD, OPTIMIZE, Var
from tests.support.editing import new_op
from tests.support.faults.sites import (
    fault,
    gradient_all_reduces,
    in_averaging,
    in_merge_block,
    kind,
    merged_updates,
    require,
    resets,
    unfused_all_reduces,
)
from tests.support.faults.survey import survey_of

# Streams


def drop_syncs(planter, sync_kind):
    sites = planter.every(in_merge_block(sync_kind))
    for site in sites:
        site.remove()
    return [op for site in sites for op in site.siblings if op.kind is Kind.ALL_REDUCE]


@fault("stream-sync")
def result_read_before_its_sync(planter):
    return drop_syncs(planter, Kind.SYNC_COMM)


@fault("stream-sync")
def tensor_sent_before_it_is_computed(planter):
    return drop_syncs(planter, Kind.SYNC_COMPUTE)


@fault("fused-buffer-dependency")
def buffer_dependency_dropped(planter):
    site = planter.one(kind(Kind.DEPEND))
    site.remove()
    return site.users


# Gradient merge


@fault("gradient-merge")
def update_from_the_unmerged_gradient(planter):
    site = planter.one(merged_updates)
    site.op.inputs["Grad"] = (next(iter(site.routes[0].sources.values())),)
    return [site.op]


@fault("gradient-merge")
def accumulator_never_reset(planter):
    site = planter.one(resets)
    site.remove()
    return [site.flow.ops[site.survey.accumulators[site.op.output_names[0]]]]


@fault("gradient-merge")
def accumulator_reset_on_every_step(planter):
    site = planter.one(lambda program: [at for at in resets(program) if flow_of(program).ops[at].block])
    site.move_to(site.program.blocks[0].ops[-1], after=True)
    return [site.op]


@fault("gradient-merge")
def accumulator_in_half_precision(planter):
    site = planter.one(resets)
    name = site.op.output_names[0]
    require(site.var(name).dtype == "float32")
    site.var(name).dtype = "float16"
    return [site.flow.ops[site.survey.accumulators[name]]]


@fault("gradient-merge")
def all_reduce_on_every_micro_step(planter):
    sites = planter.every(
        lambda program: sorted(set(in_merge_block(Kind.ALL_REDUCE)(program)) & set(unfused_all_reduces(program)))
    )
    for site in sites:
        (accumulation,) = (site.flow.ops[at] for at in site.survey.accumulators.values() if at in site.routes[0].steps)
        (raw,) = set(accumulation.input_names) - set(accumulation.output_names)
        site.op.inputs, site.op.outputs = {"X": (raw,)}, {"Out": (raw,)}
        site.move_to(accumulation, after=False)
    return [site.op for site in sites]


# Recompute, AMP and clipping


def copies(*kinds):
    return lambda program: [
        at
        for at in flow_of(program).of_kind(*kinds)
        if at in survey_of(program).originals and program.dialect == "desc"
    ]


@fault("recompute-random")
def recomputed_dropout_without_its_seed(planter):
    site = planter.one(copies(Kind.DROPOUT))
    require(operands.draws_random_numbers(site.op))
    site.op.inputs["Seed"] = ()
    return [site.op]


@fault("recompute-stateful")
def stateful_op_recomputed(planter):
    site = planter.one(copies(Kind.OTHER))
    site.program.blocks[0].vars["running_mean"] = Var("running_mean", "float32", (8,), persistable=True)
    for op in (site.op, site.flow.ops[site.survey.originals[site.position]]):
        op.inputs["Mean"] = op.outputs["MeanOut"] = ("running_mean",)
    return [site.op]


def _scalar_reductions(reduction):
    return lambda program: [
        at
        for at in survey_of(program).scalar_reductions
        if operands.reduction_of(flow_of(program).ops[at]) == reduction and not survey_of(program).averaging_blocks
    ]


@fault("overflow-flag")
def overflow_flag_not_reduced(planter):
    sites = planter.every(_scalar_reductions("max"))
    for site in sites:
        site.remove()
    return [op for site in sites for op in site.siblings if op.kind in (Kind.LOSS_SCALE_UPDATE, Kind.UNSCALE)]


@fault("global-norm")
def global_norm_not_reduced(planter):
    sites = planter.every(_scalar_reductions("sum"))
    for site in sites:
        site.remove()
    return require([op for site in sites for op in site.users if op.kind is Kind.SQRT])


@fault("global-norm")
def global_norm_summed_over_replicas(planter):
    sites = planter.every(
        lambda program: (
            kind(Kind.SQRT, where=lambda op: op.role == OPTIMIZE)(program)
            if gradient_all_reduces(program) and program.dialect == "desc" and not survey_of(program).scalar_reductions
            else []
        )
    )
    added = []
    for site in sites:
        total, ring = site.op.inputs["X"], operands.ring_of(site.flow.ops[gradient_all_reduces(site.program)[0]])
        added.append(
            site.insert(
                new_op("c_allreduce_sum", {"X": total}, {"Out": total}, OPTIMIZE, ring_id=ring, use_calc_stream=True),
                after=False,
            )
        )
    return added


# LocalSGD


@fault("localsgd")
def parameter_never_averaged(planter):
    sites = planter.every(in_averaging(Kind.ALL_REDUCE))
    for site in sites:
        site.remove()
    return [op for site in sites for op in site.siblings if site.op.input_names[0] in op.output_names]


@fault("localsgd")
def parameter_averaged_with_the_wrong_factor(planter):
    sites = planter.every(
        lambda program: [at for at in in_averaging(Kind.SCALE)(program) if flow_of(program).works_in_place(at)]
    )
    for site in sites:
        site.op.attrs["scale"] = 1.0
    return [site.op for site in sites]


@fault("localsgd")
def parameter_without_a_snapshot(planter):
    site = planter.one(kind(Kind.COPY, where=lambda op: op.output_names[0].endswith("@SNAPSHOT")), "startup")
    site.remove()
    return [
        op
        for op in planter.job.program("main", site.program.rank).live_ops()
        if site.op.output_names[0] in op.input_names
    ]


@fault("localsgd")
def per_step_all_reduce_left_in(planter):
    sites = planter.every(
        lambda program: (
            kind(Kind.UPDATE)(program) if survey_of(program).averaging_blocks and not survey_of(program).carried else []
        )
    )
    return [
        site.insert(
            new_op(
                "c_allreduce_sum",
                {"X": site.op.inputs["Grad"]},
                {"Out": site.op.inputs["Grad"]},
                BACKWARD,
                ring_id=0,
                use_calc_stream=True,
            ),
            after=False,
        )
        for site in sites
    ]
