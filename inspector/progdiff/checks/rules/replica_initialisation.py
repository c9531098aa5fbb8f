"""Copies of a parameter must start equal: broadcast at startup, and left alone afterwards."""

from progdiff.checks import replicas
from progdiff.checks.context import Context, RankGroup
from progdiff.checks.findings import ERROR, WARNING
from progdiff.checks.rule import NO_STARTUP, Fault, Reports, Rule
from progdiff.ir import operands
from progdiff.ir.flow import Flow, flow_of
from progdiff.ir.kinds import COMMUNICATION, Kind
from progdiff.ir.run import RunRecord
from progdiff.strategies.localsgd import averaging_blocks

_RANDOM = "Unless every rank is given the same seed, the replicas start from different values and never meet."
_CONSTANT = "Its initial value is the same everywhere, but one loaded on a single rank would not be shared."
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


def _is_random(startup: Flow, position: int) -> bool:
    op = startup.ops[position]
    if op.kind is Kind.RANDOM:
        return not operands.has_fixed_seed(op)
    return op.kind not in COMMUNICATION and any(
        _is_random(startup, supplier) for supplier in startup.suppliers(position)
    )


def _replica_rings(context: Context, group: RankGroup, parameter: str) -> tuple[bool, bool]:
    """Whether other ranks keep a copy for data parallelism, and whether for tensor parallelism."""
    ops = group.flow.ops
    reductions = replicas.reductions_by_parameter(group.main).get(parameter, ())
    updaters = sum(len(holder.ranks) for holder in context.holders[parameter] if parameter in holder.gradients.updated)
    in_data = any(ops[at].kind is Kind.ALL_REDUCE for at in reductions) or bool(averaging_blocks(group.main))
    in_model = bool(group.split_rings) and parameter not in replicas.split_parameters(group.main)
    return in_data or (updaters > 1 and not group.split_rings), in_model


def check(context: Context) -> Reports:
    for group in context.groups:
        if group.main.dialect != "desc" or group.uses_graph_executor:
            continue  # these broadcast from Python, outside any program
        if group.startup is None:
            if group.gradients.carried or len(context.mains) > 1:
                yield NO_STARTUP
            continue
        startup, broadcasts = flow_of(group.startup), replicas.broadcasts(group.startup)
        for parameter in sorted(group.gradients.updated):
            in_data, in_model = _replica_rings(context, group, parameter)
            initialisers = [
                at
                for at in startup.writers.get(parameter, ())
                if startup.ops[at].kind not in (Kind.BROADCAST, Kind.COALESCE)
            ]
            if not initialisers or not (in_data or in_model):
                continue
            is_random, shared = _is_random(startup, initialisers[-1]), broadcasts.get(parameter)
            if shared and shared[-1] > initialisers[-1]:
                continue
            fault = INITIALISED_AGAIN if shared else NOT_BROADCAST
            if not is_random and not (shared or broadcasts):
                continue
            if not is_random:
                fault = fault._replace(severity=WARNING, effect=_CONSTANT)
            elif not (in_data or shared):
                fault = fault.graded(WARNING)  # that it is not split is only inferred
            yield fault.at(group.at_startup(initialisers[-1], *(shared or ())[-1:]), parameter)


def _started_equal(run: RunRecord, parameter: str | None) -> bool:
    """A built-in model's weights are loaded, so only a script's own start proves anything."""
    return bool(run.get("script")) and parameter in run.get("measured", {}).get("equal_at_start", ())


RULE = Rule("replica-initialisation", check, is_refuted=_started_equal)
