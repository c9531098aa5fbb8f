"""Who is on each ring. A ring id alone is not a communicator: ring 2 can be {0, 2} and {1, 3} at once."""

from collections import Counter
from dataclasses import dataclass
from functools import cache, cached_property, partial

from progdiff.ir import operands
from progdiff.ir.flow import flow_of
from progdiff.ir.gradients import gradients_of
from progdiff.ir.job import Job
from progdiff.ir.kinds import TRANSFERS, Kind
from progdiff.ir.program import LOSS, Program, derived
from progdiff.ir.traffic import Message, is_pipeline_stage, messages_of, model_parallel_rings, rings_of


@dataclass(frozen=True, eq=False)
class Communicator:
    """All of its members share one object."""

    ring: int
    #: The rank at each place on the ring; None where that rank's dump is absent.
    members: tuple[int | None, ...]
    #: True if no dump says who the members are, so that they are taken to be the ranks that use the ring.
    assumed: bool = False

    @cached_property
    def ranks(self) -> list[int]:
        return [rank for rank in self.members if rank is not None]

    @cached_property
    def as_set(self) -> frozenset[int]:
        return frozenset(self.ranks)


@derived
def messages_by_ring(program: Program) -> dict[int, list[Message]]:
    by_ring: dict[int, list[Message]] = {}
    for message in messages_of(program):
        by_ring.setdefault(message.ring, []).append(message)
    return by_ring


