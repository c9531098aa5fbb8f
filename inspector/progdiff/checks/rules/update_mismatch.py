"""Ranks that hold one parameter must update it in the same way."""

from progdiff.analysis.assume.loss import is_close
from progdiff.analysis.domain import BATCH, REPLICATED, VARYING, Tensor
from progdiff.analysis.ranks import RankGroup
from progdiff.analysis.state import State, Update
from progdiff.analysis.updates import copied_on
from progdiff.checks.context import Context
from progdiff.checks.findings import ERROR
from progdiff.checks.rule import Fault, Reports, Rule
from progdiff.ir.kinds import Kind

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
    "Each rank changes a parameter by its own random numbers or data, outside its update",
    "The replicas drift apart.",
    "Move an initialiser into the startup program, or broadcast the parameter afterwards.",
)


def _own_condition(state: State, update: Update) -> int | None:
    copies = copied_on(state, update)
    for guard in state.flow.guards_of(update.position):
        condition = state.conditions.get(guard)
        if condition and not condition.unproven and any(condition.places[axis] != REPLICATED for axis in copies):
            return guard
    return None


def _settings(group: RankGroup, update: Update) -> dict[str, float | str]:
    op, flow, rate = group.flow.ops[update.position], group.flow, update.rate
    settings: dict[str, float | str] = {"optimizer": op.spec.name}
    settings |= {f"optimizer's {name}": value for name, value in op.attrs.items() if isinstance(value, float)}
    if isinstance(rate, Tensor) and rate.constant is not None:
        settings["learning rate"] = rate.constant
    decays = (
        at for at in flow.consumers.get(flow.entry.get(update.parameter, -1), ()) if flow.ops[at].phase == "optimize"
    )
    for at in decays:
        if flow.ops[at].kind is Kind.SCALE and at < update.position:
            settings["weight decay"] = flow.scale_factor(at) or 0
    return settings


def _shown(value: float | str) -> str:
    return f"{value:.6g}" if isinstance(value, float) else value


def check(context: Context) -> Reports:
    first: dict[tuple[str, int], tuple[RankGroup, Update]] = {}
    for group, state in context.states.items():
        turns: dict[str, int] = {}
        for parameter, position in state.changed_by.items():
            left = state.read(parameter)
            if isinstance(left, Tensor) and not left.unproven and not {BATCH, VARYING}.isdisjoint(left.places):
                yield DRAWN_ANEW.at(group.at(position), parameter)
        for update in state.updates:
            rate, turns[update.parameter] = update.rate, turns.get(update.parameter, 0) + 1
            is_own = isinstance(rate, Tensor) and rate.has_data and not rate.unproven and rate.places != state.whole
            if is_own and not group.is_local_sgd:
                yield OWN_RATE.at(group.at(update.position), update.parameter)
            if (guard := _own_condition(state, update)) is not None:
                yield OWN_CONDITION.at(group.at(update.position, guard), update.parameter)
            other, theirs = first.setdefault((update.parameter, turns[update.parameter]), (group, update))
            own, usual = (_settings(group, update), _settings(other, theirs)) if other is not group else ({}, {})
            for name in [name for name in own if name in usual and own[name] != usual[name]][:1]:
                if not (isinstance(a := own[name], float) and isinstance(b := usual[name], float) and is_close(a, b)):
                    places = group.at(update.position) + other.at(theirs.position)
                    yield DIFFERS.at(
                        places,
                        update.parameter,
                        setting=name,
                        own=_shown(a),
                        usual=_shown(usual[name]),
                        other=other.rank,
                    )


RULE = Rule("update-mismatch", check)
