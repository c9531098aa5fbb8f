"""Every parameter with a gradient is updated, once, from that gradient."""

from progdiff.analysis.domain import Tensor
from progdiff.analysis.ranks import RankGroup
from progdiff.analysis.state import State
from progdiff.checks.context import Context
from progdiff.checks.findings import ERROR, WARNING
from progdiff.checks.rule import Fault, Reports, Rule, Skipped
from progdiff.ir.flow import ENTRY
from progdiff.ir.kinds import Kind

NO_UPDATE = Fault(
    ERROR,
    "A parameter has a gradient but no update",
    "It keeps its initial value here.",
    "Pass it to the optimizer; or, to freeze it, set stop_gradient so that no gradient is computed.",
)
NO_GRADIENT = Fault(
    ERROR,
    "The gradient never reaches the update, which reads {read}",
    "The parameter does not learn.",
    "Make the update read the gradient that backward wrote, and reset any accumulator after the update.",
)
WRONG_GRADIENT = Fault(
    ERROR,
    "An update reads another parameter's gradient",
    "The parameter is trained in the wrong direction.",
    "Pair each parameter with its own gradient.",
)
TWICE = Fault(
    ERROR,
    "A parameter is updated twice in one step",
    "It trains at twice the rate.",
    "Call minimize once for each parameter.",
)
NEVER_RUNS = Fault(
    ERROR,
    "The condition around the optimizer is never true",
    "No parameter is ever updated.",
    "Check the step counter and its constants in the startup program.",
)


def _check_updates(state: State) -> Reports:
    group, flow = state.group, state.flow
    first_update: dict[tuple[str, str, int], int] = {}
    for update in state.updates:
        parameter, block, gradient = update.parameter, flow.ops[update.position].block, update.gradient
        if group.schedules[block].steps == ():
            yield NEVER_RUNS.at(group.at(flow.guards_of(update.position)[-1]), parameter)
        earlier = first_update.setdefault((parameter, gradient, block), update.position)
        if earlier != update.position:
            yield TWICE.at(group.at(update.position, earlier), parameter)
        if parameter not in group.gradients.computed:
            continue
        owners, writer = {term.owner for term in update.terms}, flow.last_writer(gradient, update.position)
        if (
            isinstance(update.given, Tensor)
            and not update.given.unproven
            and not (update.given.has_weights and writer != ENTRY)
        ):
            if writer != ENTRY and flow.ops[writer].kind in (Kind.CONSTANT, Kind.FILL):
                yield NO_GRADIENT.at(group.at(update.position, writer), parameter, read="a constant")
            else:
                read = "a variable that backward has not written"
                yield NO_GRADIENT.at(group.at(update.position), parameter, read=read)
        elif owners and None not in owners and parameter not in owners:
            yield WRONG_GRADIENT.at(group.at(update.position), parameter)


def _is_updated_in_another_step(context: Context, group: RankGroup, parameter: str) -> bool:
    """A trace shows one step, and a script need not call each optimizer in all of them."""
    moved = (context.job.run or {}).get("measured", {}).get("equal_throughout", ())
    return parameter in context.updated_by_other_programs or (group.main.traits.is_recorded and parameter in moved)


def check(context: Context) -> Reports:
    if not any(group.gradients.routes for group in context.groups):
        if any(group.flow.of_kind(Kind.GRADIENT) for group in context.groups):
            yield Skipped("the program has a backward pass but no optimizer op")
        return
    for group, state in context.states.items():
        yield from _check_updates(state)
        flow = group.flow
        if any(
            flow.ops[route.update].kind is Kind.UPDATE and route.parameter not in flow.persistent
            for route in group.gradients.routes
        ):
            yield Skipped("the optimizer updates slices of parameters")
            continue
        for parameter, writers in group.gradients.computed.items():
            if parameter in group.gradients.updated or _is_updated_in_another_step(context, group, parameter):
                continue
            reductions = group.reductions_of.get(parameter, [])
            updated_elsewhere = any(parameter in holder.gradients.updated for holder in context.holders[parameter])
            is_handed_over = any(flow.ops[at].kind is not Kind.ALL_REDUCE for at in reductions)
            writes = (*flow.writers.get(parameter, ()), *flow.writers.get(flow.buffer_of.get(parameter, ""), ()))
            is_borrowed = parameter not in flow.persistent or any(flow.ops[at].kind is Kind.BROADCAST for at in writes)
            if (is_handed_over or is_borrowed) and (updated_elsewhere or not context.communicators.is_whole_job):
                continue  # its owner updates it
            has_state = any(name.startswith((f"{parameter}_", f"{parameter}@")) for name in flow.persistent)
            fault = NO_UPDATE if reductions or updated_elsewhere or has_state else NO_UPDATE.graded(WARNING)
            yield fault.at(group.at(writers[-1], *reductions[-1:]), parameter)


RULE = Rule("missing-update", check)
