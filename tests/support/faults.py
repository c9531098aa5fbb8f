"""Faults to plant in sound jobs. Each edits a copy, and returns the ops at which a finding is right."""

from dataclasses import dataclass, replace

from progdiff.checks.run import check, introduced
from progdiff.ir import operands
from progdiff.ir.flow import flow_of
from progdiff.ir.gradients import gradients_of
from progdiff.ir.job import Request
from progdiff.ir.kinds import COLLECTIVES, Kind
from progdiff.ir.lineage import lineage_of
from progdiff.ir.program import BACKWARD, FORWARD, OPTIMIZE, Var, variables
from progdiff.strategies.evidence import scalar_reductions
from progdiff.strategies.gradient_merge import merge_accumulators
from progdiff.strategies.localsgd import averaging_blocks
from progdiff.strategies.marks import detect
from tests.support.editing import copy_job, copy_op, new_op, rename, settle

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
        self.flow, self.gradients = flow_of(self.program), gradients_of(self.program)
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
        return [route for route in self.gradients.routes if self.position in (*route.steps, route.update)]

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
        if at in gradients_of(program).carried and not averaging_blocks(program)
    ]


def unfused_all_reduces(program):
    flow = flow_of(program)
    return [
        at
        for at in gradient_all_reduces(program)
        if program.dialect == "desc" and flow.ops[at].input_names[0] not in flow.members
    ]


def merged_updates(program):
    return flow_of(program).of_kind(Kind.UPDATE) if merge_accumulators(program) and program.dialect == "desc" else []


def resets(program):
    flow = flow_of(program)
    return [
        at
        for name in gradients_of(program).accumulators
        for at in flow.writers[name]
        if flow.ops[at].kind in (Kind.CONSTANT, Kind.FILL) and program.dialect != "eager"
    ]


def in_averaging(*kinds):
    return lambda program: [
        at for at in flow_of(program).of_kind(*kinds) if flow_of(program).ops[at].block in averaging_blocks(program)
    ]


def in_merge_block(*kinds):
    return lambda program: [
        at for at in flow_of(program).of_kind(*kinds) if flow_of(program).ops[at].block and merge_accumulators(program)
    ]


def with_reduction(op, name):
    if "reduce_type" in op.attrs:
        op.attrs["reduce_type"] = {"max": 1, "min": 2}[name]
    else:
        op.type = f"c_allreduce_{name}"


def _is_distinct(site):
    """Dropping one of several alike, anonymous collectives looks the same as dropping its neighbour."""
    return site.position in site.gradients.carried or site.op.kind is Kind.BROADCAST


# Communication, on one rank


@fault("collective-mismatch")
def collective_dropped_on_one_rank(planter):
    site = planter.one(kind(*COLLECTIVES))
    peers = planter.peers(site)
    require(_is_distinct(site))
    site.remove()
    return peers


@fault("collective-mismatch")
def collective_repeated_on_one_rank(planter):
    site = planter.one(kind(*COLLECTIVES))
    require(planter.peers(site) and _is_distinct(site))
    return [site.insert(copy_op(site.op))]


@fault("collective-mismatch")
def collectives_swapped_on_one_rank(planter):
    site = planter.one(gradient_all_reduces)
    later = [op for op in site.siblings[site.op.index + 1 :] if site.flow.position[op] in site.gradients.carried]
    require(planter.peers(site) and later and site.program.dialect == "desc")
    site.move_to(later[0], after=True)
    return [site.op, later[0]]


@fault("collective-mismatch")
def collective_of_another_kind_on_one_rank(planter):
    site = planter.one(kind(Kind.ALL_REDUCE))
    require(planter.peers(site))
    site.op.type = "c_allgather"
    return [site.op]


@fault("collective-mismatch")
def another_reduction_on_one_rank(planter):
    site = planter.one(kind(Kind.ALL_REDUCE))
    require(planter.peers(site))
    with_reduction(site.op, "min")
    return [site.op]


@fault("collective-mismatch")
def another_dtype_on_one_rank(planter):
    site = planter.one(unfused_all_reduces)
    require(planter.peers(site))
    site.var(site.op.input_names[0]).dtype = "float64"
    return [site.op]


@fault("collective-mismatch")
def another_size_on_one_rank(planter):
    site = planter.one(unfused_all_reduces)
    require(planter.peers(site))
    site.var(site.op.input_names[0]).shape += (3,)
    return [site.op]