class Communicators:
    def __init__(self, job: Job) -> None:
        self.job, self.mains, self.startups = job, job.named("main"), job.named("startup")
        self._known: dict[tuple[int, int], Communicator | None] = {}
        self._listed, self._assume = cache(self._list_members), cache(self._assume_members)
        self._assumed = cache(partial(Communicator, assumed=True))
        self.rank_at: dict[str, int] = {}
        claims: dict[int, Counter[str]] = {}
        for rank, startup in self.startups.items():
            for op in startup.blocks[0].ops:
                if op.kind is Kind.COMM_ID:
                    claims.setdefault(rank, Counter())[str(op.attrs.get("endpoint"))] += 1
        for rank, endpoints in claims.items():
            self.rank_at.setdefault(endpoints.most_common(1)[0][0], rank)

    @cached_property
    def world_size(self) -> int:
        """The most ranks that any evidence speaks of."""
        sizes = [ring.size for startup in self.startups.values() for ring in rings_of(startup).values()]
        lists = {ring.endpoints for startup in self.startups.values() for ring in rings_of(startup).values()}
        listed = set[str]().union(*lists)
        recorded = int((self.job.run or {}).get("world_size") or 0)
        return max(*sizes, len(listed), recorded, max(self.job.ranks, default=0) + 1)

    @cached_property
    def is_whole_job(self) -> bool:
        if len(self.mains) < self.world_size:
            return False
        if len(self.mains) == 1:
            return not any(messages_of(main) for main in self.mains.values())
        # A pipeline whose last stage is absent has no loss.
        marks_its_loss = any(is_pipeline_stage(main) and main.traits.is_reordered for main in self.mains.values())
        return not marks_its_loss or any(
            (op.role or 0) & LOSS for main in self.mains.values() for op in main.live_ops()
        )

    def of(self, rank: int, ring: int) -> Communicator | None:
        """None if the dumps do not settle it."""
        if (rank, ring) not in self._known:
            self._known[rank, ring] = self._resolve(rank, ring)
        return self._known[rank, ring]

    def size(self, rank: int, ring: int) -> int | None:
        """The number of members, if a dump states it."""
        if rank in self.startups and ring in rings_of(self.startups[rank]):
            return rings_of(self.startups[rank])[ring].size or None
        communicator = self.of(rank, ring)
        return len(communicator.members) if communicator and not communicator.assumed else None

    def made_in_python(self, rank: int, ring: int) -> list[int] | None:
        """The members, if a run saw the script create the ring outside any program."""
        groups = (self.job.run or {}).get("python_rings", {}).get(str(ring), ())
        return next((members for members in groups if rank in members), None)

    def _list_members(self, ring: int, members: tuple[int | str, ...]) -> Communicator:
        """`members` are ranks or endpoints."""
        ranks = (self.rank_at.get(at) if isinstance(at, str) else at if at in self.mains else None for at in members)
        return Communicator(ring, tuple(ranks))

    def _resolve(self, rank: int, ring: int) -> Communicator | None:
        if members := self.made_in_python(rank, ring):
            return self._listed(ring, tuple(members))
        created = rings_of(self.startups[rank]) if rank in self.startups else {}
        if ring in created and created[ring].endpoints:
            return self._listed(ring, created[ring].endpoints)
        messages = messages_by_ring(self.mains[rank]).get(ring) if rank in self.mains else None
        if messages and isinstance(listed := messages[0].op.attrs.get("ranks"), list):
            return self._listed(ring, tuple(member if isinstance(member, int) else -1 for member in listed))
        communicator = self._assume(ring) if messages else None
        return communicator and self._without_replicas(rank, communicator)

    def _assume_members(self, ring: int) -> Communicator | None:
        if any(ring in rings_of(startup) and rings_of(startup)[ring].endpoints for startup in self.startups.values()):
            return None
        users = {
            user: messages_by_ring(main)[ring] for user, main in self.mains.items() if ring in messages_by_ring(main)
        }
        if not self.is_whole_job:
            return None
        if len(self.mains) == 2:
            first, second = self.mains
            peers = [
                (user, operands.peer_of(m.op))
                for user, messages in users.items()
                for m in messages
                if m.op.kind in TRANSFERS
            ]
            # A pipeline's backward ring lists the later stage first.
            votes = sum(1 if (user == first) == (peer == 0) else -1 for user, peer in peers if peer in (0, 1))
            return Communicator(ring, (second, first) if votes > 0 else (first, second), assumed=True)
        if any(message.op.kind in TRANSFERS for messages in users.values() for message in messages):
            if len(users) != 2:
                return None
            order = sorted(users, key=lambda user: operands.peer_of(users[user][0].op) == 0)
            return Communicator(ring, tuple(order), assumed=True)
        alike = Counter(tuple((m.op.kind, m.elements) for m in messages) for messages in users.values())
        if len(alike) > 1 and min(alike.values()) > 1:
            return None  # these may be several communicators under one id
        return Communicator(ring, tuple(users), assumed=True)

    def _without_replicas(self, rank: int, communicator: Communicator) -> Communicator:
        """PIR's ranks may give one id to each replica's ring of a split. Its ranks have one place among replicas."""
        main = self.mains[rank]
        if not main.traits.is_partitioned or communicator.ring not in model_parallel_rings(main):
            return communicator
        places = {user: self._place_among_replicas(user, communicator) for user in communicator.ranks}
        members = tuple(user for user in communicator.ranks if places[user] == places[rank])
        return communicator if None in places.values() else self._assumed(communicator.ring, members)

    def _place_among_replicas(self, rank: int, split: Communicator) -> int | None:
        main = self.mains[rank]
        for ring in sorted({operands.ring_of(flow_of(main).ops[at]) for at in gradients_of(main).carried}):
            if (replicas := self._assume(ring)) and replicas.as_set < split.as_set:
                return replicas.ranks.index(rank)
        return None

    def in_use(self, programs: dict[int, Program]) -> tuple[list[Communicator], set[int]]:
        """The communicators that these programs use, and the ids of the rings that could not be resolved."""
        used = {
            (rank, ring): self.of(rank, ring)
            for rank, program in programs.items()
            for ring in messages_by_ring(program)
        }
        unresolved = {ring for (_, ring), communicator in used.items() if communicator is None}
        return list(dict.fromkeys(filter(None, used.values()))), unresolved
