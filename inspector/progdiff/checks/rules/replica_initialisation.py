"""Copies of a parameter must start equal: broadcast at startup, and left alone afterwards."""

from progdiff.checks.context import Context, RankGroup
from progdiff.checks.findings import ERROR, WARNING
from progdiff.checks.placement.frame import Frame
from progdiff.checks.placement.values import OWNED, REPLICATED
from progdiff.checks.rule import NO_STARTUP, Fault, Occurrence, Reports, Rule
from progdiff.ir import operands
from progdiff.ir.flow import Flow, flow_of
from progdiff.ir.kinds import COMMUNICATION, MARKERS, Kind
from progdiff.ir.run import RunRecord

_RANDOM = "Unless every rank is given the same seed, the replicas start from different values and never meet."
_CONSTANT = "Its initial value is the same everywhere, but one loaded on a single rank would not be shared."
_DIFFERENT = "The ranks initialise it with different seeds or values, so the replicas never meet."
_KEEPS_THE_VALUE = MARKERS | {Kind.BROADCAST, Kind.COALESCE, Kind.ALIAS}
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


def _draws(startup: Flow, position: int) -> list[int]:
    """The random ops that an initial value comes from."""
    op = startup.ops[position]
    if op.kind is Kind.RANDOM or op.kind in COMMUNICATION:
        return [position] * (op.kind is Kind.RANDOM)
    return [draw for supplier in startup.suppliers(position) for draw in _draws(startup, supplier)]


def _initialiser(startup: Flow, parameter: str) -> int | None:
    writers = startup.writers.get(parameter, ())
    return next((at for at in reversed(writers) if startup.ops[at].kind not in _KEEPS_THE_VALUE), None)


def _start_of(group: RankGroup, parameter: str) -> object:
    """Equal on two ranks if they start with the same values. None if that depends on the script's own seed."""
    startup = flow_of(group.startup) if group.startup else None
    if startup is None or (at := _initialiser(startup, parameter)) is None:
        return None
    seeds = [operands.fixed_seed(startup.ops[draw]) for draw in _draws(startup, at)]
    return (*seeds, operands.constant_value(startup.ops[at])) if all(seeds) else None


def _check_parameter(context: Context, frame: Frame, parameter: str, axes: list[int]) -> Reports:
    """`axes` are those on which other ranks keep a copy."""
    group = frame.group
    assert group.startup is not None
    startup = flow_of(group.startup)
    if (initialiser := _initialiser(startup, parameter)) is None:
        return
    shared = [at for at in startup.writers.get(parameter, ()) if startup.ops[at].kind is Kind.BROADCAST]
    shared += [
        at
        for at in startup.writers.get(startup.buffer_of.get(parameter, ""), ())
        if startup.ops[at].kind is Kind.BROADCAST
    ]
    reached = {axis for at in shared if at > initialiser for axis in frame.axes_of(startup.ops[at])}
    for axis in [axis for axis in axes if axis not in reached][:1]:
        peers = {context.group_of[rank] for rank in context.mains.keys() & frame.mesh.axes[axis].members}
        own, is_late = _start_of(group, parameter), any(at < initialiser for at in shared)
        fault = INITIALISED_AGAIN if is_late else NOT_BROADCAST
        if own is not None and any(_start_of(peer, parameter) not in (own, None) for peer in peers):
            fault = fault._replace(effect=_DIFFERENT)
        elif own is not None and not any(
            axis in frame.mesh.spans.get(ring, ()) for rings in group.broadcast_rings.values() for ring in rings
        ):
            return
        elif own is not None:
            fault = fault._replace(
                severity=WARNING,
                effect=_CONSTANT
                if len(peers) > 1 or not _draws(startup, initialiser) or context.communicators.is_whole_job
                else _RANDOM,
            )
        elif not frame.uses[axis].has_own_batches and not is_late:
            fault = fault.graded(WARNING)  # that it is not split is only inferred
        yield fault.at(group.at_startup(initialiser, *shared[-1:]), parameter)


def check(context: Context) -> Reports:
    for group, frame in context.frames.items():
        if group.main.dialect != "desc" or group.uses_graph_executor:
            continue  # these broadcast from Python, outside any program
        if group.startup is None:
            if group.gradients.carried or len(context.mains) > 1:
                yield NO_STARTUP
            continue
        for arrival in frame.outcome.arrivals:
            places = frame.places_of(arrival.parameter)
            kept = [
                axis
                for axis, place in enumerate(places)
                if place is REPLICATED and not any(t.places[axis] is OWNED or t.flaw for t in arrival.terms)
            ]
            yield from _check_parameter(context, frame, arrival.parameter, kept)


def _started_equal(run: RunRecord, occurrence: Occurrence) -> bool:
    """A built-in model's weights are loaded, so only a script's own start proves anything."""
    return bool(run.get("script")) and occurrence.variable in run.get("measured", {}).get("equal_at_start", ())


RULE = Rule("replica-initialisation", check, is_refuted=_started_equal)
