"""Which ranks hold copies of a parameter, and which reductions join them."""

from collections import Counter
from collections.abc import Collection

from progdiff.checks.context import Context, RankGroup
from progdiff.ir import operands
from progdiff.ir.flow import flow_of
from progdiff.ir.gradients import Branch, gradients_of
from progdiff.ir.kinds import REDUCTIONS, Kind
from progdiff.ir.lineage import lineage_of
from progdiff.ir.program import Program, derived
from progdiff.ir.traffic import model_parallel_rings, rings_of


def reductions_on(group: RankGroup, branch: Branch) -> list[int]:
    ops = group.flow.ops
    return [step for step in branch.steps if ops[step].kind in REDUCTIONS]


@derived
def reductions_by_parameter(main: Program) -> dict[str, list[int]]:
    """The reductions that carry each parameter's gradient, whether or not the update waits for them."""
    found: dict[str, list[int]] = {}
    for position, parameters in sorted(gradients_of(main).carried.items()):
        for parameter in parameters:
            found.setdefault(parameter, []).append(position)
    return found


@derived
def synchronising_rings(main: Program) -> dict[str, frozenset[int]]:
    """The rings over which each parameter's gradient is reduced before it is used."""
    flow, gradients = flow_of(main), gradients_of(main)
    steps = reductions_by_parameter(main) | {route.parameter: route.steps for route in gradients.routes}
    return {
        parameter: frozenset(operands.ring_of(flow.ops[at]) for at in found if flow.ops[at].kind in REDUCTIONS)
        for parameter, found in steps.items()
    }


@derived
def usual_reduction_count(main: Program) -> int:
    """Over how many rings most gradients are reduced."""
    counts = Counter(len(synchronising_rings(main).get(name, ())) for name in gradients_of(main).updated)
    return max(counts, key=lambda count: (counts[count], count), default=0)


@derived
def broadcasts(startup: Program) -> dict[str, list[int]]:
    """The positions of the startup program's broadcasts, by variable."""
    flow, found = flow_of(startup), dict[str, list[int]]()
    for position in flow.of_kind(Kind.BROADCAST):
        for name in flow.with_members(operands.data_outputs(flow.ops[position])):
            found.setdefault(name, []).append(position)
    return found


def are_joined(context: Context, rings: dict[RankGroup, Collection[int]]) -> bool:
    """Whether these rings connect all the groups' ranks. Unknown rings get the benefit of the doubt."""
    links: dict[object, set[int]] = {}
    for group, ids in rings.items():
        for rank in group.ranks:
            for ring in ids:
                found = context.communicators.of(rank, ring)
                # With some ranks absent, the path between two present ones may lead through them.
                links.setdefault(found if found and None not in found.members else ring, set()).add(rank)
    ranks = {rank for group in rings for rank in group.ranks}
    reached = {min(ranks)}
    while joined := [link for link, members in links.items() if not reached.isdisjoint(members)]:
        for link in joined:
            reached |= links.pop(link)
    return reached >= ranks


def members_of(context: Context, rank: int, ring: int) -> object:
    """Equal for two rings that join the same ranks."""
    startup = context.startups.get(rank)
    if startup is not None and (created := rings_of(startup).get(ring)) and created.endpoints:
        return frozenset(created.endpoints)
    return ring


@derived
def split_parameters(main: Program) -> set[str]:
    """Parameters of which each tensor-parallel rank has a different part. Dumps only show it by how they are used."""
    flow, root, rings = flow_of(main), lineage_of(main).root, model_parallel_rings(main)
    partial: set[int] = set()
    found: set[str] = set()
    for position, op in enumerate(flow.ops if rings else ()):
        if op.phase != "forward" or op.kind is Kind.ALL_REDUCE or op.kind is Kind.ALL_GATHER:
            continue
        reduced_next = any(flow.ops[user].kind is Kind.ALL_REDUCE for user in flow.users(position))
        in_split_region = op.kind in (Kind.SPLIT_INPUT, Kind.SPLIT_LAYER) or not partial.isdisjoint(
            flow.reads[position]
        )
        if in_split_region or reduced_next or operands.integer_attr(op, "ring_id") in rings:
            partial.update(flow.writes[position])
            found.update(flow.name[root[value]] for value in flow.reads[position])
    return found & gradients_of(main).parameters