@fault("collective-mismatch")
def another_root_on_one_rank(planter):
    site = planter.one(kind(Kind.BROADCAST), planter.rng.choice(["main", "startup"]))
    require(planter.peers(site))
    site.op.attrs["root"] = 1 - site.op.attrs["root"]
    return [site.op]


@fault("collective-mismatch")
def startup_broadcast_dropped_on_one_rank(planter):
    site = planter.one(kind(Kind.BROADCAST), "startup")
    peers = planter.peers(site)
    site.remove()
    return peers


@fault("collective-mismatch")
def another_merge_period_on_one_rank(planter):
    site = planter.one(kind(Kind.CONSTANT, where=lambda op: op.output_names == ["gradient_merge_k"]), "startup")
    site.op.attrs |= {"value": 3.0, "str_value": "3.0"}
    main = planter.job.program("main", site.program.rank)
    return require([flow_of(main).ops[at] for at in gradient_all_reduces(main)][:1])


@fault("ring-setup")
def collective_on_a_ring_nobody_creates(planter):
    require(planter.job.named("startup"))
    sites = planter.every(kind(*COLLECTIVES, where=lambda op: "." not in op.type))
    for site in sites:
        site.op.attrs["ring_id"] = 77
    return [site.op for site in sites]


@fault("ring-setup")
def ring_not_created_on_one_rank(planter):
    site = planter.one(kind(Kind.COMM_INIT), "startup")
    ring = operands.ring_of(site.op)
    site.siblings[:] = [op for op in site.siblings if op.kind is not Kind.COMM_INIT or operands.ring_of(op) != ring]
    return [op for program in planter.job.programs for op in program.live_ops() if op.attrs.get("ring_id") == ring]


@fault("ring-setup")
def ring_of_the_wrong_size(planter):
    site = planter.one(lambda program: kind(Kind.COMM_INIT)(program)[:1], "startup")
    site.op.attrs["nranks"] += 1
    return [site.op]


def _counterparts(planter, site, wanted):
    others = [program for program in planter.job.named("main").values() if program is not site.program]
    return [
        op
        for program in others
        for op in program.live_ops()
        if op.kind is wanted and operands.ring_of(op) == operands.ring_of(site.op)
    ]


@fault("send-recv-mismatch")
def send_dropped(planter):
    site = planter.one(kind(Kind.SEND))
    site.remove()
    return _counterparts(planter, site, Kind.RECV)


@fault("send-recv-mismatch")
def receive_dropped(planter):
    site = planter.one(kind(Kind.RECV))
    site.remove()
    return _counterparts(planter, site, Kind.SEND)


@fault("send-recv-mismatch")
def receive_of_another_shape(planter):
    site = planter.one(kind(Kind.RECV, where=lambda op: "out_shape" in op.attrs))
    site.op.attrs["out_shape"] = [*site.op.attrs["out_shape"], 2]
    return [site.op]


@fault("send-recv-mismatch")
def receive_of_another_dtype(planter):
    site = planter.one(kind(Kind.RECV, where=lambda op: "dtype" in op.attrs))
    site.op.attrs["dtype"] = 6 if isinstance(site.op.attrs["dtype"], int) else "float64"
    return [site.op]


@fault("send-recv-mismatch")
def send_to_itself(planter):
    site = planter.one(kind(Kind.SEND))
    site.op.attrs["peer"] = 1 - site.op.attrs["peer"]
    return [site.op, *_counterparts(planter, site, Kind.RECV)]


@fault("wait-cycle")
def gradient_awaited_before_the_activation_is_sent(planter):
    site = planter.one(kind(Kind.RECV, where=lambda op: op.role == BACKWARD))
    sends = require([op for op in site.siblings if op.kind is Kind.SEND and op.role == FORWARD])
    site.op.role = FORWARD
    site.move_to(sends[0], after=False)
    return [site.op]


@fault("conditional-collective")
def branch_on_the_ranks_own_loss(planter):
    sites = planter.every(kind(Kind.BRANCH, where=lambda op: "gradient_merge_cond" in op.input_names))
    for site in sites:
        require(gradient_all_reduces(site.program))
        loss = next(op for op in site.siblings if op.role == 256).output_names[0]
        site.insert(
            new_op("less_than", {"X": (loss,), "Y": ("gradient_merge_k",)}, {"Out": ("gradient_merge_cond",)}, FORWARD),
            after=False,
        )
    return [site.op for site in sites]


