"""Copies of a parameter must start equal: broadcast at startup, and left alone afterwards."""

from progdiff.analysis.domain import REPLICATED, Tensor
from progdiff.analysis.state import State
from progdiff.analysis.updates import copied_on
from progdiff.checks.context import Context
from progdiff.checks.findings import ERROR, WARNING
from progdiff.checks.measured import started_equal
from progdiff.checks.rule import NO_STARTUP, Fault, Reports, Rule
from progdiff.ir import operands
from progdiff.ir.flow import flow_of
from progdiff.ir.kinds import Kind

_RANDOM = "Unless every rank is given the same seed, the replicas start from different values and never meet."
_CONSTANT = "Its initial value is the same everywhere, but one loaded on a single rank would not be shared."
_DIFFERENT = "The ranks initialise it with different seeds or values, so the replicas never meet."
NOT_BROADCAST = Fault(
    ERROR,
    "A replicated parameter is not broadcast at startup",
    _RANDOM,
    "Broadcast it from one rank after its initialiser.",
)
INITIALISED_AGAIN = Fault(
    ERROR,
    "A parameter is initialised again after its broadcast",
    _RANDOM,
    "Put the broadcast after the last initialiser.",
)


def _check_parameter(context: Context, state: State, parameter: str, axis: int) -> Reports:
    """Other ranks on the axis keep a copy."""
    group, start = state.group, state.start.get(parameter)
    if group.startup is None or not isinstance(start, Tensor) or start.unproven or start.origin < 0:
        return
    startup, differs = flow_of(group.startup), start.places[axis] != REPLICATED
    initialiser = startup.ops[start.origin]
    shared = {
        name
        for name, rings in group.broadcast_rings.items()
        for ring in rings
        if axis in state.mesh.spans.get(ring, ())
    }
    broadcasts = [at for at in startup.writers.get(parameter, ()) if startup.ops[at].kind is Kind.BROADCAST]
    is_late = parameter in shared and bool(broadcasts) and broadcasts[-1] < start.origin
    fault = INITIALISED_AGAIN if is_late else NOT_BROADCAST
    if not differs and (not shared or (parameter in shared and not is_late)):
        return
    if not differs:
        is_known = state.layout.peers[axis] or start.constant is not None or context.communicators.is_whole_job
        fault = fault._replace(severity=WARNING, effect=_CONSTANT if is_known else _RANDOM)
    elif not operands.draws_random_numbers(initialiser) or operands.has_fixed_seed(initialiser):
        fault = fault._replace(effect=_DIFFERENT)
    elif not state.uses[axis].has_own_batches and not is_late:
        fault = fault.graded(WARNING)  # that it is not split is only inferred
    yield fault.at(group.at_startup(start.origin, *broadcasts[-1:]), parameter)


def check(context: Context) -> Reports:
    for group, state in context.states.items():
        if not group.main.traits.is_set_up_by_startup or group.uses_graph_executor:
            continue  # these broadcast from Python, outside any program
        if group.startup is None:
            if group.gradients.carried or len(context.mains) > 1:
                yield NO_STARTUP
            continue
        for update in state.updates:
            for axis in copied_on(state, update) if not any(term.violation for term in update.terms) else ():
                yield from _check_parameter(context, state, update.parameter, axis)


RULE = Rule("replica-initialisation", check, is_refuted=lambda run, report: report.variable in started_equal(run))
