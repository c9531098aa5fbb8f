"""On which steps each conditional block runs, found by running the program's counters."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from math import isfinite

from progdiff.ir import operands
from progdiff.ir.flow import ENTRY, Flow, flow_of
from progdiff.ir.gradients import gradients_of
from progdiff.ir.kinds import COMMUNICATION, Kind
from progdiff.ir.program import LOSS, Program, derived

MIN_STEPS, MAX_STEPS = 64, 8192
#: A counter is a few ops. A condition that depends on more is computed from the model.
MAX_COUNTER_OPS = 200


@dataclass(frozen=True)
class Schedule:
    """When a block runs. `steps` (counted from 1, over the first `horizon`) is None if data decides."""

    steps: tuple[int, ...] | None
    horizon: int = 0
    period: int | None = None

    @property
    def description(self) -> str:
        if self.period is not None:
            return "every step" if self.period == 1 else f"every {self.period} steps"
        if self.steps is None:
            return "under a condition"
        if not self.steps:
            return "never"
        if self.steps == tuple(range(1, len(self.steps) + 1)):
            return "on the first step" if len(self.steps) == 1 else f"on the first {len(self.steps)} steps"
        return "on steps " + ", ".join(map(str, self.steps[:4])) + ", ..." * (len(self.steps) > 4)


EVERY_STEP = Schedule(None, period=1)


@derived
def initial_values(startup: Program) -> dict[str, float]:
    """The constants that a startup program leaves in its variables."""
    last = {name: op for op in startup.blocks[0].ops for names in op.outputs.values() for name in names}
    values = ((name, operands.constant_value(op)) for name, op in last.items() if op.kind is Kind.CONSTANT)
    return {name: value for name, value in values if value is not None}


def condition_ops(flow: Flow, guards: Iterable[int]) -> list[int]:
    """The guards, and the ops that compute their conditions, short of the model's own ops."""
    found, pending = set[int](), list(guards)
    while pending and len(found) < MAX_COUNTER_OPS:
        position = pending.pop()
        op = flow.ops[position]
        if position in found or (op.role or 0) & LOSS or op.kind in (Kind.UPDATE, Kind.GRADIENT):
            continue
        found.add(position)
        pending.extend(flow.guards_of(position))
        for value in flow.reads[position]:
            name = flow.name[value]
            if name in flow.persistent or flow.producer[value] != ENTRY:
                pending.extend(flow.writers.get(name, ()))
    return sorted(found)


def schedules(main: Program, startup: Program | None) -> dict[int, Schedule]:
    """The schedule of each live block."""
    flow = flow_of(main)
    counters = _counter_ops(main)
    given = initial_values(startup) if startup and counters else {}
    start = {name: given[name] for name in _counter_inputs(main) if name in given}
    key = (schedules, *sorted(start.items()))
    if key not in main.cache:
        main.cache[key] = _simulate(flow, counters, start) | {0: EVERY_STEP}
        if startup is None:
            main.cache[key] |= _from_averaging(main)
    found: dict[int, Schedule] = main.cache[key]
    return found


@derived
def _counter_ops(main: Program) -> list[int]:
    flow = flow_of(main)
    guards = {guard for at in flow.of_kind(Kind.UPDATE, *COMMUNICATION) for guard in flow.guards_of(at)}
    return condition_ops(flow, guards)


@derived
def _counter_inputs(main: Program) -> set[str]:
    flow = flow_of(main)
    return {name for at in _counter_ops(main) for name in flow.ops[at].input_names}


def _from_averaging(main: Program) -> dict[int, Schedule]:
    """Without a startup program, gradient merge's 1/k is the only trace of k."""
    flow = flow_of(main)
    factors: dict[int, set[float | None]] = {}
    for branch in gradients_of(main).accumulators.values():
        for step in branch.steps:
            if flow.ops[step].kind is Kind.SCALE and flow.ops[step].block:
                factors.setdefault(flow.ops[step].block, set()).add(flow.scale_factor(step))
    found = {}
    for block, (factor, *others) in factors.items():
        if factor and not others and 1e-9 < factor < 1 and abs(1 / factor - round(1 / factor)) < 1e-3:
            found[block] = Schedule(None, period=round(1 / factor))
    return found


def _simulate(flow: Flow, counters: list[int], start: dict[str, float]) -> dict[int, Schedule]:
    largest = max((abs(value) for value in start.values() if isfinite(value)), default=0)
    horizon = int(min(max(MIN_STEPS, 4 * largest), MAX_STEPS))
    state: dict[str, float | None] = dict(start)
    taken: dict[int, list[int] | None] = {at: [] for at in counters if flow.ops[at].kind is Kind.BRANCH}
    for step in range(1, horizon + 1):
        runs: dict[int, bool | None] = {}
        for position in counters:
            op, guards = flow.ops[position], flow.guards_of(position)
            reached = runs.get(guards[-1]) if guards else True
            if op.kind is Kind.BRANCH:
                condition = state.get(next(iter(operands.conditions(op)), ""))
                runs[position] = reached and (None if condition is None else bool(condition))
                steps = taken[position]
                if runs[position] is None:
                    taken[position] = None
                elif runs[position] and steps is not None:
                    steps.append(step)
            elif reached is not False and flow.writes[position]:
                state.update(dict.fromkeys(op.output_names, _evaluate(flow, position, state) if reached else None))
    found = {}
    for block, guards in flow.guards.items():
        is_then_branch = guards and flow.ops[guards[-1]].sub_blocks[0] == block
        steps = taken.get(guards[-1]) if is_then_branch else None
        if steps is None or (4 * largest > MAX_STEPS and len(steps) < 3):
            found[block] = Schedule(None)
        else:
            found[block] = Schedule(tuple(steps), horizon, _period(steps, horizon))
    return found


def _period(steps: list[int], horizon: int) -> int | None:
    gaps = {later - earlier for earlier, later in pairwise(steps)}
    period = gaps.pop() if len(gaps) == 1 else None
    return period if period and steps[-1] + period > horizon else None


def _evaluate(flow: Flow, position: int, state: dict[str, float | None]) -> float | None:
    op = flow.ops[position]
    if op.kind is Kind.CONSTANT:
        return operands.constant_value(op)
    given = [state.get(name) for name in op.input_names]
    values = [value for value in given if value is not None]
    if not values or len(values) < len(given):
        return None
    name = op.spec.operator
    try:
        if op.kind in (Kind.CAST, Kind.COPY):
            return values[0]
        if name == "increment":
            return values[0] + float(op.attrs.get("step", 1))
        if op.kind is Kind.SCALE and len(values) == 1:
            return values[0] * float(op.attrs["scale"]) + float(op.attrs.get("bias", 0))
        if name:
            arguments = [bool(value) for value in values] if name.endswith("_") else values
            return float(getattr(operator, name)(*arguments))
    except (ArithmeticError, KeyError, TypeError, ValueError):
        return None
    return None
