"""Names layers and parameters as a state dict does, so that they are the same on all ranks and on one card."""

from collections.abc import Iterator
from typing import Any

import paddle
from paddle.distributed import fleet

from progdiff.worker.ops.tensors import ByTensor


def _wraps(layer: Any, child_name: str) -> bool:
    """DataParallel, Fleet's models, sharding's and mixed precision's wrap a model, and so do the suites' adapters."""
    module = type(layer).__module__
    if child_name == "model":
        return ".peft." in module
    is_paddles = module.startswith("paddle.distributed") or isinstance(layer, paddle.DataParallel)
    is_pipeline = isinstance(layer, fleet.meta_parallel.PipelineLayer)
    return child_name in ("_layers", "_layer") and is_paddles and not is_pipeline


def joined(*names: str) -> str:
    return ".".join(filter(None, names))


def _children(layer: Any) -> Iterator[tuple[str, Any]]:
    """A pipeline's chunks count from their own start, and are numbered here through the whole model."""
    for name, child in layer._sub_layers.items():
        if type(child).__name__ == "PipelineLayerChunk":
            yield from ((str(int(name) + int(at)), inner) for at, inner in child._sub_layers.items())
        elif child is not None:
            yield "" if _wraps(layer, name) else name, child


def _renamed_by(layer: Any) -> dict[int, str]:
    """A trainer's pipeline gives its parameters the names that they have in the undivided model."""
    is_pipeline = isinstance(layer, fleet.meta_parallel.PipelineLayer)
    is_renaming = is_pipeline and not type(layer).state_dict.__module__.startswith("paddle.")
    return {id(parameter): name for name, parameter in layer.state_dict().items()} if is_renaming else {}


class LayerPaths:
    def __init__(self) -> None:
        self._paths: ByTensor[str] = ByTensor()
        self._taken: set[str] = set()

    def of(self, layer: Any) -> str | None:
        return self._paths.get(layer)

    def layers(self) -> Iterator[tuple[Any, str]]:
        return self._paths.items()

    def _walk(self, layer: Any, path: str, renamed: dict[int, str]) -> Iterator[tuple[str, Any]]:
        renamed = _renamed_by(layer) or renamed
        is_entry = path.isdecimal() or path.rpartition(".")[0] == "shared_layers"
        for name, parameter in list(layer.named_parameters())[:1] if renamed and is_entry else ():
            whole = renamed.get(id(parameter), "")
            path = whole.removesuffix(f".{name}") if whole.endswith(f".{name}") else path
        yield path, layer
        for name, child in _children(layer):
            yield from self._walk(child, joined(path, name), renamed)

    def add(self, model: Any, own_name: str) -> Iterator[tuple[str, Any]]:
        """The paths of its layers that are new. A second model with the same paths goes under its `own_name`."""
        layers = [(path, layer) for path, layer in self._walk(model, "", {}) if self.of(layer) is None]
        names = {joined(path, name) for path, layer in layers for name in layer._parameters}
        is_bare = all("." not in name for name in names)
        prefix = own_name if is_bare or not self._taken.isdisjoint(names) else ""
        self._taken.update(joined(prefix, name) for name in names)
        for path, layer in layers:
            if self.of(layer) is None:
                self._paths[layer] = joined(prefix, path)
                yield joined(prefix, path), layer


def unwrapped(model: Any) -> Any:
    inner = (child for name, child in _children(model) if not name)
    return next(map(unwrapped, inner), model)
