"""Eager scripts. A step runs from the first layer that is called to the optimizer's update."""

from typing import Any

import paddle
from paddle.distributed import fleet

from progdiff.runner.worker import exchange, hints, workarounds
from progdiff.runner.worker.compat import IS_PADDLE_2_4, core
from progdiff.runner.worker.eager import cpu
from progdiff.runner.worker.eager.recorder import Recorder, live
from progdiff.runner.worker.failures import CannotRun
from progdiff.runner.worker.watch import Arrays, Mode, Step, Watch, as_float, current_rate, samples_in


class EagerMode(Mode):
    name = "eager"

    def __init__(self, watch: Watch) -> None:
        super().__init__(watch)
        self._recorder: Recorder | None = None
        self._parameters: dict[str, Any] = {}
        self._started: float | None = None
        self._samples: int | None = None
        self._losses: list[Any] = []
        self._is_in_pipeline = self._is_in_backward = self._has_groups = False
        # The first step also creates optimizer state and exchanges shapes, so the second is the typical one.
        is_short = self.task.steps < 2 if self.task.action == "train" else self.task.directory is not None
        self._traced_step = 0 if self.task.action == "reference" else 1 if is_short else 2

    def install(self) -> None:
        if self.task.is_alone and self.task.mode == "auto":
            self._ask_for_peers()
            return
        if self.task.device == "cpu" and not self.task.directory:
            workarounds.give_cpu_ranks_a_device_id(self.rank)
        self._recorder = Recorder(self._after_update)
        workarounds.wrap(paddle.distributed, "init_parallel_env", self._init_parallel_env)
        workarounds.wrap(paddle.nn.Layer, "__call__", self._call_layer)
        workarounds.wrap(core.eager, "run_backward", self._backward)
        parallel = fleet.meta_parallel
        for pipeline in (parallel.PipelineParallel, *parallel.PipelineParallel.__subclasses__()):
            if "train_batch" in vars(pipeline):
                workarounds.wrap(pipeline, "train_batch", self._train_batch)

    def _ask_for_peers(self) -> None:
        """Only a static script can be built by one rank alone."""

        def stop(*arguments: Any, **options: Any) -> None:
            if IS_PADDLE_2_4:
                self.rank.fail(CannotRun("with Paddle 2.4, progdiff builds static scripts only"))
            self.rank.leave("needs peers")

        def connect(function: Any, *arguments: Any, **options: Any) -> Any:
            return stop() if paddle.in_dynamic_mode() and self.task.ranks > 1 else function(*arguments, **options)

        def init(function: Any, *arguments: Any, **options: Any) -> Any:
            # Many static scripts call this before `enable_static`. An eager one shows itself at its next call.
            if not paddle.in_dynamic_mode() or self.task.ranks == 1:
                return function(*arguments, **options)
            for name in ("get_hybrid_communicate_group", "distributed_model"):
                workarounds.wrap(fleet, name, connect)
            self._has_groups = True
            paddle.enable_static()
            try:
                return function(*arguments, **options)
            finally:
                paddle.disable_static()

        workarounds.wrap(paddle.distributed, "init_parallel_env", connect)
        workarounds.wrap(fleet, "init", init)
        core.eager.run_backward = stop

    def _init_parallel_env(self, initialise: Any, *arguments: Any) -> Any:
        if paddle.in_dynamic_mode() and self.rank.has_peers and not self._has_groups:
            self._has_groups = True
            exchange.store(self.rank)
            if self.task.device == "cpu":
                cpu.prepare_groups(self.rank)
                if self.task.directory:
                    cpu.fuse_tensors_in_host_memory(self.rank)
        return initialise(*arguments)

    def _begin(self, batch: Any) -> None:
        watch = self.watch
        is_training = paddle.in_dynamic_mode() and paddle.is_grad_enabled() and watch.mode in (None, self)
        if self._started is not None or not is_training or watch.is_concluded or watch.is_inside_step:
            return
        assert self._recorder is not None
        if not self._parameters:
            self._parameters = self._recorder.find_parameters()
            self._optimizers = live(paddle.optimizer.Optimizer)
        if not self._optimizers:  # the script only tries its model out
            self._parameters = {}
            return
        self.rank.tell(mode=self.name, optimizer=type(self._optimizers[0]).__name__)
        if self.task.action != "build":
            self.rank.report_built()
        watch.begin_step(self)
        if watch.steps + 1 == self._traced_step:
            self._recorder.start()
        self._samples, self._rate, self._started = samples_in(batch), current_rate(self._optimizers[0]), watch.now()

    def _call_layer(self, call: Any, layer: Any, *inputs: Any, **options: Any) -> Any:
        self._begin(inputs)
        return call(layer, *inputs, **options)

    def _backward(self, backward: Any, losses: Any, *arguments: Any) -> Any:
        if self.watch.is_concluded:
            self.watch.stop()
        if self._is_in_backward:  # recompute starts a pass of its own
            return backward(losses, *arguments)
        self._begin(())
        self._losses += losses[:1]
        self._is_in_backward = True
        try:
            return backward(losses, *arguments)
        finally:
            self._is_in_backward = False

    def _train_batch(self, train: Any, pipeline: Any, data: Any, *arguments: Any, **options: Any) -> Any:
        if self.watch.is_concluded:
            self.watch.stop()
        self._begin(data)
        was_inside, self._is_in_pipeline = self._is_in_pipeline, True
        loss = train(pipeline, data, *arguments, **options)
        self._losses, self._is_in_pipeline = [loss], was_inside
        self._after_update()
        return loss

    def _after_update(self) -> None:
        if self._started is None or self._is_in_pipeline:
            return
        seconds, self._started = self.watch.now() - self._started, None
        if is_traced := self._write_trace():
            self.rank.tell(batches=hints.batches or self.task.ranks, merged_steps=1)
            self.watch.built(self.name)
        losses, self._losses = [as_float(loss) for loss in self._losses if loss is not None], []
        metrics = self._rate | {name: as_float(value) for name, value in hints.metrics.items()}
        step = Step(
            as_float(losses) if losses else None, seconds, self._samples, True, metrics, {"recorded": is_traced}
        )
        self.watch.end_step(step)

    def _write_trace(self) -> bool:
        if self._recorder is None or not self._recorder.is_recording:
            return False
        self.rank.write("main_program.trace", self._recorder.stop())
        return True

    def parameters(self) -> Arrays:
        """Batch statistics differ between replicas by design, and so do the parts of a split parameter."""
        return {
            name + f"#{self.rank.number}" * getattr(found, "is_distributed", False): found.astype("float32").numpy()
            for name, found in self._parameters.items()
            if not found.stop_gradient and found._is_initialized()
        }

    def at_script_error(self) -> None:
        if self.task.is_alone and self._has_groups and paddle.in_dynamic_mode():
            self.rank.leave("needs peers")
        self._write_trace()  # this also gives stderr back, for the traceback

    def at_script_end(self) -> None:
        self._write_trace()
