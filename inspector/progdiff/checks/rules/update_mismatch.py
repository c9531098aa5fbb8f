"""Ranks that hold one parameter must update it in the same way."""

from progdiff.checks.context import Context, RankGroup
from progdiff.checks.findings import ERROR
from progdiff.checks.placement.factors import is_close
from progdiff.checks.placement.frame import Arrival, Frame
from progdiff.checks.placement.values import REPLICATED, Tensor
from progdiff.checks.rule import Fault, Reports, Rule
from progdiff.ir.kinds import Kind
from progdiff.strategies.localsgd import averaging_blocks

_DRIFT = "The same gradient moves each copy differently, so the replicas drift apart."
DIFFERS = Fault(
    ERROR,
    "The {setting} is {own} here and {usual} on rank {other}",
    _DRIFT,
    "Give every rank the same optimizer and settings.",
)
OWN_RATE = Fault(
    ERROR,
    "The learning rate is computed from each rank's own data",
    _DRIFT,
    "All-reduce what the rate is computed from.",
)
OWN_CONDITION = Fault(
    ERROR,
    "An update runs under a condition that depends on each rank's own data or random numbers",
    "Some ranks make an update that others skip, so the replicas drift apart.",
    "All-reduce the condition before the branch.",
)
DRAWN_ANEW = Fault(
    ERROR,
    "A parameter is filled with each rank's own random numbers in every step",
    "What was learnt is lost, and the replicas differ.",
    "Move its initialiser into the startup program.",
)


def _own_condition(frame: Frame, arrival: Arrival) -> int | None:
    copies = [axis for axis, place in enumerate(frame.places_of(arrival.parameter)) if place is REPLICATED]
    for guard in frame.flow.guards_of(arrival.update):
        condition = frame.outcome.conditions.get(guard)
        if condition and not condition.doubt and any(condition.places[axis] is not REPLICATED for axis in copies):
            return guard
    return None


def _settings(group: RankGroup, arrival: Arrival) -> dict[str, float | str]:
    op, flow, rate = group.flow.ops[arrival.update], group.flow, arrival.rate
    found: dict[str, float | str] = {"optimizer": op.spec.name}
    found |= {f"optimizer's {name}": value for name, value in op.attrs.items() if isinstance(value, float)}
    if isinstance(rate, Tensor) and rate.constant is not None:
        found["learning rate"] = rate.constant
    decays = (
        at for at in flow.consumers.get(flow.entry.get(arrival.parameter, -1), ()) if flow.ops[at].phase == "optimize"
    )
    for at in decays:
        if flow.ops[at].kind is Kind.SCALE and at < arrival.update:
            found["weight decay"] = flow.scale_factor(at) or 0
    return found


def _shown(value: float | str) -> str:
    return f"{value:.6g}" if isinstance(value, float) else value


def check(context: Context) -> Reports:
    first: dict[tuple[str, int], tuple[RankGroup, Arrival]] = {}
    for group, frame in context.frames.items():
        turns: dict[str, int] = {}
        for parameter, position in frame.outcome.drawn_anew.items():
            yield DRAWN_ANEW.at(group.at(position), parameter)
        for arrival in frame.outcome.arrivals:
            rate, turns[arrival.parameter] = arrival.rate, turns.get(arrival.parameter, 0) + 1
            is_own = isinstance(rate, Tensor) and rate.has_data and not rate.doubt and rate.places != frame.whole
            if is_own and not averaging_blocks(group.main):
                yield OWN_RATE.at(group.at(arrival.update), arrival.parameter)
            if (guard := _own_condition(frame, arrival)) is not None:
                yield OWN_CONDITION.at(group.at(arrival.update, guard), arrival.parameter)
            other, theirs = first.setdefault((arrival.parameter, turns[arrival.parameter]), (group, arrival))
            own, usual = (_settings(group, arrival), _settings(other, theirs)) if other is not group else ({}, {})
            for name in [name for name in own if name in usual and own[name] != usual[name]][:1]:
                if not (isinstance(a := own[name], float) and isinstance(b := usual[name], float) and is_close(a, b)):
                    places = group.at(arrival.update) + other.at(theirs.update)
                    yield DIFFERS.at(
                        places,
                        arrival.parameter,
                        setting=name,
                        own=_shown(a),
                        usual=_shown(usual[name]),
                        other=other.rank,
                    )


RULE = Rule("update-mismatch", check)
