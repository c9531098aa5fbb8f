"""Eager semi-automatic tensors, where Paddle's C++ has no way on CPUs.

It lacks a reduce-scatter, and a send from one mesh to another. A gradient may need either, so each move is a Python
layer whose backward pass is the opposite move.

It also ends the process at any op on a tensor of another stage's mesh. Such an op is run on placeholders: plain zeros
that count as having no values. They give the result its shape, and lead the backward pass to the next move.
"""

from functools import partial
from typing import Any

import paddle
import paddle.distributed as dist

from progdiff.worker.compat import core
from progdiff.worker.failures import CannotRun
from progdiff.worker.ops import tensors
from progdiff.worker.ops.dispatch import Arguments, Dispatch, Entry, Options
from progdiff.worker.ops.tensors import PLACEHOLDERS
from progdiff.worker.patches import wrap
from progdiff.worker.rank import Rank


def _split_axes(placements: list[Any]) -> list[int | None]:
    return [placement.get_dim() if placement.is_shard() else None for placement in placements]


def _placements(axes: list[int | None]) -> list[Any]:
    return [dist.Replicate() if axis is None else dist.Shard(axis) for axis in axes]


def _summed(placements: list[Any]) -> list[Any]:
    return _placements(_split_axes(placements))


def _mesh_of(tensor: Any) -> Any:
    """A copy, since Paddle gives a pointer into the tensor."""
    if not tensor.is_dist():
        return PLACEHOLDERS.get(tensor)
    mesh = tensor.process_mesh
    return core.ProcessMesh(mesh.shape, mesh.process_ids, mesh.dim_names)


def _placeholder(tensor: Any, mesh: Any) -> Any:
    zeros = paddle.zeros(tensor.shape, tensor.dtype)
    zeros.stop_gradient, PLACEHOLDERS[zeros] = tensor.stop_gradient, mesh
    return zeros


class _Move(paddle.autograd.PyLayer):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, tensor: Any, move: Any, move_back: Any) -> Any:
        context.move_back = move_back
        return move(tensor)

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        return context.move_back(gradient)


class Resharding:
    def __init__(self, rank: Rank, dispatch: Dispatch) -> None:
        self._rank, self._dispatch = rank, dispatch
        #: The mesh axis along which sharding's third stage has cut a parameter.
        self._sharding_axes: tensors.ByTensor[int] = tensors.ByTensor()
        self._has_stages = False
        self._compute = dispatch.compute
        wrap(dist.ProcessMesh, "__init__", self._make_mesh)
        wrap(dist, "reshard", self._reshard)
        wrap(dist.ShardingStage3, "_shard_parameter", self._shard_parameter)
        wrap(paddle.nn.ClipGradByGlobalNorm, "_dygraph_clip", self._clip)

    def _make_mesh(self, make: Any, *arguments: Any, **options: Any) -> None:
        self._dispatch.compute = self._compute_on_meshes  # other scripts are spared its cost
        make(*arguments, **options)

    def _shard_parameter(self, shard: Any, stage: Any, parameter: Any) -> None:
        shard(stage, parameter)
        self._sharding_axes[parameter] = stage._sharding_axis

    def _clip(self, clip: Any, *arguments: Any) -> Any:
        if self._has_stages:
            raise CannotRun("a global norm over eager stages on different meshes has no stand-in", "Use to_static")
        return clip(*arguments)

    def _is_member(self, mesh: Any) -> bool:
        return self._rank.number in mesh.process_ids

    def _gathered(self, tensor: Any) -> Any:
        """Left to itself, Paddle would reduce-scatter the op's result, or the parameter's gradient."""
        axis = self._sharding_axes.get(tensor)
        if axis is None or tensor.stop_gradient or not tensor.placements[axis].is_shard():
            return tensor
        placements = list(tensor.placements)
        placements[axis] = dist.Replicate()
        return dist.reshard(tensor, tensor.process_mesh, placements)

    def _compute_on_meshes(self, entry: Entry, arguments: Arguments, options: Options) -> Any:
        meshes = [mesh for mesh in map(_mesh_of, tensors.tensors_in([arguments, options])) if mesh is not None]
        if all(map(self._is_member, meshes)):
            if paddle.is_grad_enabled() and not entry.op.endswith("_"):
                arguments, options = tensors.mapped(self._gathered, (arguments, options))
            return self._compute(entry, arguments, options)
        if any(map(self._is_member, meshes)):
            raise CannotRun(f"{entry.op} on tensors of different meshes has no stand-in", "Reshard one of them first")
        arguments, options = tensors.mapped(
            lambda tensor: _placeholder(tensor, meshes[0]) if tensor.is_dist() else tensor, (arguments, options)
        )
        result = self._compute(entry, arguments, options)
        for tensor in tensors.tensors_in(result):
            PLACEHOLDERS[tensor] = meshes[0]
        return result

    def _sent(self, tensor: Any, source: Any, target: Any) -> Any:
        """Each rank's part goes to the rank at the same place of the target mesh. Any other rank gets None."""
        if source.shape != target.shape:
            raise CannotRun("moving an eager tensor between meshes of different shapes has no stand-in")
        own, channel = self._rank.number, self._rank.channel
        if self._is_member(source):
            tensor = dist.reshard(tensor, source, _summed(tensor.placements))
            axes = _split_axes(tensor.placements)
            channel.post(target.process_ids[source.process_ids.index(own)], "reshard", axes, [tensors.read(tensor)])
        if not self._is_member(target):
            return None
        sender = source.process_ids[target.process_ids.index(own)]
        axes, (part,) = channel.receive(sender, "reshard", f"waits for rank {sender} to reshard a tensor to its mesh")
        part = tensors.made_of(part, tensor.dtype)
        return tensors.Tensor(part, dims=tensor.shape, process_mesh=target, placements=_placements(axes))

    def _move(self, reshard: Any, source: Any, target: Any, placements: list[Any], given: Any) -> Any:
        with self._dispatch.hidden():
            tensor = given if set(source.process_ids) == set(target.process_ids) else self._sent(given, source, target)
            if not self._is_member(target):
                return _placeholder(given, target)
            if any(old.is_partial() and new.is_shard() for old, new in zip(tensor.placements, placements)):
                tensor = reshard(tensor, tensor.process_mesh, _summed(tensor.placements))
            moved = reshard(tensor, target, placements)
            is_unmoved = tensor is given and _split_axes(given.placements) == _split_axes(placements)
            return moved.clone() if is_unmoved else moved  # a Python layer that returns its input counts as in place

    def _reshard(self, reshard: Any, dist_tensor: Any, mesh: Any, placements: list[Any]) -> Any:
        source = _mesh_of(dist_tensor) if paddle.in_dynamic_mode() else None
        if source is None:
            return reshard(dist_tensor, mesh, placements)
        if source.process_ids == mesh.process_ids and not self._is_member(mesh):
            return dist_tensor
        self._has_stages |= set(source.process_ids) != set(mesh.process_ids) and not dist_tensor.is_leaf
        if self._is_member(source):
            before = _summed(dist_tensor.placements)
        else:
            before, dist_tensor = [], _placeholder(dist_tensor, source) if dist_tensor.is_dist() else dist_tensor
        there = partial(self._move, reshard, source, mesh, placements)
        return _Move.apply(dist_tensor, there, partial(self._move, reshard, mesh, source, before))
