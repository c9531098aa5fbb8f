"""A model under Fleet's static strategies."""

from dataclasses import replace
from typing import Any

import numpy as np
import paddle
from paddle.distributed import fleet

from progdiff.ir.job import Job
from progdiff.runner.worker import workarounds
from progdiff.runner.worker.models import load_model
from progdiff.runner.worker.models.context import Batch, Model, ModelContext
from progdiff.runner.worker.rank import Rank
from progdiff.runner.worker.settings import distributed_strategy
from progdiff.runner.worker.static import programs
from progdiff.runner.worker.static.executors import LoweredExecutor, PlainExecutor
from progdiff.runner.worker.static.lowering import as_ir
from progdiff.runner.worker.trainer import OpTime, StepResult, Trainer, as_float, part_of
from progdiff.strategies.marks import detect


class StaticTrainer(Trainer):
    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        task = self.task
        paddle.enable_static()
        self.build_model = load_model(task.model)
        self.main, self.startup = paddle.static.default_main_program(), paddle.static.default_startup_program()
        self.micro_batch_count, self.loader = task.setting("pipeline", "accumulate_steps", 1), None
        self.context = ModelContext(
            task.batch_size // self.micro_batch_count, self.layout.stages, self.layout.split, task.dropout, task.steps
        )
        if task.action == "reference":
            self._add_model().minimize(self.model.loss)
        else:
            self._build_with_fleet()
        self.own_main, self.own_startup = programs.own_programs(self.main, self.startup)

    def _add_model(self) -> Any:
        """Add the model to the default programs, and return its optimizer."""
        self.model: Model = self.build_model(self.context)
        self.data = [var for var in self.main.list_vars() if var.is_data]
        self.split_parameters = {parameter.name: parameter.is_distributed for parameter in self.main.all_parameters()}
        self.make_batch = self.model.batch or self._random_batch
        return self.make_optimizer(self.model.learning_rate, self.model.grad_clip)

    def _build_with_fleet(self) -> None:
        task, rank = self.task, self.rank
        if task.device == "cpu":
            workarounds.prepare_to_build_without_gpu(rank, "pipeline" in task.strategies)
        strategy = distributed_strategy(task.strategies, task.settings)
        fleet.init(is_collective=True, strategy=strategy)
        optimizer = self._add_model()
        if "pipeline" in task.strategies:
            self._add_reader()
        if "recompute" in task.strategies and task.setting("recompute", "checkpoints") is None:
            strategy.recompute_configs = {"checkpoints": [getattr(var, "name", var) for var in self.model.checkpoints]}
        self.optimizer = fleet.distributed_optimizer(optimizer, strategy)
        programs.observe_minimize(
            rank,
            lambda: self.optimizer.minimize(self.model.loss),
            self.model.loss,
            optimizer,
            strategy,
            task.strategies,
        )
        own_main, own_startup = programs.own_programs(self.main, self.startup)
        if self.model.after_minimize:
            self.model.after_minimize(own_main, own_startup)
        programs.dump(rank, self.main, self.startup)
        if task.action == "train":
            self._adopt_what_was_applied(own_main, own_startup)
        if rank.number == 0 and not task.extra.get("programs_only"):
            rank.write("serial_main_program.txt", str(self._plain_programs(with_optimizer=True)[0]))

    def _add_reader(self) -> None:
        """Paddle's pipeline takes no feed: its workers pull micro-batches from a reader, which must come first."""
        block = self.main.global_block()
        first = len(block.ops)
        with paddle.static.device_guard("gpu:0"):
            self.loader = paddle.base.io.DataLoader.from_generator(
                self.data, capacity=64, iterable=False, use_double_buffer=False
            )
        for index, op in enumerate(block.ops[first:]):
            inputs = {slot: op.input(slot) for slot in op.input_names}
            outputs = {slot: [block.var(name) for name in op.output(slot)] for slot in op.output_names}
            block._insert_op(index, type=op.type, inputs=inputs, outputs=outputs, attrs=op.all_attrs())
            block._remove_op(first + index + 1)

    def _adopt_what_was_applied(self, main: Any, startup: Any) -> None:
        applied = detect(Job([as_ir(main), replace(as_ir(startup), name="startup")]))
        self.merged_steps = applied.get("gradient_merge", {}).get("k_steps", 1)
        self.averages_parameters = "localsgd" in applied or "adaptive_localsgd" in applied
        self.is_adaptive = "adaptive_localsgd" in applied
        if main is self.main:  # no pipeline, though one may have been asked for
            self.layout = replace(self.layout, stages=1)
            self.batch_size, self.micro_batch_count = self.context.batch_size, 1
        elif self.task.device == "gpu":
            self.rank.facts["loss_is_of_last_micro_batch"] = True

    def _plain_programs(self, with_optimizer: bool) -> tuple[Any, Any]:
        """The model with no strategy, in programs of its own."""
        main, startup, schedule = paddle.static.Program(), paddle.static.Program(), self.schedule
        with paddle.static.program_guard(main, startup), paddle.utils.unique_name.guard():
            model = self.build_model(replace(self.context, batch_size=self.task.batch_size, stages=1, split=1))
            if with_optimizer:
                self.make_optimizer(model.learning_rate, model.grad_clip).minimize(model.loss)
        self.schedule = schedule
        return main, startup

    def _initial_weights(self) -> dict[str, Any]:
        """Pruned startup programs draw other random numbers, so all variants load the plain model's weights."""
        main, startup = self._plain_programs(with_optimizer=False)
        scope = paddle.static.Scope()
        paddle.seed(self.task.seed)
        paddle.static.Executor(paddle.CPUPlace()).run(startup, scope=scope)
        weights = {
            parameter.name: np.array(scope.find_var(parameter.name).get_tensor()) for parameter in main.all_parameters()
        }
        scope.erase(list(weights))
        return weights

    def _random_batch(self, rng: Any, samples: int) -> Batch:
        batch = {}
        for var in self.data:
            dtype = paddle.base.data_feeder.convert_dtype(var.dtype)
            shape = [samples, *(size if size > 0 else 8 for size in var.shape[1:])]
            batch[var.name] = (rng.standard_normal(shape) if "float" in dtype else rng.integers(2, size=shape)).astype(
                dtype
            )
        return batch

    def _tensor(self, name: str) -> Any:
        var = paddle.static.global_scope().find_var(name)
        return (
            var.get_tensor()
            if var and self.own_main.global_block().has_var(name) and var.get_tensor()._is_initialized()
            else None
        )

    def start(self) -> None:
        weights = self._initial_weights()
        arguments = (self.place, self.main, self.startup, self.micro_batch_count, self.loader)
        is_plain = self.task.device == "gpu" or self.task.action == "reference"
        self.executor = PlainExecutor(*arguments) if is_plain else LoweredExecutor(self.rank, *arguments)
        self.executor.start()
        self.kept = {
            name for op in self.own_startup.global_block().ops for name in op.output_arg_names
        } & self.split_parameters.keys()
        for name in self.kept & weights.keys():
            for copy in filter(None, map(self._tensor, (name, f"{name}@SNAPSHOT", f"{name}_fp32_master_0"))):
                part = part_of(weights[name], copy.shape(), self.rank.number % self.layout.split)
                if list(part.shape) == copy.shape():
                    copy.set(np.ascontiguousarray(part), self.place)
        if self.task.device == "gpu" and (
            self.task.setting("amp", "use_pure_fp16") or self.task.setting("amp", "use_pure_bf16")
        ):
            self.optimizer.amp_init(self.place)
        wanted = {"loss": self.model.loss, **self.model.metrics}
        written = {name for op in self.own_main.global_block().ops for name in op.output_arg_names}
        self.fetched = {label: var.name for label, var in wanted.items() if var.name in written}

    def step(self, batch: Batch) -> StepResult:
        values = dict(zip(self.fetched, map(as_float, self.executor.run(batch, list(self.fetched.values())))))
        return StepResult(values.pop("loss", None), values)

    def parameters(self) -> dict[str, Any]:
        part = self.rank.number % self.layout.split
        tensors = {name: self._tensor(name) for name in sorted(self.kept)}
        return {
            f"{name}#{part}" if self.split_parameters[name] else name: np.array(tensor)
            for name, tensor in tensors.items()
            if tensor
        }

    def observe(self) -> dict[str, Any]:
        if not self.averages_parameters:
            return {}
        step, last, period = (int(as_float(self._tensor(name))) for name in ("@STEP_COUNTER@", "last_step", "k_steps"))
        return {"averaged": step == last, **({"k_steps": period} if self.is_adaptive else {})}

    def profile(self, batches: list[Batch]) -> list[OpTime]:
        def run_steps() -> None:
            for batch in batches:
                self.step(batch)
                self.wait_for_device()

        return self.executor.profile(run_steps, len(batches))


def create(rank: Rank) -> Trainer:
    return StaticTrainer(rank)
