"""The parameters that an eager script uses: their names on all ranks, their values, and why one might not move."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle.distributed import fleet

from progdiff.ir.program import Var
from progdiff.worker.compat import base
from progdiff.worker.eager import tensors
from progdiff.worker.eager.tensors import ByTensor, extent, has_values
from progdiff.worker.watch import Arrays

_GENERATED_NAME = re.compile(r".*_\d+\.[wb]_\d+")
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


def part_on_mesh(tensor: Any, rank: int) -> str | None:
    """Which part of a semi-automatic tensor a rank holds: empty for all of it, None for none."""
    mesh = tensor.process_mesh
    if rank not in mesh.process_ids:
        return None
    place = np.unravel_index(mesh.process_ids.index(rank), mesh.shape)
    return ",".join(str(at) for at, placement in zip(place, tensor.placements) if not placement.is_replicated())


class Parameters:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._known: ByTensor[Var] = ByTensor()
        self._layers: ByTensor[bool] = ByTensor()
        self.fusions: list[Fusion] = []
        #: Those that pipeline stages share.
        self.shared: list[Any] = []
        #: The others of the layers that hold them. Each stage has its own, and need not use them.
        self.beside_shared: ByTensor[bool] = ByTensor()
        #: Tells this rank's from those of the same names that are no copies of them.
        self.prefix = ""
        self.split_by_script: set[str] = set()
        self._has_news = False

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
        is_generated = _GENERATED_NAME.fullmatch(parameter.name)
        is_split = bool(getattr(parameter, "is_distributed", False))
        shape = tuple(getattr(parameter, "origin_shape", None) or parameter.shape)
        self._known[parameter] = Var(name if is_generated else parameter.name, None, shape, distributed=is_split)

    def add_loose(self, parameters: list[Any]) -> None:
        for parameter in parameters:
            is_buffer = any(parameter is fusion.buffer for fusion in self.fusions)
            if isinstance(parameter, base.framework.EagerParamBase) and parameter not in self and not is_buffer:
                self._add(parameter, parameter.name)

    def add_layer(self, layer: Any) -> bool:
        """Whether it has any parameters."""
        if (has_any := self._layers.get(layer)) is None:
            for part in layer.sublayers(include_self=True):
                if isinstance(part, fleet.meta_parallel.PipelineLayer):
                    self._add_stage(part)
            self.add_loose(layer.parameters())
            has_any = self._layers[layer] = bool(layer.parameters())
        return has_any

    def _add_stage(self, stage: Any) -> None:
        for key, layer in stage.shared_layers.items():
            given = [found.shared_weight_attr for found in stage._layers_desc if getattr(found, "layer_name", 0) == key]
            names = [name for found in given for name in ([found] if isinstance(found, str) else found)]
            tied = [getattr(layer, name, None) for name in names]
            for name, parameter in layer.named_parameters():
                if not any(parameter is found for found in tied):
                    self.beside_shared[parameter] = True
                elif parameter not in self:
                    self.shared.append(parameter)
                    self._add(parameter, f"shared.{key}.{name}")
        for parameter in stage.parameters():
            if parameter not in self:
                self._add(parameter, f"stage{stage._stage_id}." * (stage._num_stages > 1) + parameter.name)

    def _part(self, parameter: Any) -> str | None:
        if parameter.is_dist():
            return part_on_mesh(parameter, self._rank)
        is_own = hasattr(parameter, "fw_storage") or getattr(parameter, "no_sync", False)
        if is_own or self.known(parameter).name in self.split_by_script:
            return f"rank {self._rank}"
        if not self.known(parameter).distributed:
            return ""
        groups = getattr(fleet.fleet, "_hcg", None)
        is_known = groups is not None and groups.get_model_parallel_world_size() > 1
        return str(groups.get_model_parallel_rank()) if groups and is_known else f"rank {self._rank}"

    def by_key(self, chosen: list[Any]) -> dict[str, Any]:
        """Copies have the same key on every rank. Part i of a split parameter is `name#i`."""
        parts = ((found, self._part(found)) for found in chosen if not found.stop_gradient)
        return {
            self.prefix + self.known(found).name + f"#{part}" * bool(part): found
            for found, part in parts
            if part is not None
        }


def values_of(parameters: dict[str, Any]) -> Arrays:
    """Under sharding's third level, a rank keeps only its slice between steps."""
    stored = {key: getattr(found, "fw_storage", found) for key, found in parameters.items()}
    return {key: tensors.read(found).astype("float32") for key, found in stored.items() if has_values(found)}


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
            for member in next(fused, [parameter]):
                self._optimised[member] = True

    def see_gradients(self, parameters: list[Any]) -> None:
        for parameter in parameters:
            if not self._gradients.get(parameter) and has_values(gradient := tensors.gradient_of(parameter)):
                self._gradients[parameter] = bool(tensors.read(gradient).any())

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
        if updates < _UPDATES_NEEDED or (parameter.dtype in tensors.HALF and self._has_masters and gradient):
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


def replicated_data(batch: Any, rank: int) -> dict[str, Any]:
    """This rank's values of the semi-automatic inputs, under keys that ranks share if they are declared to be equal."""
    parts = (
        (at, found, part_on_mesh(found, rank)) for at, found in enumerate(tensors.tensors_in(batch)) if found.is_dist()
    )
    with paddle.no_grad():
        return {
            f"{at}#{part}": tensors.read(found) for at, found, part in parts if part is not None and has_values(found)
        }
