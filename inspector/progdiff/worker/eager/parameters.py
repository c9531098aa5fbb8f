"""The parameters that an eager script uses: their names on all ranks, their values, and why one might not move."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import paddle
from paddle.distributed import fleet

from progdiff.ir.program import Var
from progdiff.recording.records import Key
from progdiff.worker.compat import base
from progdiff.worker.eager.layer_paths import LayerPaths, joined, unwrapped
from progdiff.worker.ops import tensors
from progdiff.worker.ops.meshes import part_on_mesh
from progdiff.worker.ops.tensors import ByTensor, extent, has_values
from progdiff.worker.watch import Values

#: A weight behind one that starts at zero has no gradient at first, and a warm-up starts from a rate of zero.
_UPDATES_NEEDED = 3


@dataclass
class Fusion:
    """Paddle's buffers for some parameters, and for their gradients."""

    members: list[Any]
    buffer: Any
    gradients: Any

    def detached(self) -> list[Any]:
        start, end = extent(self.buffer) or (0, 0)
        return [found for found in self.members if end and not start <= (extent(found) or (0, 0))[0] < end]


def given_to(optimizer: Any) -> list[Any]:
    groups = optimizer._parameter_list or ()
    return [found for group in groups for found in (group["params"] if isinstance(group, dict) else (group,))]


class Parameters:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._known: ByTensor[Var] = ByTensor()
        self._layers: ByTensor[bool] = ByTensor()
        self.paths = LayerPaths()
        #: The innermost layer that is being called.
        self.current_layer: Any = None
        #: While a block is recomputed, the parameters of the layers that it calls.
        self.recomputed: list[Any] | None = None
        self.cut_off_by_recompute: ByTensor[bool] = ByTensor()
        self._experts: ByTensor[bool] = ByTensor()
        self.fusions: list[Fusion] = []
        #: Those that pipeline stages share.
        self.shared: list[Any] = []
        #: The others of the layers that hold them. Each stage has its own, and need not use them.
        self.beside_shared: ByTensor[bool] = ByTensor()
        #: Tells this rank's from those of the same names that are no copies of them.
        self.prefix = ""
        self.split_by_script: set[str] = set()
        #: Whether Paddle's sharding updates slices of them, and where in each this rank's slice begins.
        self.are_sliced = False
        self.slice_starts: ByTensor[int] = ByTensor()
        self._by_paddles_name: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self._has_news = False
        #: Those that an op has read before the first update, and that no layer has claimed yet.
        self._unclaimed: ByTensor[bool] = ByTensor()
        #: Set at the first update, from which on the ranks' records go by the names as they are.
        self.are_names_final = False

    def has_news(self) -> bool:
        """Whether any have been added since this was last asked."""
        found, self._has_news = self._has_news, False
        return found

    def __iter__(self) -> Iterator[Any]:
        return (parameter for parameter, _ in self._known.items())

    def __contains__(self, tensor: Any) -> bool:
        return self._known.get(tensor) is not None

    def known(self, parameter: Any) -> Var:
        var = self._known.get(parameter)
        assert var is not None
        var.dtype = tensors.dtype_name(parameter.dtype)
        return var

    def _add(self, parameter: Any, name: str) -> None:
        self._has_news = True
        self._by_paddles_name[parameter.name] = parameter
        is_split = bool(getattr(parameter, "is_distributed", False))
        shape = tuple(getattr(parameter, "origin_shape", None) or parameter.shape)
        self._known[parameter] = Var(name, None, shape, distributed=is_split)

    def with_paddles_name(self, name: str) -> Any:
        return self._by_paddles_name.get(name)

    def whole_of(self, tensor: Any) -> Any:
        """The parameter that a tensor is sharding's slice of, or else the tensor. A slice has its whole's name."""
        if not self.are_sliced or not isinstance(tensor, base.framework.EagerParamBase):
            return tensor
        return self._by_paddles_name.get(tensor.name.removeprefix("slice@"), tensor)

    def add_loose(self, parameters: list[Any]) -> None:
        """Those of no layer keep Paddle's names."""
        for parameter in parameters:
            if not isinstance(parameter, base.framework.EagerParamBase) or self.whole_of(parameter) in self:
                continue
            if not any(parameter is fusion.buffer for fusion in self.fusions):
                self._add(parameter, parameter.name)
                self._unclaimed[parameter] = True

    def add_layer(self, layer: Any) -> bool:
        """Whether it has any parameters."""
        if (has_any := self._layers.get(layer)) is None:
            if self.paths.of(layer) is None:
                self._add_model(layer)
            has_any = self._layers[layer] = bool(layer.parameters())
        return has_any

    def _add_model(self, model: Any) -> None:
        for path, layer in list(self.paths.add(model, unwrapped(model).full_name())):
            if isinstance(layer, fleet.meta_parallel.PipelineLayer):
                self._add_shared(layer)
            if type(layer).__name__ == "MoELayer" and getattr(layer, "world_size", 1) > 1:
                for parameter in layer.experts.parameters():
                    self._experts[parameter] = True
            for name, parameter in layer._parameters.items():
                if parameter is not None and parameter not in self:
                    self._add(parameter, joined(path, name))
                elif parameter is not None and self._unclaimed.get(parameter) and not self.are_names_final:
                    self.known(parameter).name, self._unclaimed[parameter] = joined(path, name), False

    def buffers(self) -> Iterator[tuple[str, Any]]:
        """A script may put another tensor in the place of one."""
        for layer, path in self.paths.layers():
            yield from ((joined(path, name), tensor) for name, tensor in layer._buffers.items() if tensor is not None)

    def unsaved_buffers(self) -> set[str]:
        return {
            joined(path, name)
            for layer, path in self.paths.layers()
            for name in layer._non_persistable_buffer_names_set
        }

    def _add_shared(self, stage: Any) -> None:
        for key, layer in stage.shared_layers.items():
            given = [found.shared_weight_attr for found in stage._layers_desc if getattr(found, "layer_name", 0) == key]
            names = [name for found in given for name in ([found] if isinstance(found, str) else found)]
            tied = [getattr(layer, name, None) for name in names]
            for name, parameter in layer.named_parameters():
                if any(parameter is found for found in tied):
                    self.shared.append(parameter)
                else:
                    self.beside_shared[parameter] = True
                    own = f"stage{stage._stage_id}" if stage._stage_id else ""
                    self._add(parameter, joined(self.paths.of(layer) or "", own, name))

    @contextmanager
    def under_recompute(self) -> Iterator[Callable[[Any], Any]]:
        """Notes the parameters of a recomputed block whose result needs no gradient. It is to be given the result."""
        outer, used = self.recomputed, list[Any]()
        self.recomputed = used

        def see_result(result: Any) -> Any:
            if paddle.is_grad_enabled() and all(found.stop_gradient for found in tensors.tensors_in(result)):
                for parameter in used:
                    self.cut_off_by_recompute[parameter] = True
            return result

        try:
            yield see_result
        finally:
            self.recomputed = outer

    def part(self, parameter: Any) -> str | None:
        """Which part of a split parameter this rank has. Empty if it has the whole, and None if it has nothing."""
        if parameter.is_dist():
            return part_on_mesh(parameter, self._rank)
        is_own = getattr(parameter, "no_sync", False) or self._experts.get(parameter)
        if is_own or self.known(parameter).name in self.split_by_script:
            return f"rank {self._rank}"
        if not self.known(parameter).distributed:
            return ""
        groups = getattr(fleet.fleet, "_hcg", None)
        is_known = groups is not None and groups.get_model_parallel_world_size() > 1
        return str(groups.get_model_parallel_rank()) if groups and is_known else f"rank {self._rank}"

    def by_key(self, chosen: list[Any]) -> dict[Key, Any]:
        trained = (found for found in chosen if not found.stop_gradient)
        parts = ((found, self.part(found) if stored(found) is found else f"rank {self._rank}") for found in trained)
        return {Key(self.prefix + self.known(found).name, part): found for found, part in parts if part is not None}


