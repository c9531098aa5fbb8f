"""A recomputed op must draw the same random numbers as its original."""

from progdiff.analysis.ranks import RankGroup
from progdiff.checks.context import Context
from progdiff.checks.findings import ERROR
from progdiff.checks.rule import Fault, Reports, Rule
from progdiff.ir import operands
from progdiff.ir.lineage import lineage_of

NO_SHARED_SEED = Fault(
    ERROR,
    "A random op and its recomputed copy share no seed",
    "Backward uses another mask than forward did, so the gradients are wrong.",
    "Feed both from one `seed` op that is not recomputed, fix the seeds of a fused op, "
    "or keep this op out of the recomputed segments.",
)
NOT_RESTORED = NO_SHARED_SEED._replace(
    what="A recomputed dropout drew another mask",
    fix="Leave preserve_rng_state on, or restore the generator's state before the segment runs again.",
)


def _seed(group: RankGroup, position: int) -> object:
    flow, op = group.flow, group.flow.ops[position]
    values = [value for value in flow.reads[position] if flow.name[value] in operands.dropout_seed(op)]
    if not values:
        return operands.fixed_seed(op) or None
    maker = flow.producer[values[0]]
    return (
        flow.ops[maker].attrs["seed"]
        if maker >= 0 and operands.has_fixed_seed(flow.ops[maker])
        else ("value", values[0])
    )


def check(context: Context) -> Reports:
    for group in context.groups:
        if group.main.traits.is_recorded:
            for at, op in enumerate(group.flow.ops):
                if op.attrs.get("draws_anew"):
                    yield NOT_RESTORED.at(group.at(at), op.output_names[0])
            continue
        for copy, original in lineage_of(group.main).original.items():
            op = group.flow.ops[copy]
            if operands.draws_random_numbers(op) and (
                _seed(group, copy) is None or _seed(group, copy) != _seed(group, original)
            ):
                yield NO_SHARED_SEED.at(group.at(copy, original), group.flow.ops[original].output_names[-1])


RULE = Rule("recompute-random", check)
