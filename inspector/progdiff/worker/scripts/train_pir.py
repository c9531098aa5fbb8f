"""Trains a built-in model under `paddle.distributed.to_static`."""

from itertools import count
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist

from progdiff.worker.models import network_class
from progdiff.worker.models.context import ModelContext
from progdiff.worker.models.network import Dense, Network
from progdiff.worker.scripts.recipe import Recipe, advance


class Staged(paddle.nn.Layer):  # type: ignore[misc]
    """A network that returns its loss, and moves its activations to each block's stage."""

    def __init__(self, network: Network, moves: dict[int, tuple[Any, list[Any]]], recompute: bool) -> None:
        super().__init__()
        self.network, self.moves, self.names = network, moves, list(network.inputs)
        self.blocks = [dist.fleet.auto.recompute(block) if recompute else block for block in network.blocks]

    def forward(self, *inputs: Any) -> Any:
        data = dict(zip(self.names, inputs))
        hidden = self.network.embed(data)
        for index, block in enumerate(self.blocks):
            if index in self.moves:
                hidden = dist.reshard(hidden, *self.moves[index])
            hidden = block(hidden)
        return self.network.head(hidden, data)[0]


class Training:
    def __init__(self) -> None:
        self.recipe = recipe = Recipe.from_arguments()
        self.layout = layout = recipe.layout
        paddle.seed(recipe.seed)
        self.network = network_class(recipe.model)(
            ModelContext(recipe.batch_size, dropout=recipe.dropout, steps=recipe.steps)
        )
        self.schedule = self.network.learning_rate()
        ranks = np.arange(layout.ranks).reshape(-1, layout.stages, layout.shards, layout.split)
        self.axes = [name for name, size in (("dp", layout.batches), ("mp", layout.split)) if size > 1] or ["dp"]
        shape = [{"dp": layout.batches, "mp": layout.split}[axis] for axis in self.axes]
        self.meshes = [
            dist.ProcessMesh(ranks[:, stage].reshape(shape), dim_names=self.axes) for stage in range(layout.stages)
        ]
        self.model = self._to_static(self._place_parameters())
        self.model.train()

    def _placements(self, **axis_of: int | None) -> list[Any]:
        return [dist.Replicate() if axis_of.get(axis) is None else dist.Shard(axis_of[axis]) for axis in self.axes]

    def _place_parameters(self) -> dict[int, tuple[Any, list[Any]]]:
        """Put each parameter on its stage, split where the layer says so. Returns the moves between stages."""
        network, stages = self.network, ModelContext(1, self.layout.stages)
        blocks = len(network.blocks)
        if self.layout.stages > blocks:
            raise ValueError(f"this model has {blocks} blocks, too few for {self.layout.stages} stages")
        stage_of = {
            id(layer): stages.stage_of(index, blocks)
            for index, block in enumerate(network.blocks)
            for layer in block.sublayers(True)
        }
        split_axis = {id(layer.linear): layer.split_axis for layer in network.sublayers() if isinstance(layer, Dense)}
        for path, layer in network.named_sublayers():
            mesh = self.meshes[stage_of.get(id(layer), 0 if path.startswith("embedding") else -1)]
            for key, parameter in list(layer._parameters.items()):
                axis = split_axis.get(id(layer)) if self.layout.split > 1 else None
                axis = axis if parameter.ndim == 2 else 0 if axis == 1 else None
                setattr(layer, key, dist.shard_tensor(parameter, mesh, self._placements(mp=axis)))
        starts = [
            index for index in range(1, blocks) if stages.stage_of(index, blocks) != stages.stage_of(index - 1, blocks)
        ]
        return {index: (self.meshes[stages.stage_of(index, blocks)], self._batch_placements()) for index in starts}

    def _batch_placements(self) -> list[Any]:
        return self._placements(dp=0 if self.layout.batches > 1 else None)

    def _strategy(self) -> Any:
        recipe, strategy = self.recipe, dist.Strategy()
        if "gradient_merge" in recipe.strategies:
            merge = strategy.gradient_merge
            merge.enable, merge.k_steps, merge.avg = (
                True,
                recipe.setting("gradient_merge", "k_steps"),
                recipe.setting("gradient_merge", "avg", True),
            )
        if "recompute" in recipe.strategies:
            strategy._recompute.enable = True
        if "amp" in recipe.strategies:
            strategy.amp.enable = True
            for name, value in recipe.settings["amp"].items():
                setattr(strategy.amp, name, value)
        if "pipeline" in recipe.strategies:
            strategy.pipeline.enable, strategy.pipeline.pp_degree = True, self.layout.stages
            strategy.pipeline.schedule_mode = recipe.setting("pipeline", "schedule_mode", "1F1B")
            strategy.pipeline.accumulate_steps = recipe.setting("pipeline", "accumulate_steps")
            strategy.pipeline.micro_batch_size = recipe.setting("pipeline", "micro_batch_size")
        return strategy

    def _to_static(self, moves: dict[int, tuple[Any, list[Any]]]) -> Any:
        recipe, network = self.recipe, self.network
        parameters = network.parameters()
        decayed = {parameter.name for parameter in parameters if parameter.ndim > 1}
        options = {"apply_decay_param_fun": decayed.__contains__} if recipe.optimizer == "adamw" else {}
        optimizer = recipe.make_optimizer(self.schedule, network.grad_clip(), parameters=parameters, **options)
        if "sharding" in recipe.strategies:
            stage = getattr(dist, f"ShardingStage{recipe.setting('sharding', 'stage', 1)}")
            optimizer = dist.shard_optimizer(optimizer, stage("dp", self.meshes[0]))
        # to_static divides each batch into micro-batches itself, and wants their size.
        parts = recipe.setting("gradient_merge", "k_steps", 1) * recipe.setting("pipeline", "accumulate_steps", 1)
        if recipe.batch_size % parts:
            raise ValueError(f"a batch of {recipe.batch_size} does not divide into {parts} parts")
        spec = dist.auto_parallel.static.dist_input_spec.DistributedInputSpec
        inputs = []
        for name, (shape, dtype) in network.inputs.items():
            mesh = self.meshes[0 if name in network.embedded_inputs else -1]
            whole, local = ([recipe.batch_size * batches // parts, *shape] for batches in (self.layout.batches, 1))
            inputs.append(spec(whole, dtype, name, True, mesh, self._batch_placements(), local))
        layer = Staged(network, moves, "recompute" in recipe.strategies)
        return dist.to_static(layer, None, lambda loss: loss, optimizer, self._strategy(), [inputs, []])

    def train(self) -> None:
        self.recipe.seed_dropout()
        for step in count():
            batch = self.recipe.batch(self.network.batch, step)
            self.model(*(paddle.to_tensor(batch[name]) for name in self.network.inputs))
            advance(self.schedule)


if __name__ == "__main__":
    Training().train()
