"""An update must leave its parameter placed as it found it, so a replica's gradient must be whole."""

from progdiff.checks.context import Context
from progdiff.checks.findings import ERROR, WARNING
from progdiff.checks.placement.frame import Arrival, Frame
from progdiff.checks.placement.values import OWNED, PARTIAL, Slip, Term
from progdiff.checks.rule import GRAPH_EXECUTOR, Fault, Occurrence, Reports, Rule, Skipped, withdrawn
from progdiff.checks.rules.placement import occurrence_of
from progdiff.ir.kinds import Kind
from progdiff.strategies.fp16_allreduce import round_trips
from progdiff.strategies.localsgd import averaging_blocks

_DRIFT = "Each rank trains on its own gradient, so the replicas drift apart."
NEVER = Fault(
    ERROR,
    "Gradients are never synchronised across ranks",
    _DRIFT,
    "Fleet applied no strategy that all-reduces these gradients. Switch off the one that displaced data parallelism "
    "(`progdiff run` names it), or restore the all-reduce.",
)
OWNER_ALONE = Fault(
    ERROR,
    "A parameter is updated from one rank's part of its gradient, and then sent to the others",
    "The copies stay equal, but the other ranks' samples never count.",
    "Reduce this gradient before the update. Sharding reduces a buffer only once all its parameters have one, so "
    "look for one that the loss does not use.",
)
UNUSED = Fault(
    ERROR,
    "The update does not use the synchronised gradient",
    _DRIFT,
    "Put the all-reduce before the update, and make the update read its result.",
)
SHARED_WEIGHT = Fault(
    ERROR,
    "A weight shared by pipeline stages has no gradient sync between them",
    "Each stage updates its copy with part of the gradient, so the copies drift apart.",
    "All-reduce this gradient over the stages that share the weight, or give each stage a weight of its own.",
)
POINTLESS_CAST = Fault(
    WARNING,
    "Gradients are cast for an fp16 all-reduce, but no all-reduce follows",
    "On more than one rank, the replicas drift apart.",
    "Switch fp16_allreduce off.",
)
LEFT_PARTIAL = Fault(
    ERROR,
    "A replicated weight's gradient is left partial: each rank of {axis} holds only its part of the sum",
    _DRIFT,
    "All-reduce this gradient over those ranks too, as the weights outside the split layers of sequence or expert "
    "parallelism need.",
)
NOT_SHARED_OUT = Fault(
    ERROR,
    "Only one rank updates a parameter, and it is never sent to the others",
    "They keep computing with its initial value.",
    "Broadcast the parameter from the rank that updates it.",
)


def why_not_checkable(frame: Frame) -> Skipped | None:
    context, group = frame.context, frame.group
    silent = not context.has_communication
    if group.uses_graph_executor or (silent and group.startup is None and group.main.legacy):
        return GRAPH_EXECUTOR
    if silent and group.startup is None and group.main.legacy is None:
        return Skipped("no startup program, and the dump does not say which Paddle wrote it")
    if silent and group.main.dialect == "pir" and len(context.mains) > 1:
        return Skipped("the PIR programs hold no communication, and do not say whether their data is sharded")
    if len(context.mains) == 1 and not frame.mesh.axes and (context.job.run or {}).get("world_size") != 1:
        return Skipped("only one rank's dump is here, and one process needs no all-reduce")
    return None


def partial_terms(frame: Frame, arrival: Arrival) -> list[Term]:
    """Under LocalSGD each rank applies its own gradient on purpose."""
    if averaging_blocks(frame.group.main) or why_not_checkable(frame):
        return []
    return [t for t in arrival.terms if PARTIAL in t.places and not t.flaw and not (t.doubt and t.doubt.is_total)]


