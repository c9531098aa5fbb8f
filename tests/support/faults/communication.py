"""Faults in one rank's collectives, sends and rings."""

from progdiff.ir import operands
from progdiff.ir.flow import flow_of
from progdiff.ir.kinds import COLLECTIVES, Kind
from progdiff.ir.program import BACKWARD, FORWARD
from tests.support.editing import copy_op, new_op
from tests.support.faults.sites import (
    fault,
    gradient_all_reduces,
    kind,
    require,
    unfused_all_reduces,
    with_reduction,
)


def _is_distinct(site):
    """Dropping one of several alike, anonymous collectives looks the same as dropping its neighbour."""
    return site.position in site.survey.carried or site.op.kind is Kind.BROADCAST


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
    later = [op for op in site.siblings[site.op.index + 1 :] if site.flow.position[op] in site.survey.carried]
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
