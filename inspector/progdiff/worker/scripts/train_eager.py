"""Trains a built-in model in eager mode: data parallel, pipelined, recomputed, in half precision or fused."""

from functools import partial
from itertools import count
from typing import Any

import paddle
from paddle.distributed import fleet
from paddle.distributed.fleet.utils import tensor_fusion_helper

from progdiff.errors import ProgdiffError
from progdiff.worker import hints
from progdiff.worker.compat import IS_PADDLE_3
from progdiff.worker.models import mlp, network_class, tied_embedding
from progdiff.worker.models.context import ModelContext
from progdiff.worker.scripts.recipe import Recipe, advance


class Training:
    def __init__(self) -> None:
        self.recipe = recipe = Recipe.from_arguments()
        self.ranks, self.is_half = paddle.distributed.get_world_size(), "amp" in recipe.strategies
        self.half_dtype = recipe.setting("amp", "dtype", "float16")
        self.context = ModelContext(recipe.batch_size, dropout=recipe.dropout, steps=recipe.steps)
        paddle.seed(recipe.seed)
        with paddle.utils.unique_name.guard():
            self.network = self.layer = network_class(recipe.model)(self.context)
        self.schedule = self.network.learning_rate()
        if "pipeline" in recipe.strategies:
            self._build_pipeline()
        else:
            self._build_replica()

    def _optimizer_for(self, parameters: list[Any], decayed: list[Any]) -> Any:
        names = {parameter.name for parameter in decayed}
        options: dict[str, Any] = (
            {"apply_decay_param_fun": names.__contains__} if self.recipe.optimizer == "adamw" else {}
        )
        options |= {"multi_precision": True} if self.is_half else {}
        return self.recipe.make_optimizer(self.schedule, self.network.grad_clip(), parameters=parameters, **options)

    def _cast(self) -> None:
        if self.is_half:
            paddle.amp.decorate(self.network, level="O2", dtype=self.half_dtype)

    def _build_replica(self) -> None:
        recipe, parameters = self.recipe, self.network.parameters()
        if self.ranks > 1:
            paddle.distributed.init_parallel_env()
        decayed = [parameter for parameter in parameters if parameter.ndim > 1]
        fuses_first = recipe.setting("tensor_fusion", "fuse_before_cast", False)
        if not fuses_first:
            self._cast()
        if "tensor_fusion" in recipe.strategies:
            names = {parameter.name for parameter in decayed}
            act = tensor_fusion_helper.HOOK_ACTION.ALL_REDUCE
            decayed, parameters, _ = tensor_fusion_helper.fused_parameters(
                parameters, act=act, apply_decay_param_fun=names.__contains__
            )
        if fuses_first:
            self._cast()
        for block in self.network.blocks if "recompute" in recipe.strategies else ():
            block.forward = partial(fleet.utils.recompute, block.forward, use_reentrant=False)
        self.trained, self.optimizer = parameters, self._optimizer_for(parameters, decayed)

    def _build_pipeline(self) -> None:
        recipe, stages = self.recipe, self.recipe.layout.stages
        if recipe.model != "tied-embedding" or len(recipe.strategies) > 1:
            raise ProgdiffError("in eager mode, pipeline runs alone and on --model tied-embedding")
        strategy = fleet.DistributedStrategy()
        synced = {name: True for name in ("sync_param", "sync_moment") if recipe.setting("pipeline", name)}
        if synced and not IS_PADDLE_3:
            raise ProgdiffError(f"Paddle {paddle.__version__}'s pipeline has no {' or '.join(synced)}; use Paddle 3")
        strategy.hybrid_configs = {
            "dp_degree": self.ranks // stages,
            "mp_degree": 1,
            "pp_degree": stages,
            **({"pp_configs": synced} if synced else {}),
        }
        strategy.pipeline_configs = {
            name: recipe.setting("pipeline", name) for name in ("accumulate_steps", "micro_batch_size")
        }
        fleet.init(is_collective=True, strategy=strategy)
        parallel, topology = fleet.meta_parallel, fleet.get_hybrid_communicate_group().topology()
        layers = [
            parallel.SharedLayerDesc("table", tied_embedding.Table),
            *(
                parallel.LayerDesc(mlp.Block, self.context, f"block{index}")
                for index in range(len(self.network.blocks))
            ),
            parallel.SharedLayerDesc("table", tied_embedding.Table, forward_func=tied_embedding.Table.decode),
        ]
        with paddle.utils.unique_name.guard():
            self.layer = parallel.PipelineLayer(layers, topology=topology, loss_fn=tied_embedding.token_loss)
        initial = {parameter.name: parameter for parameter in self.network.parameters()}
        for parameter in self.layer.parameters():
            parameter.set_value(initial[parameter.name])
        parameters = self.layer.parameters()
        self.pipeline = fleet.distributed_model(self.layer)
        self.optimizer = fleet.distributed_optimizer(
            self._optimizer_for(parameters, [found for found in parameters if found.ndim > 1])
        )

    def _train_replica(self, data: dict[str, Any]) -> None:
        with paddle.amp.auto_cast(self.is_half, level="O2", dtype=self.half_dtype):
            loss, hints.metrics, _ = self.network(data)
        loss.backward()
        for parameter in self.trained if self.ranks > 1 else ():
            with paddle.no_grad():
                paddle.distributed.all_reduce(parameter.grad)
                parameter.grad.scale_(1 / self.ranks)
        self.optimizer.step()

    def train(self) -> None:
        recipe = self.recipe
        recipe.seed_dropout()
        for step in count():
            data = {name: paddle.to_tensor(values) for name, values in recipe.batch(self.network.batch, step).items()}
            if self.layer is self.network:
                self._train_replica(data)
            else:
                self.pipeline.train_batch(list(data.values()), self.optimizer)
            self.optimizer.clear_grad()
            advance(self.schedule)


if __name__ == "__main__":
    Training().train()
