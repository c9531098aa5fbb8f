"""A collective may stand under a condition only if every rank computes the same answer."""

from progdiff.checks.context import Context, RankGroup
from progdiff.checks.findings import ERROR
from progdiff.checks.rule import Fault, Reports, Rule
from progdiff.ir import operands
from progdiff.ir.flow import ENTRY
from progdiff.ir.kinds import COLLECTIVES, Kind

RANK_LOCAL = Fault(
    ERROR,
    "A collective runs under a condition that depends on each rank's own {source}",
    "On the first step that the ranks disagree, the job hangs.",
    "All-reduce or broadcast the condition before the branch, or move the collective out of it.",
)
_MAKES_EQUAL = (Kind.ALL_REDUCE, Kind.BROADCAST, Kind.ALL_GATHER)


def _local_source(group: RankGroup, guard: int) -> str | None:
    """What, if anything, makes a condition differ between ranks."""
    flow = group.flow
    seen, pending = {guard}, [guard]
    while pending:
        position = pending.pop()
        op = flow.ops[position]
        if op.kind in _MAKES_EQUAL and operands.ring_of(op) not in group.split_rings:
            continue
        if op.kind in (Kind.FEED, Kind.RECV):
            return "data"
        if operands.draws_random_numbers(op) and not operands.has_fixed_seed(op):
            return "random numbers"
        earlier = set(flow.guards_of(position))
        for name in (flow.name[value] for value in flow.reads[position]):
            writer = max(flow.last_writer(alias, position) for alias in (name, flow.buffer_of.get(name, name)))
            if name in group.gradients.parameters:
                continue
            if writer == ENTRY and name not in flow.persistent and name not in flow.writers:
                return f"data ({name})"
            # State carries over from the step before, and a write in a branch may not have happened.
            earlier.update(flow.writers.get(name, ()) if writer == ENTRY or flow.ops[writer].block else [writer])
        pending += earlier - seen
        seen |= earlier
    return None


def check(context: Context) -> Reports:
    for group in context.groups:
        flow, sources = group.flow, dict[int, str | None]()
        for position in flow.of_kind(*COLLECTIVES):
            op = flow.ops[position]
            if not op.block or operands.ring_of(op) in group.split_rings:
                continue  # ranks that split a layer work on the same batch
            for guard in flow.guards_of(position):
                if guard not in sources:
                    sources[guard] = _local_source(group, guard)
                    if sources[guard]:
                        condition = next(iter(operands.conditions(flow.ops[guard])), None)
                        yield RANK_LOCAL.at(group.at(position, guard), condition, source=sources[guard])


RULE = Rule("conditional-collective", check)
