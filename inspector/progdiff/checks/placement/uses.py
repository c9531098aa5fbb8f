"""What each axis of a job's mesh is for, from one program's evidence and what the other ranks and programs add."""

from progdiff.checks.context import Context, RankGroup
from progdiff.checks.placement.mesh import Mesh
from progdiff.ir import operands
from progdiff.ir.names import gradient_name
from progdiff.ir.program import variables
from progdiff.ir.splits import Use, exchanges_on, use_in

#: An axis over which this share of the gradients is reduced is one of data parallelism.
_NEARLY_ALL = 0.8


def use_of(context: Context, group: RankGroup, mesh: Mesh, axis: int) -> Use:
    flow, gradients = group.flow, group.gradients
    rings = {ring for ring, axes in mesh.spans.items() if axis in axes}
    names = gradients.computed.keys() | (gradients.updated & flow.persistent)  # not the slices that are updated
    peers = {context.group_of[rank] for rank in context.mains.keys() & mesh.axes[axis].members} - {group}
    # A parameter that has another name on every rank is no copy of anything.
    unshared = {name for name in names if peers and peers.isdisjoint(context.holders[name])}
    if group.main.dialect == "eager":  # a peer may hold one that this step gives no gradient there
        unshared = {name for name in unshared if not any(gradient_name(name) in peer.flow.vars for peer in peers)}
    exchanges = exchanges_on(group.main, rings)
    declared = [flow.vars, variables(group.startup) if group.startup else {}]
    marked = {name for name in names for known in declared if name in known and known[name].distributed}
    whole = {name for name, used in group.broadcast_rings.items() if used & rings}
    if group.main.dialect == "eager" and marked:
        whole |= names - marked  # Fleet broadcasts them before the first step
    reduced = {
        name for at, found in gradients.carried.items() if operands.ring_of(flow.ops[at]) in rings for name in found
    }
    if not exchanges:
        is_only_way_to_split = len(mesh.axes) == 1 and marked and not reduced
        return Use(has_own_batches=False, split=marked) if is_only_way_to_split else Use(split=unshared)
    use = use_in(group.main, exchanges, whole)
    has_evidence = bool(whole and use.split) or bool(marked & use.split) or bool(use.experts)
    if len(reduced) >= _NEARLY_ALL * len(names) and not has_evidence:
        return Use(split=unshared, is_routing_paired=use.is_routing_paired)
    if not use.split and not marked and not any(operands.is_model_parallel(flow.ops[at]) for at in exchanges):
        use.has_own_batches = True
    # Inside a split layer, a small parameter whose gradient is summed is one that all parts share.
    shared = {name for name in reduced - marked - use.experts if not whole and len(flow.var(name).shape or ()) < 2}
    if not {name for name in use.split & reduced if len(flow.var(name).shape or ()) > 1}:
        use.split -= shared if len(shared & use.split) > 1 else set()
    use.split |= unshared | (marked if not use.experts else set())
    return use
