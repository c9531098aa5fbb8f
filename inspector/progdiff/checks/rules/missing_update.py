"""Every parameter with a gradient is updated, once, from that gradient."""

from progdiff.checks import replicas
from progdiff.checks.context import Context, RankGroup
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
    "The gradient never reaches the update, which reads {found}",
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


def _check_routes(group: RankGroup) -> Reports:
    flow, gradients = group.flow, group.gradients
    first_update: dict[tuple[str, str, int], int] = {}
    for route in gradients.routes:
        block = flow.ops[route.update].block
        if group.schedules[block].steps == ():
            yield NEVER_RUNS.at(group.at(flow.guards_of(route.update)[-1]), route.parameter)
        earlier = first_update.setdefault((route.parameter, route.gradient, block), route.update)
        if earlier != route.update:
            yield TWICE.at(group.at(route.update, earlier), route.parameter)
        owners = {gradients.owner.get(branch.name) for branch in route.branches}
        sources = [branch.source for branch in route.branches]
        if route.parameter not in gradients.computed or not all(branch.understood for branch in route.branches):
            continue
        if all(
            source == ENTRY or flow.ops[source].kind in (Kind.CONSTANT, Kind.FILL, Kind.COALESCE) for source in sources
        ):
            overwrites = [
                source for source in sources if source != ENTRY and flow.ops[source].kind is not Kind.COALESCE
            ]
            found = "a constant" if overwrites else "a variable that backward has not written"
            yield NO_GRADIENT.at(group.at(route.update, *overwrites), route.parameter, found=found)
        elif None not in owners and route.parameter not in owners:
            yield WRONG_GRADIENT.at(group.at(route.update, *route.steps[:1]), route.parameter)


def check(context: Context) -> Reports:
    if not any(group.gradients.routes for group in context.groups):
        if any(group.flow.of_kind(Kind.GRADIENT) for group in context.groups):
            yield Skipped("the program has a backward pass but no optimizer op")
        return
    for group in context.groups:
        yield from _check_routes(group)
        flow = group.flow
        if any(
            flow.ops[route.update].kind is Kind.UPDATE and route.parameter not in flow.persistent
            for route in group.gradients.routes
        ):
            yield Skipped("the optimizer updates slices of parameters")
            continue
        for parameter, writers in group.gradients.computed.items():
            if parameter in group.gradients.updated:
                continue
            reductions = replicas.reductions_by_parameter(group.main).get(parameter, [])
            updated_elsewhere = any(parameter in holder.gradients.updated for holder in context.holders[parameter])
            is_handed_over = any(flow.ops[at].kind is not Kind.ALL_REDUCE for at in reductions)
            is_borrowed = parameter not in flow.persistent or any(
                flow.ops[at].kind is Kind.BROADCAST for at in flow.writers.get(parameter, ())
            )
            if (is_handed_over or is_borrowed) and (updated_elsewhere or not context.communicators.is_whole_job):
                continue  # its owner updates it
            has_state = any(name.startswith((f"{parameter}_", f"{parameter}@")) for name in flow.persistent)
            fault = NO_UPDATE if reductions or updated_elsewhere or has_state else NO_UPDATE.graded(WARNING)
            yield fault.at(group.at(writers[-1], *reductions[-1:]), parameter)


RULE = Rule("missing-update", check)
