"""Trains a model under static Fleet. The variant's strategy comes in as it does for any script."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import paddle
from paddle.distributed import fleet

from progdiff.ir.names import (
    copies_of,
)
from progdiff.worker import hints
from progdiff.worker.compat import base
from progdiff.worker.models import load_model
from progdiff.worker.models.context import Batch, Model, ModelContext
from progdiff.worker.scopes import tensor_in
from progdiff.worker.scripts.recipe import Recipe, advance
from progdiff.worker.static.programs import own_program
from progdiff.worker.static.rewriting import plain_run
from progdiff.worker.watch import Arrays, part_of


def add_reader(data: list[Any]) -> Any:
    """Paddle's pipeline takes no feed: its workers pull micro-batches from a reader, which must come first."""
    block = paddle.static.default_main_program().global_block()
    first = len(block.ops)
    with paddle.static.device_guard("gpu:0"):
        loader = base.io.DataLoader.from_generator(data, capacity=64, iterable=False, use_double_buffer=False)
    for index, op in enumerate(block.ops[first:]):
        inputs = {slot: op.input(slot) for slot in op.input_names}
        outputs = {slot: [block.var(name) for name in op.output(slot)] for slot in op.output_names}
        block._insert_op(index, type=op.type, inputs=inputs, outputs=outputs, attrs=op.all_attrs())
        block._remove_op(first + index + 1)
    return loader


def random_batch(data: list[Any], rng: Any, samples: int) -> Batch:
    batch = {}
    for var in data:
        dtype = base.data_feeder.convert_dtype(var.dtype)
        shape = [samples, *(size if size > 0 else 8 for size in var.shape[1:])]
        batch[var.name] = (rng.standard_normal(shape) if "float" in dtype else rng.integers(2, size=shape)).astype(
            dtype
        )
    return batch


class Training:
    def __init__(self) -> None:
        self.recipe = recipe = Recipe.from_arguments()
        paddle.enable_static()
        self.main, self.startup = paddle.static.default_main_program(), paddle.static.default_startup_program()
        self.build_model, self.micro_batches = (
            load_model(recipe.model),
            recipe.setting("pipeline", "accumulate_steps", 1),
        )
        self.context = ModelContext(
            recipe.batch_size // self.micro_batches,
            recipe.layout.stages,
            recipe.layout.split,
            recipe.dropout,
            recipe.steps,
        )
        fleet.init(is_collective=True)
        self.model: Model = self.build_model(self.context)
        self.data = [var for var in self.main.list_vars() if var.is_data]
        self.loader = add_reader(self.data) if "pipeline" in recipe.strategies else None
        strategy = fleet.DistributedStrategy()
        if self.model.checkpoints:
            strategy.recompute_configs = {"checkpoints": [getattr(var, "name", var) for var in self.model.checkpoints]}
        optimizer = recipe.make_optimizer(self.model.learning_rate, self.model.grad_clip)
        fleet.distributed_optimizer(optimizer, strategy).minimize(self.model.loss)

    def plain_programs(self, with_optimizer: bool) -> tuple[Any, Any]:
        """The model with no strategy, in programs of its own."""
        main, startup = paddle.static.Program(), paddle.static.Program()
        with paddle.static.program_guard(main, startup), paddle.utils.unique_name.guard():
            model = self.build_model(replace(self.context, batch_size=self.recipe.batch_size, stages=1, split=1))
            if with_optimizer:
                self.recipe.make_optimizer(model.learning_rate, model.grad_clip).minimize(model.loss)
        return main, startup

    def initial_weights(self) -> Arrays:
        """Pruned startup programs draw other random numbers, so all variants load the plain model's weights."""
        main, startup = self.plain_programs(with_optimizer=False)
        scope = paddle.static.Scope()
        paddle.seed(self.recipe.seed)
        plain_run(paddle.static.Executor(paddle.CPUPlace()), startup, scope=scope)
        weights = {parameter.name: np.array(tensor_in(scope, parameter.name)) for parameter in main.all_parameters()}
        scope.erase(list(weights))
        return weights

    def load(self, weights: Arrays, place: Any) -> None:
        scope, part = paddle.static.global_scope(), hints.rank.number % self.recipe.layout.split
        for name, whole in weights.items():
            for copy in filter(None, (tensor_in(scope, held) for held in copies_of(name))):
                if list((own := part_of(whole, copy.shape(), part)).shape) == copy.shape():
                    copy.set(np.ascontiguousarray(own), place)

    def train(self) -> None:
        recipe, executor = self.recipe, paddle.static.Executor()
        weights = self.initial_weights()
        executor.run(self.startup)
        self.load(weights, executor.place)
        batch = partial(recipe.batch, self.model.batch or partial(random_batch, self.data))

        def micro_batches() -> Iterator[list[Any]]:
            for whole in map(batch, count()):
                yield from map(list, zip(*(np.split(whole[var.name], self.micro_batches) for var in self.data)))

        if self.loader is not None:
            self.loader.set_batch_generator(micro_batches)
            self.loader.start()
        hints.metrics.update(self.model.metrics)
        recipe.seed_dropout()
        for step in count():
            executor.run(
                self.main, None if self.loader else batch(step), [self.model.loss, *self.model.metrics.values()]
            )
            advance(self.model.learning_rate)


def main() -> None:
    training, task = Training(), hints.rank.task
    if task.action != "reference":
        if training.model.after_minimize:
            training.model.after_minimize(own_program(training.main), own_program(training.startup))
        if hints.rank.number == 0 and not task.is_trial:
            hints.rank.write("serial_main_program.txt", str(training.plain_programs(with_optimizer=True)[0]))
    if task.action != "build":
        training.train()


if __name__ == "__main__":
    main()