def stored(parameter: Any) -> Any:
    """Under sharding's third level, a rank keeps only its slice between steps."""
    return getattr(parameter, "fw_storage", parameter)


def values_of(parameters: dict[Key, Any]) -> Values:
    held = {key: stored(parameter) for key, parameter in parameters.items()}
    return {key: partial(tensors.pieces, tensor) for key, tensor in held.items() if has_values(tensor)}


class Progress:
    """What the optimizers have been given, for telling why a parameter stands still."""

    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        self.updates, self.largest_rate = 0, 0.0
        self._optimised: ByTensor[bool] = ByTensor()
        #: True once a gradient has been other than zero.
        self._gradients: ByTensor[bool] = ByTensor()
        self._has_masters = False

    def see_optimizer(self, optimizer: Any) -> None:
        self._has_masters |= bool(getattr(optimizer, "_master_weights", None))
        for parameter in given_to(optimizer):
            fused = (fusion.members for fusion in self._parameters.fusions if parameter is fusion.buffer)
            for member in next(fused, [self._parameters.whole_of(parameter)]):
                self._optimised[member] = True

    def see_gradients(self, parameters: list[Any]) -> None:
        for parameter in parameters:
            if not self._gradients.get(parameter) and has_values(gradient := tensors.gradient_of(parameter)):
                self._gradients[parameter] = any(piece.any() for piece in tensors.pieces(gradient))

    def _optimises_nothing(self) -> bool:
        """Only parameters' gradients are watched, and a script may optimise a plain tensor."""
        return all(
            isinstance(found, base.framework.EagerParamBase) and self._gradients.get(found) is None
            for found, _ in self._optimised.items()
        )

    def why_unmoved(self, parameter: Any, is_sharded: bool) -> tuple[int, str] | None:
        gradient, updates = self._gradients.get(parameter), self.updates
        if any(found is parameter for fusion in self._parameters.fusions for found in fusion.detached()):
            return (updates, "detached") if updates else None
        if gradient is None and updates and self._parameters.cut_off_by_recompute.get(parameter):
            return updates, "recomputed"
        may_have_gradient = gradient or is_sharded  # only its owner keeps a sharded gradient
        if updates < _UPDATES_NEEDED or (parameter.dtype in tensors.HALF and self._has_masters and may_have_gradient):
            return None  # its master weight may be moving by less than it can show
        if not gradient and self._parameters.beside_shared.get(parameter):
            return None
        is_optimised = self._optimised.get(parameter) or is_sharded
        if gradient is None and not is_sharded:
            return updates, "no gradient" if is_optimised else "unused"
        if not is_optimised:
            return updates, "stale optimizer" if self._optimises_nothing() else "not optimised"
        if parameter.optimize_attr.get("learning_rate") == 0:
            return updates, "own rate is zero"
        if self.largest_rate == 0:
            return updates, "rate is zero"
        return updates, "zero gradient" if gradient is False and not is_sharded else "too small"
