"""On one card, a semi-automatic script's tensors stay whole, and its model runs eagerly instead of as a program."""

from functools import partial
from typing import Any, NoReturn

import paddle
import paddle.distributed as dist

from progdiff.worker.one_card.programs import enter_program
from progdiff.worker.one_card.steps import Steps
from progdiff.worker.one_card.summaries import NotComparable
from progdiff.worker.ops.tensors import tensors_in
from progdiff.worker.patches import wrap


class _EagerModel:
    """In the place of the model that `to_static` returns."""

    def __init__(self, steps: Steps, layer: Any, loss: Any, optimizer: Any, inputs: int | None, micro_batches: int):
        self._steps, self._layer, self._loss, self._optimizer = steps, layer, loss, optimizer
        self._inputs, self._micro_batches = inputs, micro_batches

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)

    def predict(self) -> None:
        self._layer.eval()

    def _loss_of(self, batch: list[Any]) -> Any:
        count = self._inputs or max(len(batch) - 1, 1)
        output = self._layer(*batch[:count])
        return self._loss(*tensors_in(output), *batch[count:]) if self._loss else output

    def __call__(self, *given: Any) -> Any:
        batch = tensors_in(given)
        if not self._layer.training:
            return self._loss_of(batch).numpy()
        self._steps.parameters.add_layer(self._layer)
        self._steps.probes.begin_training()
        enter_program(self._steps, batch)
        losses = []
        for micro_batch in zip(*(tensor.split(self._micro_batches) for tensor in batch)):
            losses.append(loss := self._loss_of(list(micro_batch)).mean())
            (loss / self._micro_batches).backward()
        self._optimizer.step()
        self._optimizer.clear_grad()
        return paddle.stack(losses).mean().numpy()


def _to_static(
    steps: Steps,
    compile_model: Any,
    layer: Any,
    loader: Any = None,
    loss: Any = None,
    optimizer: Any = None,
    strategy: Any = None,
    input_spec: Any = None,
) -> _EagerModel:
    inputs, micro_batches = len(input_spec[0]) if input_spec else None, 1
    if loader is not None and isinstance(first := loader.dataset[0], (list, tuple)):
        inputs = len(first[0]) if isinstance(first[0], (list, tuple)) else max(len(first) - 1, 1)
    if strategy is not None and strategy.pipeline.enable:
        micro_batches = strategy.pipeline.accumulate_steps
    elif strategy is not None and strategy.gradient_merge.enable:
        micro_batches = strategy.gradient_merge.k_steps
    return _EagerModel(steps, layer, loss, optimizer, inputs, micro_batches)


def _unchanged(replaced: Any, *arguments: Any, **options: Any) -> Any:
    return next(iter((*arguments, *options.values())))


def _as_tensor(shard: Any, data: Any, *arguments: Any, stop_gradient: bool | None = None, **options: Any) -> Any:
    tensor = data if isinstance(data, paddle.Tensor) else paddle.to_tensor(data)
    if stop_gradient is not None:
        tensor.stop_gradient = stop_gradient
    return tensor


def _from_function(make: Any, fn: Any, mesh: Any, placements: Any, *arguments: Any, **options: Any) -> Any:
    return fn(*arguments, **options)


def _parallelize(parallelize: Any, model: Any, optimizer: Any = None, *arguments: Any, **options: Any) -> Any:
    return model, optimizer


def _refuse_parts(assemble: Any, *arguments: Any, **options: Any) -> NoReturn:
    raise NotComparable("the script puts tensors together from each rank's part, with dtensor_from_local")


def keep_tensors_whole(steps: Steps) -> None:
    unchanged = ("reshard", "shard_layer", "shard_optimizer", "shard_dataloader", "shard_scaler", "unshard_dtensor")
    stand_ins: dict[str, Any] = dict.fromkeys(unchanged, _unchanged)
    stand_ins |= {
        "shard_tensor": _as_tensor,
        "dtensor_from_fn": _from_function,
        "to_static": partial(_to_static, steps),
    }
    stand_ins |= {"parallelize": _parallelize}
    for name, stand_in in stand_ins.items():
        if hasattr(dist, name):
            wrap(dist, name, stand_in)
    if hasattr(dist.auto_parallel.api, "dtensor_from_local"):
        wrap(dist.auto_parallel.api, "dtensor_from_local", _refuse_parts)
    wrap(dist.auto_parallel.interface, "recompute", _unchanged)
