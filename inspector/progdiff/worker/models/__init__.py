"""The built-in models, and loading the user's own. docs/models.md describes what a model function gets and returns."""

import importlib.util
import inspect
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from progdiff.errors import ProgdiffError, unknown_name
from progdiff.worker.failures import summarise
from progdiff.worker.models.context import Model, ModelContext
from progdiff.worker.models.network import Network


def network_class(name: str) -> Callable[[ModelContext], Network]:
    from progdiff.worker.models import bert, ernie, gpt, mlp, tied_embedding, transformer

    family, _, size = name.partition("-")
    if family in ("mlp", "tied"):
        return mlp.Mlp if family == "mlp" else tied_embedding.TiedEmbedding
    return partial({"bert": bert.Bert, "ernie": ernie.Ernie, "gpt": gpt.Gpt}[family], size=transformer.SIZES[size])


def load_model(name: str) -> Callable[[ModelContext], Model]:
    """A function that adds the model to the default static programs."""
    if ":" not in name:
        return lambda context: network_class(name)(context).build_static()
    path, _, function_name = name.rpartition(":")
    spec = importlib.util.spec_from_file_location("progdiff_user_model", path)
    if spec is None or spec.loader is None:
        raise ProgdiffError(f"{path}: not a Python file")
    sys.path.insert(0, os.path.dirname(path))
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise ProgdiffError(f"{path}: importing it failed: {summarise(error)}") from None
    function = getattr(module, function_name, None)
    if not callable(function):
        functions = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise ProgdiffError(f"{path}: {unknown_name('function', function_name, functions)}")
    return lambda context: _as_model(function(context) if inspect.signature(function).parameters else function(), name)


def _as_model(returned: Any, name: str) -> Model:
    if isinstance(returned, (tuple, list)):
        returned = dict(zip(("loss", "checkpoints"), returned))
    fields = returned if isinstance(returned, dict) else {"loss": returned}
    for key in fields.keys() - Model.__dataclass_fields__.keys():
        raise ProgdiffError(f"{name}: {unknown_name('key in its result', key, Model.__dataclass_fields__)}")
    if not hasattr(fields.get("loss"), "block"):
        raise ProgdiffError(f"{name}: must return the loss variable, or a dict with it under 'loss'")
    return Model(**fields)