def early_reductions(frame: Frame, arrival: Arrival, term: Term) -> list[int]:
    """The reductions that were meant for this gradient, but ran before this contribution was there."""
    meant = [at for at in frame.group.reductions_of.get(arrival.parameter, ()) if at not in term.trail]
    others = {at for other in arrival.terms for at in other.trail if frame.flow.ops[at].kind is Kind.ALL_REDUCE}
    last_write = max(
        (
            at
            for at in frame.flow.writers.get(frame.group.gradient_of(arrival), ())
            if at < arrival.update and frame.flow.ops[at].kind is Kind.ADD
        ),
        default=-1,
    )
    return [at for at in meant if at < max(term.source, last_write) or at in others]


def _is_handed_out(frame: Frame, arrival: Arrival) -> bool:
    flow = frame.flow
    buffers = [name for name, members in flow.members.items() if arrival.parameter in members]
    writers = (at for name in (arrival.parameter, *buffers) for at in flow.writers.get(name, ()))
    return any(at > arrival.update and flow.ops[at].kind in (Kind.BROADCAST, Kind.ALL_GATHER) for at in writers)


def _is_kept_in_step(frame: Frame, arrival: Arrival) -> bool:
    """Copies that take different batches and stay equal share their gradients somehow, unless one overwrites all."""
    is_spared = arrival.parameter in frame.context.kept_in_step
    return is_spared and not (partial_terms(frame, arrival) and _is_handed_out(frame, arrival))


def _check_arrival(context: Context, frame: Frame, arrival: Arrival) -> Reports:
    group, parameter = frame.group, arrival.parameter
    reductions = group.reductions_of.get(parameter, [])
    for term in partial_terms(frame, arrival)[:1]:
        axis = term.places.index(PARTIAL)
        if early_reductions(frame, arrival, term):
            return
        if unused := [at for at in reductions if at not in term.trail and axis in frame.axes_of(group.flow.ops[at])]:
            yield UNUSED.at(group.at(arrival.update, unused[0]), parameter)
        elif frame.uses[axis].split and term.origin != term.source:
            yield occurrence_of(frame.flaw(Slip.PARTIAL_GRADIENT_USED, term.origin, arrival.update), parameter)
        elif frame.uses[axis].split:
            yield LEFT_PARTIAL.at(group.at(arrival.update, term.origin), parameter, axis=frame.mesh.axes[axis].name)
        else:
            yield (OWNER_ALONE if _is_handed_out(frame, arrival) else NEVER).at(group.at(arrival.update), parameter)
        return
    holders = context.holders[parameter]
    if any(
        context.stage_of(holder) != context.stage_of(group) and parameter in holder.gradients.updated
        for holder in holders
    ):
        if any(not term.crosses_stages and not (term.doubt and term.doubt.is_total) for term in arrival.terms):
            yield SHARED_WEIGHT.at(group.at(arrival.update), parameter)
    elif any(OWNED in term.places for term in arrival.terms):
        for holder in holders:
            is_kept = parameter in holder.flow.persistent and parameter not in holder.gradients.updated
            is_read = holder.flow.entry.get(parameter) in holder.flow.consumers
            if is_kept and is_read and parameter not in holder.flow.writers and holder.main.dialect == "desc":
                yield NOT_SHARED_OUT.at(group.at(arrival.update), parameter)
    elif not reductions and round_trips(group.main):
        yield POINTLESS_CAST.at(group.at(arrival.update), parameter)


def check(context: Context) -> Reports:
    for group, frame in context.frames.items():
        if not frame.outcome.arrivals or averaging_blocks(group.main):
            continue
        skipped = why_not_checkable(frame)
        if skipped:
            yield skipped
        for arrival in (
            frame.outcome.arrivals if not skipped or context.has_communication or round_trips(group.main) else ()
        ):
            for report in () if group.uses_graph_executor else _check_arrival(context, frame, arrival):
                yield (
                    withdrawn(report) if isinstance(report, Occurrence) and _is_kept_in_step(frame, arrival) else report
                )


RULE = Rule("gradient-not-synchronised", check)
