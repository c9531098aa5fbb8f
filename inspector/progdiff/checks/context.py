"""A job as the rules see it: alike ranks grouped, and rings resolved to their members."""

from dataclasses import dataclass
from functools import cached_property

from progdiff.checks.communicators import Communicators
from progdiff.checks.findings import Place
from progdiff.ir.flow import Flow, flow_of
from progdiff.ir.gradients import Gradients, gradients_of
from progdiff.ir.job import Job, Request
from progdiff.ir.kinds import SETUP, Kind
from progdiff.ir.program import Program
from progdiff.ir.schedule import Schedule, schedules
from progdiff.ir.traffic import is_pipeline_stage, model_parallel_rings, rings_of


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
        """A static pipeline runs its ops phase by phase, whatever their order in the block."""
        return self.is_stage and self.main.dialect == "desc"

    @cached_property
    def uses_graph_executor(self) -> bool:
        return self.startup is not None and any(op.kind is Kind.GRAPH_COMM_INIT for op in self.startup.blocks[0].ops)

    def at(self, *positions: int) -> list[Place]:
        """These ops of the main program, on every rank of the group."""
        return [Place(rank, "main", self.flow.ops[position]) for rank in self.ranks for position in positions]

    def at_startup(self, *positions: int) -> list[Place]:
        ops = flow_of(self.startup).ops if self.startup else []
        return [Place(rank, "startup", ops[position]) for rank in self.ranks for position in positions]


def _startup_signature(startup: Program | None) -> object:
    if startup is None:
        return None
    # The reader gives equal attributes one dict, so their identity stands for their content.
    ops = [
        (op.type,) if op.kind in SETUP else (op.type, id(op.attrs), *op.inputs.values(), *op.outputs.values())
        for op in startup.live_ops()
    ]
    return (*ops, *((ring.id, ring.size) for ring in rings_of(startup).values()))


class Context:
    def __init__(self, job: Job, request: Request | None) -> None:
        self.job, self.request = job, request
        self.mains, self.startups = job.named("main"), job.named("startup")
        groups: dict[object, RankGroup] = {}
        for rank, main in self.mains.items():
            startup = self.startups.get(rank)
            signature = _startup_signature(startup) if len(self.mains) > 1 else None
            groups.setdefault((id(main.cache), signature), RankGroup([], main, startup)).ranks.append(rank)
        self.groups = list(groups.values())
        self.group_of = {rank: group for group in self.groups for rank in group.ranks}
        self.communicators = Communicators(job)

    @cached_property
    def holders(self) -> dict[str, list[RankGroup]]:
        """For each parameter, the groups that compute its gradient or update it."""
        found: dict[str, list[RankGroup]] = {}
        for group in self.groups:
            for parameter in sorted(group.gradients.updated | group.gradients.computed.keys()):
                found.setdefault(parameter, []).append(group)
        return found

    def setting(self, strategy: str, name: str) -> object:
        return self.request.strategies.get(strategy, {}).get(name) if self.request else None
