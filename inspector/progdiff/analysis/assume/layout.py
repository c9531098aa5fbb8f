"""How the batch and the parameters lie on a job's mesh, from one program's evidence and what other ranks add."""

from progdiff.analysis.assume import Assumption
from progdiff.analysis.assume.mesh import mesh_of
from progdiff.analysis.assume.splits import Use, exchanges_on, use_in
from progdiff.analysis.ranks import RankGroup, Ranks
from progdiff.ir import operands
from progdiff.ir.names import gradient_name
from progdiff.ir.program import variables

#: An axis over which this share of the gradients is reduced is one of data parallelism.
_NEARLY_ALL = 0.8


class Layout:
    def __init__(self, ranks: Ranks, group: RankGroup) -> None:
        self._ranks, self._group, self.mesh = ranks, group, mesh_of(ranks, group)
        #: Without the slices that are updated.
        self._names = group.gradients.computed.keys() | (group.gradients.updated & group.flow.persistent)
        declared = [group.flow.vars, variables(group.startup) if group.startup else {}]
        self._marked = {name for name in self._names for known in declared if name in known and known[name].distributed}
        #: For each axis, the groups on it that run another program.
        self.peers = [
            {ranks.group_of[rank] for rank in ranks.mains.keys() & axis.members} - {group} for axis in self.mesh.axes
        ]
        self.uses = [self._use_of(axis) for axis in range(len(self.mesh.axes))]

    def _unshared(self, peers: set[RankGroup]) -> set[str]:
        """A parameter that has another name on every rank is no copy of anything."""
        names = {name for name in self._names if peers and peers.isdisjoint(self._ranks.holders[name])}
        if self._group.main.traits.is_recorded:  # a peer may hold one that this step gives no gradient there
            return {name for name in names if not any(gradient_name(name) in peer.flow.vars for peer in peers)}
        return names

    def _use_of(self, axis: int) -> Use:
        group, flow, names, marked = self._group, self._group.flow, self._names, self._marked
        rings = {ring for ring, axes in self.mesh.spans.items() if axis in axes}
        unshared, exchanges = self._unshared(self.peers[axis]), exchanges_on(group.main, rings)
        whole = {name for name, used in group.broadcast_rings.items() if used & rings}
        if group.main.traits.is_recorded and marked:
            whole |= names - marked  # Fleet broadcasts them before the first step
        carried = group.gradients.carried
        reduced = {name for at in carried if operands.ring_of(flow.ops[at]) in rings for name in carried[at]}
        if not exchanges:
            is_only_way_to_split = len(self.mesh.axes) == 1 and marked and not reduced
            return Use(has_own_batches=False, split=marked) if is_only_way_to_split else Use(split=unshared)
        use = use_in(group.main, exchanges, whole)
        has_evidence = bool(whole and use.split) or bool(marked & use.split) or bool(use.experts)
        if len(reduced) >= _NEARLY_ALL * len(names) and not has_evidence:
            return Use(split=unshared, is_routing_paired=use.is_routing_paired)
        if not use.split and not marked and not any(operands.is_model_parallel(flow.ops[at]) for at in exchanges):
            use.has_own_batches = True
        # Inside a split layer, a small parameter whose gradient is summed is one that all parts share.
        small = {name for name in reduced if len(flow.var(name).shape or ()) < 2}
        shared = set() if whole else small - marked - use.experts
        if not use.split & (reduced - small) and len(shared & use.split) > 1:
            use.split -= shared
        use.split |= unshared | (marked if not use.experts else set())
        return use

    def _are_batches_recorded(self) -> bool:
        batches = (self._ranks.job.run or {}).get("measured", {}).get("data", {}).get("batches", ())
        same = next((set(ranks) for ranks in batches if self._group.rank in ranks), None)
        axes = zip(self.mesh.axes, self.uses)
        return same is not None and all(use.has_own_batches != (axis.members <= same) for axis, use in axes)

    def assumptions(self) -> set[Assumption]:
        """What a run has recorded is none."""
        holds = {
            Assumption.RING_MEMBERS: self.mesh.is_assumed,
            Assumption.OWN_BATCHES: self.uses and not self._are_batches_recorded(),
            Assumption.SPLIT_WEIGHTS: any(use.split - self._marked for use in self.uses),
        }
        return {assumption for assumption, is_made in holds.items() if is_made}