# The gradient's path, on every rank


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
            for route in site.gradients.routes
            if route.parameter == site.gradients.owner.get(dropped)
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
            if program.dialect == "desc" and not gradients_of(program).accumulators
        ]
    )
    for site in sites:
        last = max(
            step
            for route in site.routes
            for branch in route.branches
            for step in (branch.source, *branch.steps)
            if step < site.position
        )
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
    sites = planter.every(lambda program: gradients_of(program).seed_steps[1:] if gradient_all_reduces(program) else [])
    for site in sites:
        site.remove()
    return [site.flow.ops[site.gradients.seed_steps[0]] for site in sites]


@fault("gradient-scale")
def one_gradient_averaged_wrongly(planter):
    sites = planter.every(
        lambda program: [
            at
            for at in in_merge_block(Kind.SCALE)(program)
            if any(at in route.steps for route in gradients_of(program).routes)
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
    require(len(site.gradients.routes) > 1 and len(site.routes) == 1)
    site.remove()
    return [site.flow.ops[at] for at in require(site.gradients.computed.get(site.routes[0].parameter))]


@fault("missing-update")
def update_from_another_gradient(planter):
    site = planter.one(kind(Kind.UPDATE, where=lambda op: "Grad" in op.inputs))
    other = planter.rng.choice(require([op for op in site.siblings[: site.op.index] if op.kind is Kind.UPDATE]))
    site.op.inputs["Grad"] = other.inputs["Grad"]
    return [site.op]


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
    site.op.inputs["Grad"] = (site.routes[0].branches[0].name,)
    return [site.op]


@fault("gradient-merge")
def accumulator_never_reset(planter):
    site = planter.one(resets)
    site.remove()
    return [site.flow.ops[site.gradients.accumulators[site.op.output_names[0]].accumulation]]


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
    return [site.flow.ops[site.gradients.accumulators[name].accumulation]]


@fault("gradient-merge")
def all_reduce_on_every_micro_step(planter):
    sites = planter.every(
        lambda program: sorted(set(in_merge_block(Kind.ALL_REDUCE)(program)) & set(unfused_all_reduces(program)))
    )
    for site in sites:
        branch = site.routes[0].branches[0]
        accumulation = site.flow.ops[branch.accumulation]
        (raw,) = set(accumulation.input_names) - {branch.accumulator}
        site.op.inputs, site.op.outputs = {"X": (raw,)}, {"Out": (raw,)}
        site.move_to(accumulation, after=False)
    return [site.op for site in sites]


# Recompute, AMP and clipping


def copies(*kinds):
    return lambda program: [
        at
        for at in flow_of(program).of_kind(*kinds)
        if at in lineage_of(program).original and program.dialect == "desc"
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
    for op in (site.op, site.flow.ops[lineage_of(site.program).original[site.position]]):
        op.inputs["Mean"] = op.outputs["MeanOut"] = ("running_mean",)
    return [site.op]


def _scalar_reductions(reduction):
    return lambda program: [
        at
        for at in scalar_reductions(program)
        if operands.reduction_of(flow_of(program).ops[at]) == reduction and not averaging_blocks(program)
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
            if gradient_all_reduces(program) and program.dialect == "desc" and not scalar_reductions(program)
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
            kind(Kind.UPDATE)(program) if averaging_blocks(program) and not gradients_of(program).carried else []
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


# Replicas, structure and intent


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
    require(len(planter.job.ranks) == 2 and "pipeline" in detect(planter.job))
    site = planter.one(kind(Kind.UPDATE))
    own, other = site.routes[0].parameter, planter.job.program("main", 1 - site.program.rank)
    twins = [
        name
        for name in sorted(gradients_of(other).updated - site.gradients.updated)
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


@fault("strategy-not-applied")
def strategy_that_left_no_mark(planter):
    absent = sorted(
        {"gradient_merge", "recompute", "amp", "localsgd", "sharding", "lamb", "dgc"} - detect(planter.job).keys()
    )
    planter.job.request = Request({planter.rng.choice(absent): {}}, "the benchmark")
    return require([op for program in planter.job.programs for op in program.live_ops() if op.kind is Kind.UPDATE])


def plant_and_check(job, name, rng, sound=None):
    """Whether the fault's own rule newly reports it at a right op; and all that the fault brought about."""
    plant, rules = FAULTS[name]
    faulty = copy_job(replace(job, run=None))
    right = set(plant(Planter(faulty, rng)))
    for program in faulty.programs:
        settle(program)
    findings = introduced(sound or check(job), check(faulty))
    return any(
        finding.rule in rules and finding.severity != "note" and right & {place.op for place in finding.places}
        for finding in findings
    ), findings
