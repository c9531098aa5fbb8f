"""Finds the turning points of an eager script: a model's call, a backward pass, an update."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import paddle
from paddle.distributed import fleet

from progdiff.ir.program import OPTIMIZE
from progdiff.worker import patches
from progdiff.worker.compat import core
from progdiff.worker.eager.parameters import Fusion, stored
from progdiff.worker.eager.tracing.tracer import Tracer
from progdiff.worker.ops.group_calls import group_around
from progdiff.worker.ops.tensors import ByTensor, Tensor, has_values, read
from progdiff.worker.patches import with_subclasses, wrap

#: Optimizers that wrap another, and are no subclass of Paddle's.
_WRAPPERS = {
    "fleet.meta_optimizers.dygraph_optimizer": ("HybridParallelOptimizer", "HeterParallelOptimizer"),
    "fleet.meta_optimizers.dygraph_optimizer.dygraph_sharding_optimizer": (
        "DygraphShardingOptimizer",
        "DygraphShardingOptimizerV2",
    ),
    "fleet.utils.mix_precision_utils": ("MixPrecisionOptimizer",),
    "auto_parallel.api": ("_ShardOptimizer",),
}
_INNER = ("_inner_opt", "_optim", "inner_optimizer")


class Follower(Protocol):
    def begins_training(self, layer: Any, batch: Any) -> None: ...
    def begins_evaluation(self, layer: Any, batch: Any) -> None: ...
    def has_output(self, output: Any) -> None: ...
    def has_loss(self, loss: float, is_whole: bool) -> None: ...
    def begins_backward(self, losses: Any, divisor: float | None) -> None: ...
    def ends_backward(self, is_from_gradient: bool) -> None: ...
    def begins_update(self, optimizer: Any) -> None: ...
    def ends_update(self, optimizer: Any, scaler: Any) -> None: ...
    def communicates(self, parameters: list[Any]) -> None: ...


def innermost(optimizer: Any) -> Any:
    inner = next((vars(optimizer)[name] for name in _INNER if name in vars(optimizer)), None)
    return optimizer if inner is None or inner is optimizer else innermost(inner)


class _WatchedReducer:
    def __init__(self, reducer: Any, arm: Callable[[], None]) -> None:
        self._reducer, self._arm = reducer, arm

    def prepare_for_backward(self, outputs: Any) -> None:
        self._arm()
        self._reducer.prepare_for_backward(outputs)


class Probes:
    def __init__(self, tracer: Tracer, follower: Follower) -> None:
        self._tracer, self._follower, self._dispatch = tracer, follower, tracer.dispatch
        #: How many calls of models, and how many updates, are under way.
        self._depth = self._updates = 0
        self.is_in_backward = False
        self._armed: dict[int, tuple[list[list[Any]], Any]] = {}
        self._unscaled: ByTensor[float] = ByTensor()
        #: The number that each loss was divided by, as a step of several passes does.
        self._divisors: ByTensor[float] = ByTensor()
        self._wrapped: set[Any] = set()

    @property
    def is_outside_models(self) -> bool:
        return not (self._depth or self._updates)

    @property
    def is_in_outermost_call(self) -> bool:
        return self._depth == 1 and not self._updates

    @property
    def is_updating(self) -> bool:
        return bool(self._updates)

    @property
    def is_at_top(self) -> bool:
        return self.is_outside_models and self._dispatch.is_visible

    def install(self) -> None:
        wrap(paddle.nn.Layer, "__call__", self._call_layer)
        wrap(core.eager, "run_backward", self._backward)
        wrap(Tensor, "__truediv__", self._divide)
        wrap(core, "EagerReducer", self._make_reducer)
        helper = importlib.import_module("paddle.distributed.fleet.utils.tensor_fusion_helper")
        wrap(helper, "flatten_dense_tensors", self._fuse)
        stage3 = importlib.import_module("paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage3")
        wrap(stage3.GroupShardedStage3, "__init__", self._slice_all)
        if hasattr(helper, "ShardingGradView"):
            wrap(helper.ShardingGradView, "__init__", self._slice_one)
        apply = vars(core.eager.PyLayer)["apply"]
        patches.assign(paddle.autograd.PyLayer, "apply", classmethod(partial(self._apply, apply)))
        for pipeline in with_subclasses(fleet.meta_parallel.pipeline_parallel.MetaParallelBase):
            for name in {"train_batch", "forward_backward_pipeline", "eval_batch"} & vars(pipeline).keys():
                wrap(pipeline, name, partial(self._run_pipeline, name != "eval_batch"))
        for scaler in (paddle.amp.AmpScaler, paddle.amp.GradScaler):
            wrap(scaler, "scale", self._scale)
            for name in {"step", "minimize"} & vars(scaler).keys():
                wrap(scaler, name, self._update_scaled)
        wrap(paddle.optimizer.Optimizer, "__init__", self._make_optimizer)
        for kind in with_subclasses(paddle.optimizer.Optimizer):  # Paddle 2's AdamW never calls that function
            self._watch_optimizers_like(kind)
        for module, names in _WRAPPERS.items():
            for name in vars(found := importlib.import_module(f"paddle.distributed.{module}")).keys() & names:
                self._watch_optimizers_like(getattr(found, name))

    def _watch_optimizers_like(self, kind: Any) -> None:
        for owner in set(kind.__mro__) - self._wrapped:
            self._wrapped.add(owner)
            # Sharding's third level puts a function of its own in the place of `step`.
            for name in {"step", "minimize", "_create_optimization_pass"} & vars(owner).keys():
                wrap(owner, name, self._update)

    def _make_optimizer(self, make: Any, optimizer: Any, *arguments: Any, **options: Any) -> None:
        self._watch_optimizers_like(type(optimizer))
        make(optimizer, *arguments, **options)

    @contextmanager
    def _nested(self) -> Iterator[None]:
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def _enter(self, layer: Any, batch: Any, is_training: bool) -> None:
        if self.is_at_top and self._tracer.parameters.add_layer(layer):
            with self._dispatch.hidden():
                self._follower.begins_training(layer, batch) if is_training else self._follower.begins_evaluation(
                    layer, batch
                )

    def _call_layer(self, call: Any, layer: Any, /, *inputs: Any, **options: Any) -> Any:
        if not self._dispatch.is_visible:
            return call(layer, *inputs, **options)
        if self.is_outside_models:
            self._enter(layer, [inputs, options], paddle.is_grad_enabled() and layer.training)
        parameters = self._tracer.parameters
        parameters.add_layer(layer)
        outer, parameters.current_layer = parameters.current_layer, layer
        if parameters.recomputed is not None:
            parameters.recomputed += layer.parameters(include_sublayers=False)
        self._depth += 1  # `_nested` is too slow for every layer
        try:
            result = call(layer, *inputs, **options)
        finally:
            self._depth -= 1
            parameters.current_layer = outer
        if self.is_at_top:
            self._follower.has_output(result)
        return result

    def _apply(self, apply: Any, kind: Any, /, *arguments: Any, **options: Any) -> Any:
        if self.is_at_top and paddle.is_grad_enabled() and any(map(callable, arguments)):
            self.begin_training()  # a whole model may be recomputed
        with self._nested():
            return self._tracer.apply_python_layer(partial(apply, kind, *arguments, **options), [arguments, options])

    def begin_training(self, given: Any = ()) -> None:
        with self._dispatch.hidden():
            self._follower.begins_training(None, given)

    def _run_pipeline(self, is_training: bool, run: Any, pipeline: Any, *arguments: Any, **options: Any) -> Any:
        is_outermost = self.is_at_top
        self._enter(pipeline, [arguments, options], is_training)
        with self._nested():
            loss = run(pipeline, *arguments, **options)
        if is_training and is_outermost and isinstance(loss, paddle.Tensor):
            self._follower.has_loss(float(read(loss).mean()), is_whole=True)
        return loss

    def _backward(self, run: Any, losses: Any, seeds: Any, *arguments: Any) -> None:
        if not self._dispatch.is_visible:
            run(losses, seeds, *arguments)
            return
        if (
            self.is_at_top
            and not seeds
            and all(loss.is_leaf and loss not in self._tracer.parameters for loss in losses)
        ):  # it reaches nothing, as after a pipeline's own backward pass
            with self._dispatch.hidden():
                run(losses, seeds, *arguments)
            return
        if self.is_at_top:
            self.begin_training(losses)
            self._follower.begins_backward(losses, self._divisors.get(losses[0]))
        is_outermost, self.is_in_backward = not self.is_in_backward, True
        if is_outermost and not seeds and has_values(losses[0]):
            unscaled = self._unscaled.get(losses[0])
            self._follower.has_loss(float(read(losses[0]).mean()) if unscaled is None else unscaled, is_whole=False)
        try:
            with self._nested():
                self._tracer.backward(partial(run, losses, seeds, *arguments), losses, seeds)
        finally:
            self.is_in_backward = not is_outermost
        if is_outermost:
            self._armed = {key: plan for key, plan in self._armed.items() if not self._tracer.reduce_buckets(*plan)}
            with self._dispatch.hidden():
                self._follower.ends_backward(is_from_gradient=bool(seeds))

    def _divide(self, divide: Any, tensor: Any, other: Any) -> Any:
        result = divide(tensor, other)
        if isinstance(other, int) and not tensor.stop_gradient and self.is_at_top:
            self._divisors[result] = other
        return result

    def _scale(self, scale: Any, scaler: Any, var: Any) -> Any:
        loss = var  # a script may give it by Paddle's name
        if (step_trace := self._tracer.step_trace) and scaler._enable:
            step_trace.cells.assign(
                scaler._scale, step_trace.cells.named(scaler._scale, "loss_scaling", persistable=True)
            )
        scaled = scale(scaler, loss)
        if self._dispatch.is_visible and has_values(loss):
            self._unscaled[scaled] = float(read(loss).mean())
            if divisor := self._divisors.get(loss):
                self._divisors[scaled] = divisor
        return scaled

    @contextmanager
    def _updating(self, optimizer: Any, scaler: Any) -> Iterator[None]:
        if self._updates or not self._dispatch.is_visible:
            yield
            return
        with self._dispatch.hidden():
            self._follower.begins_update(innermost(optimizer))
        self._updates += 1
        try:
            with self._tracer.in_phase(OPTIMIZE):
                yield
        finally:
            self._updates -= 1
        with self._dispatch.hidden():
            self._follower.ends_update(innermost(optimizer), scaler)

    def _update(self, update: Any, optimizer: Any, *arguments: Any, **options: Any) -> Any:
        with self._updating(optimizer, None):
            return update(optimizer, *arguments, **options)

    def _update_scaled(self, update: Any, scaler: Any, optimizer: Any, *arguments: Any, **options: Any) -> Any:
        with self._updating(optimizer, scaler if scaler._enable else None):
            return update(scaler, optimizer, *arguments, **options)

    def _make_reducer(self, make: Any, parameters: Any, buckets: Any, sparse: Any, group: Any, *rest: Any) -> Any:
        plan = [[parameters[index] for index in bucket] for bucket in buckets], group_around(group)
        self._follower.communicates(parameters)
        with self._dispatch.hidden():
            reducer = make(parameters, buckets, sparse, group, *rest)
        return _WatchedReducer(reducer, lambda: self._armed.update({id(plan): plan}))

    def _slice_all(self, make: Any, sharded: Any, *arguments: Any, **options: Any) -> None:
        parameters = self._tracer.parameters
        parameters.are_sliced = True
        make(sharded, *arguments, **options)
        for parameter in sharded._layer.parameters():
            if stored(parameter) is not parameter:
                parameters.slice_starts[parameter] = int(sharded._rank * stored(parameter)._numel())

    def _slice_one(self, make: Any, view: Any, *arguments: Any, **options: Any) -> None:
        self._tracer.parameters.are_sliced = True
        make(view, *arguments, **options)
        self._tracer.parameters.slice_starts[view._param] = int(view._param_begin - view._index)

    def _fuse(self, flatten: Any, parameters: list[Any], *arguments: Any, **options: Any) -> Any:
        result = flatten(parameters, *arguments, **options)
        if buffers := [part.buffer for part in result if hasattr(part, "buffer")]:
            self._tracer.parameters.fusions.append(Fusion(list(parameters), *[None, *buffers][-2:]))
        return result
