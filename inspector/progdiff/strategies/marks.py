"""Which strategies shaped a program, and which of its ops each one inserted."""

from dataclasses import dataclass, field
from typing import Any

from progdiff.ir import operands
from progdiff.ir.flow import Flow, flow_of
from progdiff.ir.job import Job
from progdiff.ir.kinds import COMMUNICATION, SETUP, SYNCS, Kind
from progdiff.ir.names import (
    has_origin,
)
from progdiff.ir.program import LOSS, Program, derived
from progdiff.strategies.registry import all_strategies

#: The settings of an eager script that only its run's record knows.
_UNSEEN_IN_TRACES = {"amp": ("level", "dtype"), "sharding": ("stage",)}


@dataclass
class Marks:
    strategies: set[str] = field(default_factory=set)
    #: For each inserted op, by position: the strategies that claim it, best first, with what it is for.
    claims: dict[int, dict[str, str]] = field(default_factory=dict)

    def add(self, position: int, strategy: str, purpose: str) -> None:
        self.claims.setdefault(position, {}).setdefault(strategy, purpose)


@derived
def marks_of(main: Program) -> Marks:
    marks, flow = Marks(), flow_of(main)
    for strategy in all_strategies().values():
        claims = list(strategy.claims(main))
        if claims:
            marks.strategies.add(strategy.name)
            for position, purpose in (*claims, *strategy.also_claims(main)):
                marks.add(position, strategy.name, purpose)
    _claim_syncs(flow, marks)
    for position in reversed(flow.of_kind(Kind.CONSTANT, Kind.PACK, Kind.DECLARE)):
        users = flow.users(position) if flow.ops[position].kind is not Kind.DECLARE else _readers(flow, position)
        is_loss_gradient = (flow.ops[position].role or 0) & LOSS
        if (
            users
            and not is_loss_gradient
            and position not in marks.claims
            and all(user in marks.claims for user in users)
        ):
            marks.claims[position] = dict(marks.claims[users[0]])
    return marks


def _readers(flow: Flow, declaration: int) -> list[int]:
    return [user for value in flow.reads[declaration] for user in flow.consumers[value] if user != declaration]


def _claim_syncs(flow: Flow, marks: Marks) -> None:
    """A sync has the cause of the communication that it serves."""
    waiting: list[int] = []
    latest: dict[int, int] = {}
    for position in flow.of_kind(*SYNCS, *COMMUNICATION):
        op, served = flow.ops[position], []
        if op.kind is Kind.SYNC_COMPUTE:
            waiting.append(position)
        elif op.kind is Kind.SYNC_COMM:
            served = [(position, latest.get(operands.ring_of(op), -1))]
        else:
            latest[operands.ring_of(op)] = position
            served, waiting = [(sync, position) for sync in waiting], []
        for sync, communication in served:
            for strategy in marks.claims.get(communication, ()):
                marks.add(sync, strategy, "stream syncs")


def startup_marks(startup: Program, main: Program | None) -> Marks:
    """Set-up has the cause of whatever uses its ring or variable in the main program."""
    flow, in_main = flow_of(startup), marks_of(main) if main else Marks()
    marks = Marks(set(in_main.strategies))
    order = {name: found.ring_order for name, found in all_strategies().items() if found.ring_order}
    owners = sorted(order.keys() & in_main.strategies, key=order.__getitem__)
    ring_owners: dict[int, list[str]] = {}
    for position, claims in in_main.claims.items():
        if main and (op := flow_of(main).ops[position]).kind in COMMUNICATION:
            ring_owners.setdefault(operands.ring_of(op), []).extend(name for name in claims if name in order)
    states = [(found.state, name) for name, found in all_strategies().items() if found.state]
    for position, op in reversed(list(enumerate(flow.ops))):
        if op.kind is Kind.GRAPH_COMM_INIT:
            marks.add(position, "data_parallel", "communicator set-up")
        elif op.kind in SETUP | COMMUNICATION | SYNCS:
            purpose = "parameter broadcasts" if op.kind is Kind.BROADCAST else "communicator set-up"
            for name in (*ring_owners.get(operands.ring_of(op), ()), *owners):
                marks.add(position, name, purpose)
        elif stored := [name for name in op.output_names if name in flow.persistent]:
            for state, name in states:
                if has_origin(stored[0], state) and (main is None or name in in_main.strategies):
                    marks.add(position, name, "initial values of its state")
        elif (users := flow.users(position)) and users[0] in marks.claims:
            marks.claims[position] = dict(marks.claims[users[0]])
    marks.strategies.update(name for claims in marks.claims.values() for name in claims)
    return marks


def marks_in(job: Job, program: Program) -> Marks:
    return startup_marks(program, job.program("main", program.rank)) if program.name == "startup" else marks_of(program)


def detect(job: Job) -> dict[str, dict[str, Any]]:
    """The strategies that left a mark on any rank, with their settings."""
    found: dict[str, dict[str, Any]] = {}
    seen: set[int] = set()
    for program in job.programs:
        if program.name == "startup":
            if not job.named("main"):
                found |= {name: {} for name in startup_marks(program, None).strategies}
            elif any(op.kind is Kind.GRAPH_COMM_INIT for op in program.blocks[0].ops):
                found.setdefault("data_parallel", {})
        elif id(program.cache) not in seen:
            seen.add(id(program.cache))
            for name in marks_of(program).strategies:
                settings = all_strategies()[name].settings(program, job.program("startup", program.rank))
                known = {key: value for key, value in settings.items() if value is not None}
                found[name] = known | found.get(name, {})
    if job.run and job.run.get("mode") == "eager":
        for name, keys in _UNSEEN_IN_TRACES.items():
            asked = job.run.get("strategies", {}).get("settings", {}).get(name, {})
            if name in found or (name == "sharding" and asked):
                found[name] = found.get(name, {}) | {key: asked[key] for key in keys if key in asked}
    return {name: found[name] for name in all_strategies() if name in found}
