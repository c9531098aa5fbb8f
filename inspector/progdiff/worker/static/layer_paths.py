"""What the script calls the parameters that a static program knows as `linear_0.w_0`."""

from typing import Any

import paddle

from progdiff.worker.patches import wrap


class LayerPaths:
    def __init__(self) -> None:
        self._layers: list[Any] = []
        wrap(paddle.nn.Layer, "__init__", self._make)

    def _make(self, make: Any, layer: Any, *arguments: Any, **options: Any) -> None:
        make(layer, *arguments, **options)
        if not paddle.in_dynamic_mode():
            self._layers.append(layer)

    def by_parameter(self) -> dict[str, str]:
        """A layer that no other holds has no name but the generated one."""
        inner = {id(child) for layer in self._layers for child in layer.children()}
        models = (layer for layer in self._layers if id(layer) not in inner)
        paths = {own.name: path for model in models for path, own in model.named_parameters() if "." in path}
        return paths if len(set(paths.values())) == len(paths) else {}
