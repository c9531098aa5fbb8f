"""An update must leave its parameter placed as it found it, so a replica's gradient must be whole."""

from progdiff.analysis.domain import OWNED, PARTIAL, UNKNOWN, Misuse
from progdiff.analysis.state import State, Update
from progdiff.analysis.updates import early_reductions, partial_terms, why_not_checkable
from progdiff.checks.context import Context
from progdiff.checks.findings import ERROR, WARNING
from progdiff.checks.measured import equals_one_card
from progdiff.checks.rule import Fault, Occurrence, Reports, Rule, Skipped, withdrawn
from progdiff.checks.violations import occurrence_of
from progdiff.ir.kinds import COLLECTIVES, Kind
from progdiff.ir.program import Op
from progdiff.strategies.fp16_allreduce import round_trips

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
SOMETIMES = Fault(
    ERROR,
    "A gradient is synchronised in a branch that some of its updates skip",
    _DRIFT,
    "Put the all-reduce and the update under the same condition.",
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


def _is_handed_out(state: State, update: Update) -> bool:
    flow = state.flow
    buffers = [name for name, members in flow.members.items() if update.parameter in members]
    writers = (at for name in (update.parameter, *buffers) for at in flow.writers.get(name, ()))
    return any(at > update.position and flow.ops[at].kind in (Kind.BROADCAST, Kind.ALL_GATHER) for at in writers)


def _reaches(state: State, update: Update, op: Op) -> bool:
    """Whether it is a collective among the ranks that leave this update to one of them. An unknown ring may be."""
    if op.kind not in COLLECTIVES:
        return False
    axes = state.axes_of(op)
    return not axes or any(term.places[axis] == OWNED for term in update.terms for axis in axes)


def _is_kept_in_step(context: Context, state: State, update: Update) -> bool:
    """Copies that take different batches and stay equal share their gradients somehow, unless one overwrites all."""
    is_spared = update.parameter in context.kept_in_step
    return is_spared and not (partial_terms(state, update) and _is_handed_out(state, update))


def _check_update(context: Context, state: State, update: Update) -> Reports:
    group, parameter = state.group, update.parameter
    reductions = group.reductions_of.get(parameter, [])
    for term in partial_terms(state, update)[:1]:
        axis = term.places.index(PARTIAL)
        if early_reductions(state, update, term):
            return
        if branches := [
            at for at in reductions if at not in term.trail and any(at in own.trail for own in update.terms)
        ]:
            yield SOMETIMES.at(group.at(branches[0], update.position), parameter)
        elif unused := [at for at in reductions if at not in term.trail and axis in state.axes_of(group.flow.ops[at])]:
            yield UNUSED.at(group.at(update.position, unused[0]), parameter)
        elif state.uses[axis].split and term.origin != term.source:
            yield occurrence_of(state.violation(Misuse.PARTIAL_GRADIENT_USED, term.origin, update.position), parameter)
        elif state.uses[axis].split:
            yield LEFT_PARTIAL.at(group.at(update.position, term.origin), parameter, axis=state.mesh.axes[axis].name)
        else:
            yield (OWNER_ALONE if _is_handed_out(state, update) else NEVER).at(group.at(update.position), parameter)
        return
    holders = context.holders[parameter]
    if any(
        context.stage_of(holder) != context.stage_of(group) and parameter in holder.gradients.updated
        for holder in holders
    ):
        if any(not term.crosses_stages and UNKNOWN not in term.places for term in update.terms):
            yield SHARED_WEIGHT.at(group.at(update.position), parameter)
    elif any(OWNED in term.places for term in update.terms):
        for holder in holders:
            is_kept = parameter in holder.flow.persistent and parameter not in holder.gradients.updated
            is_read = holder.flow.entry.get(parameter) in holder.flow.consumers
            is_sent = any(_reaches(state, update, holder.flow.ops[at]) for at in holder.flow.writers.get(parameter, ()))
            if is_kept and is_read and not is_sent and holder.main.traits.has_stable_names:
                yield NOT_SHARED_OUT.at(group.at(update.position), parameter)
    elif not reductions and round_trips(group.main):
        yield POINTLESS_CAST.at(group.at(update.position), parameter)


def check(context: Context) -> Reports:
    for group, state in context.states.items():
        if not state.updates or group.is_local_sgd:
            continue
        skipped = why_not_checkable(state)
        if skipped:
            yield Skipped(skipped)
        for update in state.updates if not skipped or context.has_communication or round_trips(group.main) else ():
            for report in () if group.uses_graph_executor else _check_update(context, state, update):
                yield (
                    withdrawn(report)
                    if isinstance(report, Occurrence) and _is_kept_in_step(context, state, update)
                    else report
                )


RULE = Rule("gradient-not-synchronised", check, is_refuted=equals_one_card)
