"""Runs each group's step on placements in place of numbers."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Generator

from msgspec.structs import replace

from progdiff.checks.context import Context, RankGroup
from progdiff.checks.exchanges import phase_order
from progdiff.checks.placement import forward
from progdiff.checks.placement.effects import Results, execute
from progdiff.checks.placement.frame import Frame, Outcome
from progdiff.checks.placement.values import VARYING, Doubt, Gradient, Summary, Tensor, Term, Value
from progdiff.ir import operands
from progdiff.ir.kinds import MARKERS, REDUCTIONS, SETUP, TRANSFERS, Kind

_NO_EFFECT = MARKERS | SETUP | {Kind.DECLARE, Kind.ALIAS, Kind.BARRIER}
#: Who sends, on which ring, and how many sends it made there before.
_Channel = tuple[RankGroup, int, int]


def _by_purpose(frame: Frame) -> list[int]:
    """Stages number their axes in their own ways. Values travel with those of data parallelism first."""
    return sorted(range(len(frame.uses)), key=lambda axis: not frame.uses[axis].has_own_batches)


def _reordered(value: Value, axes: list[int]) -> Value:
    if isinstance(value, Gradient) and all(len(term.places) == len(axes) for term in value.terms):
        return Gradient(tuple(replace(term, places=tuple(term.places[at] for at in axes)) for term in value.terms))
    if isinstance(value, Tensor) and len(value.places) == len(axes):
        pooled = frozenset(map(axes.index, value.pooled_over))
        return replace(value, places=tuple(value.places[at] for at in axes), pooled_over=pooled)
    return value


def _received(frame: Frame, position: int, sent: Value | None) -> Value:
    """Only what holds on any mesh is kept, unless the stages have equally many axes."""
    op = frame.flow.ops[position]
    if isinstance(sent, Summary):
        return replace(sent, parts=(), is_incomplete=True)
    if isinstance(sent, Tensor) and len(sent.places) == len(frame.batch):
        return replace(sent, origin=position, missed=(), overcount=None, parameter=None)
    if isinstance(sent, Gradient) and all(len(term.places) == len(frame.batch) for term in sent.terms):
        terms = (
            replace(t, origin=position, source=position, trail=(), repeated=None, accumulations=(), unscalings=())
            for t in sent.terms
        )
        return Gradient(tuple(terms))
    if op.phase == "forward":
        return Tensor(frame.batch, has_data=True, has_weights=True)
    doubt = Doubt("its gradient comes from a stage that was not followed", any(use.split for use in frame.uses))
    return (
        Gradient((Term(frame.batch, None, None, doubt=doubt),)) if op.phase == "backward" else Summary((), None, True)
    )


def _guarded(frame: Frame, position: int, results: Results) -> Results:
    """What is left of an op's results, given that it runs only when its conditions hold."""
    flow, guards = frame.flow, frame.flow.guards_of(position)
    for guard in guards:
        if (condition := frame.outcome.conditions.get(guard)) and condition.places != frame.whole:
            results = {
                n: forward.under_condition(v, condition) if isinstance(v, Tensor) else v for n, v in results.items()
            }
    # A gradient that is zeroed after an overflow is still that gradient on every other step.
    following = bisect_right(frame.updates, position)
    is_update_unconditional = following < len(frame.updates) and not flow.guards_of(frame.updates[following])
    if is_update_unconditional and flow.ops[position].kind in REDUCTIONS:
        # On the steps that skip the branch, the update gets what was there before.
        return {n: v for n, v in results.items() if not isinstance(frame.read(n), Gradient)}
    if following == len(frame.updates) or guards == flow.guards_of(frame.updates[following])[: len(guards)]:
        return results
    return {n: v for n, v in results.items() if isinstance(v, Gradient) or not isinstance(frame.read(n), Gradient)}


def _step(frame: Frame, sent: dict[_Channel, Value]) -> Generator[_Channel, None, None]:
    """Yields whenever it needs what another stage sends."""
    flow, group, context = frame.flow, frame.group, frame.context
    positions = (
        sorted(range(len(flow.ops)), key=lambda at: phase_order(flow.ops[at]))
        if group.runs_by_role
        else range(len(flow.ops))
    )
    turns: Counter[tuple[Kind, int]] = Counter()
    for position in positions:
        op = flow.ops[position]
        if op.kind in _NO_EFFECT:
            continue
        if op.kind in TRANSFERS:
            ring, peer = operands.ring_of(op), context.peer_of(group, op)
            key = peer.rank if peer else -1
            turns[op.kind, key] += 1
            if op.kind is Kind.SEND:
                value = frame.read(op.input_names[0]) if op.input_names else Tensor(frame.batch)
                sent[group, key, turns[op.kind, key]] = _reordered(value, _by_purpose(frame))
                continue
            channel = (peer, group.rank, turns[op.kind, key]) if peer and ring >= 0 else None
            if channel and channel not in sent:
                yield channel
            order = _by_purpose(frame)
            arrived = (
                _reordered(sent[channel], list(map(order.index, range(len(order)))))
                if channel and channel in sent
                else None
            )
            results = dict.fromkeys(op.output_names, _received(frame, position, arrived))
        else:
            results = execute(frame, position)
        results = _guarded(frame, position, results) if op.block else results
        for name, value in results.items():
            if name in frame.parameters and not isinstance(value, list):
                if isinstance(value, Tensor) and VARYING in value.places and not (value.doubt or value.has_data):
                    frame.outcome.drawn_anew[name] = position
                value = frame.parameter(name)
            frame.write(name, value)
        frame.outcome.results[position] = results


def _run_together(frames: list[Frame]) -> None:
    sent: dict[_Channel, Value] = {}
    waiting: dict[Generator[_Channel, None, None], _Channel | None] = {_step(frame, sent): None for frame in frames}
    while waiting:
        # Where stages wait for each other in vain, another rule says so.
        ready = [step for step, channel in waiting.items() if channel is None or channel in sent] or [
            next(iter(waiting))
        ]
        for step in ready:
            if (channel := next(step, None)) is None:
                del waiting[step]
            else:
                waiting[step] = channel


def _carry_over(frame: Frame) -> bool:
    """Note the state that a step leaves different between ranks, where a condition or a rate could read it."""
    flow, before = frame.flow, len(frame.carried)
    if not frame.outcome.conditions:
        return False
    for name in flow.persistent & flow.entry.keys() - frame.parameters - frame.carried.keys():
        value = frame.values.get(name)
        if isinstance(value, Tensor) and value.places != frame.whole and flow.entry[name] in flow.consumers:
            frame.carried[name] = replace(value, constant=None, flaw=None)
    return len(frame.carried) > before


def interpret(context: Context) -> dict[RankGroup, Frame]:
    frames = [Frame(context, group) for group in context.groups]
    _run_together(frames)
    while any([_carry_over(frame) for frame in frames]):  # noqa: C419  every frame must be looked at
        for frame in frames:
            frame.values, frame.outcome = {}, Outcome()
        _run_together(frames)
    return {frame.group: frame for frame in frames}
