"""The axes along which a rank has peers. A ring spans one axis or several."""

from dataclasses import dataclass, field
from math import prod

from progdiff.analysis.communicators import messages_by_ring
from progdiff.analysis.ranks import RankGroup, Ranks
from progdiff.ir import operands
from progdiff.ir.kinds import TRANSFERS, Kind
from progdiff.ir.traffic import rings_of


@dataclass
class Axis:
    name: str
    size: int
    #: False if the size is only that of the ranks whose dumps are here.
    is_certain: bool
    #: The ranks on its smallest ring, or their endpoints where a dump is absent.
    members: frozenset[object] = frozenset()


@dataclass
class Mesh:
    """The ranks of one pipeline stage. Stages run different ops, so they make no axis."""

    axes: list[Axis] = field(default_factory=list)
    spans: dict[int, tuple[int, ...]] = field(default_factory=dict)
    across_stages: set[int] = field(default_factory=set)
    #: Whether the members of some ring are taken from who uses it.
    is_assumed: bool = False

    @property
    def is_certain(self) -> bool:
        return all(axis.is_certain for axis in self.axes)

    def size_of(self, axes: tuple[int, ...]) -> int:
        return prod(self.axes[axis].size for axis in axes)

    def add_ring(self, ring: int, members: frozenset[object], is_certain: bool) -> None:
        """Smaller rings come first. What this one has beyond the axes inside it is a new axis."""
        inside = tuple(at for at, axis in enumerate(self.axes) if axis.members and axis.members <= members)
        if (left := len(members) // self.size_of(inside)) > 1:
            inside += (len(self.axes),)
            self.axes.append(Axis(f"ring {ring}", left, is_certain, members))
        self.spans[ring] = inside


def _purpose(group: RankGroup, ring: int) -> str | None:
    """Where no dump lists a ring's members, rings with one purpose are taken to be one axis."""
    messages = messages_by_ring(group.main).get(ring, [])
    carrying = [message.op for message in messages if message.position in group.gradients.carried]
    if ring in group.split_rings:
        return "model"
    if any(message.op.kind in TRANSFERS for message in messages):
        return None
    if any(op.kind is not Kind.ALL_REDUCE for op in carrying):
        return "shard"
    return "data" if carrying or any(message.elements != 1 for message in messages) else None


def _stated_size(group: RankGroup, ring: int) -> int | None:
    sizes = (operands.integer_attr(message.op, "nranks") for message in messages_by_ring(group.main).get(ring, ()))
    return next(filter(None, sizes), None)


def _members(ranks: Ranks, group: RankGroup, ring: int) -> tuple[frozenset[object], bool] | None:
    communicator = ranks.communicators.of(group.rank, ring)
    created = rings_of(group.startup).get(ring) if group.startup else None
    if communicator is None:
        return None
    if not communicator.assumed:
        names = (
            created.endpoints
            if created and created.endpoints
            else [(ring, at) for at in range(len(communicator.members))]
        )
        return frozenset(name if rank is None else rank for rank, name in zip(communicator.members, names)), True
    # A static ring id serves several communicators, and PIR's mostly one.
    is_exact = len(ranks.mains) == 2 and group.is_stage
    if not is_exact and (
        group.main.traits.is_set_up_by_startup or _stated_size(group, ring) not in (None, len(communicator.members))
    ):
        return None
    is_stated = _stated_size(group, ring) or (ranks.job.run or {}).get("world_size")
    return frozenset(communicator.ranks), bool(is_stated)


def mesh_of(ranks: Ranks, group: RankGroup) -> Mesh:
    mesh, stage = Mesh(), ranks.stage_of(group)
    used = {
        ring
        for ring, messages in messages_by_ring(group.main).items()
        if any(m.op.kind not in TRANSFERS for m in messages)
    }
    rings = used | group.split_rings | (rings_of(group.startup).keys() if group.startup else set())
    known, unknown = [], []
    for ring in sorted(rings):
        communicator = ranks.communicators.of(group.rank, ring)
        mesh.is_assumed |= ring in used and (communicator is None or communicator.assumed)
        if (listed := _members(ranks, group, ring)) is None:
            if ring in used or ring in group.split_rings:
                unknown.append(ring)
            continue
        members, is_certain = listed
        has_absent = not all(member in ranks.mains for member in members)
        own = members if has_absent and _purpose(group, ring) else members & stage if group.is_stage else members
        if own != members:
            mesh.across_stages.add(ring)
        known.append((len(own), ring not in used, ring, own, is_certain))
    for _, _, ring, members, is_certain in sorted(known):
        mesh.add_ring(ring, members, is_certain)
    guessed: dict[str, int] = {}
    purposes = {ring: _purpose(group, ring) for ring in unknown}
    for ring, purpose in purposes.items():
        if purpose and purpose not in guessed:
            alone = len(stage) if len(set(purposes.values()) - {None}) == 1 and not mesh.axes else 2
            stated = _stated_size(group, ring) or ranks.communicators.size(group.rank, ring)
            guessed[purpose] = len(mesh.axes)
            mesh.axes.append(Axis(f"ring {ring}", stated or max(alone, 2), stated is not None))
    for ring, purpose in purposes.items():
        mesh.spans[ring] = (guessed[purpose],) if purpose else tuple(guessed.values())
        if group.is_stage and not purpose:
            mesh.across_stages.add(ring)
    unjoined = len(stage) // mesh.size_of(tuple(range(len(mesh.axes))))
    if unjoined > 1 and not guessed:
        mesh.axes.append(Axis("no ring", unjoined, ranks.communicators.is_whole_job, frozenset(stage)))
    return mesh
