"""LocalSGD replaces the per-step all-reduce with an average of every parameter."""

from progdiff.analysis.assume.loss import is_close
from progdiff.analysis.domain import PARTIAL, UNKNOWN, Gradient, Value
from progdiff.analysis.state import State
from progdiff.checks.context import Context
from progdiff.checks.findings import ERROR, WARNING
from progdiff.checks.rule import NO_STARTUP, Fault, Reports, Rule
from progdiff.ir.flow import flow_of
from progdiff.ir.gradients import averaging_blocks
from progdiff.ir.kinds import Kind

PER_STEP = Fault(
    WARNING,
    "LocalSGD is on, but gradients are still all-reduced on every step",
    "No communication is saved: the averaging only adds to it.",
    "Set strategy.without_graph_optimization = False, which leaves the all-reduce out; or use adaptive_localsgd.",
)
NEVER_AVERAGED = Fault(
    ERROR,
    "A parameter is never averaged over the ranks",
    "Its copies are never brought together again.",
    "Average every parameter.",
)
NOT_THE_MEAN = Fault(
    ERROR,
    "Averaging does not leave a parameter at the mean over ranks",
    "The parameter jumps, or the replicas stay apart, at every averaging.",
    "Compute snapshot - all_reduce(snapshot - parameter) / N.",
)
STALE_SNAPSHOT = Fault(
    WARNING,
    "A snapshot is not refreshed after averaging",
    "The ranks exchange ever larger differences, which costs precision.",
    "Assign the averaged parameter to its snapshot.",
)
NO_SNAPSHOT = Fault(
    ERROR,
    "A parameter's snapshot is {problem} at startup",
    "The first averaging starts from a missing or different snapshot on each rank.",
    "Assign each parameter to its snapshot after the startup broadcast.",
)


def _is_the_mean(value: Value | None) -> bool | None:
    """Whether the updated copies have become their mean, with nothing left of the snapshot. None if not followed."""
    if not isinstance(value, Gradient) or any(term.factor is None or UNKNOWN in term.places for term in value.terms):
        return None
    is_mean = all(PARTIAL not in term.places and is_close(term.factor or 0, 1) for term in value.terms)
    return is_mean and all(abs(addend.factor or 0) < 1e-4 for addend in value.addends)


def _check_block(state: State, block: int, snapshots: dict[str, str]) -> Reports:
    group, flow = state.group, state.flow

    def writers_of(name: str | None) -> list[int]:
        return [at for at in flow.writers.get(name or "", ()) if flow.ops[at].block == block]

    for update in state.updates:
        name, writers = update.parameter, [at for at in writers_of(update.parameter) if at > update.position]
        if not any(flow.ops[at].kind is Kind.ALL_REDUCE for at in writers):
            yield NEVER_AVERAGED.at(group.at(*writers, update.position), name)
        elif _is_the_mean(state.results[writers[-1]][name]) is False and state.mesh.is_certain:
            yield NOT_THE_MEAN.at(group.at(*writers), name)
        elif name in snapshots:
            taken = [state.results[at][snapshots[name]] for at in writers_of(snapshots[name])]
            if not taken or (_is_the_mean(taken[-1]) is False and state.mesh.is_certain):
                differs = any(
                    PARTIAL in term.places for own in taken[-1:] if isinstance(own, Gradient) for term in own.terms
                )
                yield STALE_SNAPSHOT.graded(ERROR if differs else WARNING).at(group.at(writers[-1]), name)


def check(context: Context) -> Reports:
    for group, state in context.states.items():
        flow, blocks = group.flow, averaging_blocks(group.main)
        if not blocks:
            continue
        for position, parameters in group.gradients.carried.items():
            if not flow.ops[position].block:
                yield PER_STEP.at(group.at(position), parameters[0])
        subtracted = [flow.ops[at].input_names for at in flow.of_kind(Kind.SUBTRACT) if flow.ops[at].block in blocks]
        snapshots = {
            names[1]: names[0]
            for names in subtracted
            if len(names) == 2 and names[1] in group.gradients.updated and names[0] in flow.persistent
        }
        for block in blocks:
            yield from _check_block(state, block, snapshots)
        if all(
            group.schedules[block].period is None
            and group.schedules[block].steps is not None
            and len(group.schedules[block].steps or ()) < 2
            for block in blocks
        ):
            yield NEVER_AVERAGED.at(
                group.at(*(flow.guards[block][-1] for block in blocks if block)), min(group.gradients.updated)
            )
        if group.startup is None:
            yield NO_STARTUP
            continue
        writers = flow_of(group.startup).writers
        for parameter, snapshot in snapshots.items():
            if snapshot not in writers:
                yield NO_SNAPSHOT.at(
                    group.at(*flow.consumers[flow.entry[snapshot]][:1]), parameter, problem="never taken"
                )
            elif writers[snapshot][-1] < next(
                (at for at in writers.get(parameter, ()) if flow_of(group.startup).ops[at].kind is Kind.BROADCAST), -1
            ):
                yield NO_SNAPSHOT.at(
                    group.at_startup(writers[snapshot][-1]), parameter, problem="taken before the broadcast"
                )


RULE = Rule("localsgd", check)
