"""Which layers of a model are in evaluation mode, of those that it makes a difference to."""

from typing import Any

from progdiff.worker.eager.layer_paths import unwrapped
from progdiff.worker.eager.parameters import Parameters
from progdiff.worker.ops.tensors import ByTensor

_MOST_NAMED = 3


def _has_modes(layer: Any) -> bool:
    kind = type(layer).__name__
    return "BatchNorm" in kind or ("Drop" in kind and bool(getattr(layer, "p", True)))


class Modes:
    def __init__(self, parameters: Parameters) -> None:
        self._paths = parameters.paths
        self._with_modes: ByTensor[list[Any]] = ByTensor()

    def in_evaluation_mode(self, model: Any) -> list[str]:
        """An empty path stands for the model itself."""
        if (layers := self._with_modes.get(model)) is None:
            layers = self._with_modes[model] = list(filter(_has_modes, model.sublayers()))
        paths = [self._paths.of(layer) or type(layer).__name__ for layer in layers if not layer.training]
        return paths[:_MOST_NAMED] + [""] * (not unwrapped(model).training)
