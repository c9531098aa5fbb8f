"""A job with its alike ranks grouped, and rings resolved to their members."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from progdiff.analysis.communicators import Communicators
from progdiff.ir import operands
from progdiff.ir.flow import Flow, flow_of
from progdiff.ir.gradients import Gradients, Route, averaging_blocks, gradients_of
from progdiff.ir.job import Job, Request
from progdiff.ir.kinds import SETUP, Kind
from progdiff.ir.program import Op, Program
from progdiff.ir.schedule import Schedule, schedules
from progdiff.ir.traffic import is_pipeline_stage, messages_of, model_parallel_rings, rings_of, runs_by_role


class Place(NamedTuple):
    rank: int
    program: str
    op: Op


@dataclass(eq=False)
class RankGroup:
    """Ranks whose programs differ only in their own address. They are analysed once."""

    ranks: list[int]
    main: Program
    startup: Program | None

    @property
    def rank(self) -> int:
        return self.ranks[0]

    @cached_property
    def flow(self) -> Flow:
        return flow_of(self.main)

    @cached_property
    def gradients(self) -> Gradients:
        return gradients_of(self.main)

    @cached_property
    def schedules(self) -> dict[int, Schedule]:
        return schedules(self.main, self.startup)

    @property
    def split_rings(self) -> set[int]:
        return model_parallel_rings(self.main)

    @property
    def is_stage(self) -> bool:
        return is_pipeline_stage(self.main)

    @property
    def runs_by_role(self) -> bool:
        return runs_by_role(self.main)

    @property
    def is_local_sgd(self) -> bool:
        return bool(averaging_blocks(self.main))

    @cached_property
    def uses_graph_executor(self) -> bool:
        return self.startup is not None and any(op.kind is Kind.GRAPH_COMM_INIT for op in self.startup.blocks[0].ops)

    @cached_property
    def routes_of(self) -> dict[int, list[Route]]:
        """By update."""
        routes: dict[int, list[Route]] = {at: [] for at in self.flow.of_kind(Kind.UPDATE)}
        for route in self.gradients.routes:
            routes[route.update].append(route)
        return routes

    @cached_property
    def reductions_of(self) -> dict[str, list[int]]:
        """The reductions that carry each parameter's gradient, whether or not the update waits for them."""
        reductions: dict[str, list[int]] = {}
        for position, parameters in sorted(self.gradients.carried.items()):
            for parameter in parameters:
                reductions.setdefault(parameter, []).append(position)
        return reductions

    @cached_property
    def broadcast_rings(self) -> dict[str, set[int]]:
        """The rings over which the startup program broadcasts each variable."""
        rings: dict[str, set[int]] = {}
        flow = flow_of(self.startup) if self.startup else None
        for op in (flow.ops[at] for at in flow.of_kind(Kind.BROADCAST)) if flow else ():
            for name in flow.with_members(operands.data_outputs(op)) if flow else ():
                rings.setdefault(name, set()).add(operands.ring_of(op))
        return rings

    def at(self, *positions: int) -> list[Place]:
        """These ops of the main program, on every rank of the group."""
        return [Place(rank, "main", self.flow.ops[position]) for rank in self.ranks for position in positions]

    def at_startup(self, *positions: int) -> list[Place]:
        ops = flow_of(self.startup).ops if self.startup else []
        return [Place(rank, "startup", ops[position]) for rank in self.ranks for position in positions]


class _Numbers(dict[Op, int]):
    """Equal numbers for ops that are alike but for a rank's own address."""

    def __init__(self) -> None:
        self._seen: dict[object, int] = {}

    def __missing__(self, op: Op) -> int:
        # The reader gives equal attributes one dict, so their identity stands for their content.
        content = op.type if op.kind in SETUP else (op.type, id(op.attrs), *op.inputs.values(), *op.outputs.values())
        self[op] = self._seen.setdefault(content, len(self._seen))
        return self[op]


def _startup_signature(startup: Program | None, numbers: _Numbers) -> object:
    if startup is None:
        return None
    return (
        *map(numbers.__getitem__, startup.live_ops()),
        *((ring.id, ring.size) for ring in rings_of(startup).values()),
    )


class Ranks:
    def __init__(self, job: Job, request: Request | None) -> None:
        self.job, self.request = job, request
        self.mains, self.startups = job.named("main"), job.named("startup")
        groups: dict[object, RankGroup] = {}
        numbers = _Numbers()
        for rank, main in self.mains.items():
            startup = self.startups.get(rank)
            signature = _startup_signature(startup, numbers) if len(self.mains) > 1 else None
            groups.setdefault((id(main.cache), signature), RankGroup([], main, startup)).ranks.append(rank)
        self.groups = list(groups.values())
        self.group_of = {rank: group for group in self.groups for rank in group.ranks}
        self.communicators = Communicators(job)

    @cached_property
    def holders(self) -> dict[str, list[RankGroup]]:
        """For each parameter, the groups that compute its gradient or update it."""
        holders: dict[str, list[RankGroup]] = {}
        for group in self.groups:
            for parameter in sorted(group.gradients.updated | group.gradients.computed.keys()):
                holders.setdefault(parameter, []).append(group)
        return holders

    @cached_property
    def has_communication(self) -> bool:
        return any(messages_of(group.main) for group in self.groups)

    @cached_property
    def _stages(self) -> dict[RankGroup, frozenset[int]]:
        keys = {group: frozenset(group.gradients.computed) if group.is_stage else None for group in self.groups}
        ranks: dict[object, list[int]] = {}
        for group, key in keys.items():
            ranks.setdefault(key, []).extend(group.ranks)
        stages = {key: frozenset(members) for key, members in ranks.items()}
        return {group: stages[key] for group, key in keys.items()}

    def stage_of(self, group: RankGroup) -> frozenset[int]:
        """The ranks that run the same layers as this group: all of them, unless it is a pipeline."""
        return self._stages[group]

    def peer_of(self, group: RankGroup, op: Op) -> RankGroup | None:
        """The other end of a send or a receive."""
        ring, peer = self.communicators.of(group.rank, operands.ring_of(op)), operands.peer_of(op)
        rank = ring.members[peer] if ring and peer is not None and 0 <= peer < len(ring.members) else None
        return None if rank is None else self.group_of.get(rank)

    def setting(self, strategy: str, name: str) -> object:
        return self.request.strategies.get(strategy, {}).get(name) if self.request else None
