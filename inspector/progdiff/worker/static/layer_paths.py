"""What the script calls the parameters that a static program knows as `linear_0.w_0`."""

from typing import Any

import paddle

from progdiff.worker.compat import base
from progdiff.worker.ops.tensors import ByTensor
from progdiff.worker.patches import wrap


class LayerPaths:
    def __init__(self) -> None:
        self._layers: list[Any] = []
        #: Sharding takes parameters out of the program, and Paddle then reads their names from freed memory.
        self._names = ByTensor[str]()
        wrap(paddle.nn.Layer, "__init__", self._make)
        wrap(base.framework.Parameter, "__init__", self._declare)

    def _declare(self, declare: Any, parameter: Any, *arguments: Any, **options: Any) -> None:
        declare(parameter, *arguments, **options)
        self._names[parameter] = parameter.name

    def _make(self, make: Any, layer: Any, *arguments: Any, **options: Any) -> None:
        make(layer, *arguments, **options)
        if not paddle.in_dynamic_mode():
            self._layers.append(layer)

    def by_parameter(self) -> dict[str, str]:
        """A layer that no other holds has no name but the generated one."""
        inner = {id(child) for layer in self._layers for child in layer.children()}
        models = (layer for layer in self._layers if id(layer) not in inner)
        named = ((self._names.get(own), path) for model in models for path, own in model.named_parameters())
        paths = {name: path for name, path in named if name and "." in path}
        return paths if len(set(paths.values())) == len(paths) else {}
