"""Runs each group's startup program, and then its step until the state that it leaves no longer changes."""

from collections import Counter
from collections.abc import Generator

from msgspec.structs import replace

from progdiff.analysis.assume.layout import Layout
from progdiff.analysis.domain import UNKNOWN, Gradient, Summary, Tensor, Value
from progdiff.analysis.ops import backward
from progdiff.analysis.ops.branches import Branches
from progdiff.analysis.ops.dispatch import execute
from progdiff.analysis.ranks import RankGroup, Ranks
from progdiff.analysis.state import State
from progdiff.ir.kinds import COMMUNICATION, MARKERS, SETUP, TRANSFERS, Kind
from progdiff.ir.names import is_gradient
from progdiff.ir.traffic import phase_order, runs_by_role

_NO_EFFECT = MARKERS | SETUP | {Kind.DECLARE, Kind.ALIAS, Kind.BARRIER}
#: With these, sharding and AMP hand a parameter's own values around.
_MOVES = COMMUNICATION | {Kind.UNTRACED, Kind.COALESCE, Kind.COPY, Kind.CAST, Kind.UNPACK}
#: Who sends, to which rank, and how many sends it made to it before.
_Channel = tuple[RankGroup, int, int]


def _by_purpose(state: State) -> list[int]:
    """Stages number their axes in their own ways. Values travel with those of data parallelism first."""
    return sorted(range(len(state.uses)), key=lambda axis: not state.uses[axis].has_own_batches)


def _reordered(value: Value, axes: list[int]) -> Value:
    if isinstance(value, Gradient) and all(len(term.places) == len(axes) for term in value.terms):
        return Gradient(tuple(replace(term, places=tuple(term.places[at] for at in axes)) for term in value.terms))
    if isinstance(value, Tensor) and len(value.places) == len(axes):
        pooled = frozenset(map(axes.index, value.pooled_over))
        return replace(value, places=tuple(value.places[at] for at in axes), pooled_over=pooled)
    return value


def _received(state: State, position: int, sent: Value | None) -> Value:
    """What was sent, if that is known and the stages have equally many axes."""
    order, phase = _by_purpose(state), state.flow.ops[position].phase
    sent = sent and _reordered(sent, [order.index(axis) for axis in range(len(order))])
    if isinstance(sent, Tensor) and len(sent.places) == len(order):
        return replace(sent, origin=position, missed=(), overcount=None, parameter=None)
    if isinstance(sent, Gradient) and all(len(term.places) == len(order) for term in sent.terms):
        return sent.changed(
            lambda t: replace(
                t, origin=position, source=position, trail=(), repeated=None, accumulations=(), unscalings=()
            )
        )
    if isinstance(sent, Summary) or phase not in ("forward", "backward"):
        return Summary((), sent.root if isinstance(sent, Summary) else None, is_incomplete=True)
    if phase == "forward":
        return Tensor(state.batch, has_data=True, has_weights=True)
    return backward.untracked(state, "its gradient comes from a stage that was not followed")


def _write(state: State, position: int, name: str, value: Value) -> None:
    kind = state.flow.ops[position].kind
    if name in state.parameters and isinstance(value, Tensor) and kind is not Kind.UPDATE:
        is_moved = (
            kind in _MOVES
            and value.constant is None
            and (value.unproven or value.has_data or value.places == state.whole)
        )
        # Neither a batch norm's statistics nor the slices that sharding cuts are trained parameters.
        is_trained = name in state.group.gradients.updated and name in state.flow.persistent
        if not is_trained or (not value.excess and (value.parameter == name or is_moved)):
            value = state.parameter(name)
            if kind is Kind.SCALE:  # it has undone an excess
                state.changed_by.pop(name, None)
        else:
            state.changed_by[name] = position
            value = replace(value, parameter=name)
    state.write(name, value)


def _take_gradients_as_data(state: State, position: int) -> None:
    """Adversarial training moves weights or inputs along a gradient, and runs the model on them."""
    for name in state.flow.ops[position].input_names:
        if isinstance(state.values.get(name), (Gradient, Summary)) and not is_gradient(name):
            places, parameter = (UNKNOWN,) * len(state.whole), name if name in state.parameters else None
            reason = "the model runs on values that were computed from gradients"
            state.write(name, Tensor(places, unproven=reason, has_data=True, has_weights=True, parameter=parameter))


def _run(state: State, sent: dict[_Channel, Value]) -> Generator[_Channel, None, None]:
    """Yields whenever it needs what another stage sends."""
    flow, group, branches, turns = state.flow, state.group, Branches(state), Counter[tuple[Kind, int]]()
    positions = list(range(len(flow.ops)))
    if runs_by_role(state.program):
        positions.sort(key=lambda at: phase_order(flow.ops[at]))
    for position in positions:
        op = flow.ops[position]
        if op.kind in _NO_EFFECT:
            continue
        branches.go_to(op.block)
        if op.kind in TRANSFERS:
            peer = state.ranks.peer_of(group, op)
            key = peer.rank if peer else -1
            turns[op.kind, key] += 1
            if op.kind is Kind.SEND:
                value = state.read(op.input_names[0]) if op.input_names else Tensor(state.batch)
                sent[group, key, turns[op.kind, key]] = _reordered(value, _by_purpose(state))
                continue
            if (channel := (peer, group.rank, turns[op.kind, key]) if peer else None) and channel not in sent:
                yield channel
            results = dict.fromkeys(op.output_names, _received(state, position, sent.get(channel) if channel else None))
        else:
            if op.phase == "forward" and state.program.traits.is_recorded and op.kind not in COMMUNICATION:
                _take_gradients_as_data(state, position)
            results = execute(state, position)
        for name, value in results.items():
            _write(state, position, name, value)
        state.results[position] = results
        if op.phase == "backward" and any(isinstance(value, Gradient) for value in results.values()):
            backward.note_if_dropped(state, position)
    branches.go_to(0)


def _run_together(states: list[State]) -> None:
    sent: dict[_Channel, Value] = {}
    waiting: dict[Generator[_Channel, None, None], _Channel | None] = {_run(state, sent): None for state in states}
    while waiting:
        ready = [run for run, channel in waiting.items() if channel is None or channel in sent]
        for run in ready or [next(iter(waiting))]:  # where stages wait for each other in vain, a rule says so
            if (channel := next(run, None)) is None:
                del waiting[run]
            else:
                waiting[run] = channel


def _carry_over(state: State) -> bool:
    """Notes the state that a step leaves different between ranks, and that an op other than its writer reads."""
    flow, before = state.flow, len(state.carried)
    for name in flow.persistent & flow.entry.keys() - state.parameters - state.carried.keys():
        value, readers = state.values.get(name), flow.consumers.get(flow.entry[name], ())
        matters = state.conditions or not set(readers) <= set(flow.writers.get(name, ()))
        if isinstance(value, Tensor) and value.places != state.whole and matters:
            state.carried[name] = replace(value, constant=None, violation=None)
    return len(state.carried) > before


def interpret(ranks: Ranks) -> dict[RankGroup, State]:
    states = [State(ranks, group, Layout(ranks, group), group.main) for group in ranks.groups]
    for state in states:
        if state.group.startup:
            startup = State(ranks, state.group, state.layout, state.group.startup)
            _run_together([startup])
            state.start = startup.values
    _run_together(states)
    while sum(map(_carry_over, states)):
        for state in states:
            state.reset()
        _run_together(states)
    return {state.group: state for state in states}
