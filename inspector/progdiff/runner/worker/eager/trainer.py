"""The built-in models in eager mode: data parallel, pipelined, recomputed, in half precision or with fused tensors."""

import importlib
from contextlib import nullcontext
from functools import partial
from typing import Any

import paddle
from paddle.distributed import fleet
from paddle.distributed.fleet.utils import tensor_fusion_helper

from progdiff.errors import ProgdiffError
from progdiff.runner.worker import exchange, workarounds
from progdiff.runner.worker.eager import cpu
from progdiff.runner.worker.eager.recorder import Recorder
from progdiff.runner.worker.models import mlp, network_class, tied_embedding
from progdiff.runner.worker.models.context import Batch, ModelContext
from progdiff.runner.worker.rank import Rank
from progdiff.runner.worker.trainer import StepResult, Trainer, as_float

#: The first step also creates optimizer state and exchanges shapes, so the second is the typical one.
RECORDED_STEP = 2


class EagerTrainer(Trainer):
    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        task = self.task
        if task.device == "cpu":
            cpu.prepare(rank)
        self.recorder = None if task.action == "reference" else Recorder()
        self.steps_done, self.recorded_step = (
            0,
            RECORDED_STEP if task.action == "build" else min(RECORDED_STEP, task.steps),
        )
        self.context = ModelContext(task.batch_size, dropout=task.dropout, steps=task.steps)
        paddle.seed(task.seed)
        with paddle.utils.unique_name.guard():
            self.network = self.layer = network_class(task.model)(self.context)
        self.make_batch = self.network.batch
        if task.ranks > 1:
            exchange.store()
        if "pipeline" in task.strategies:
            self._build_pipeline()
        else:
            self._build_replica()
        if task.action == "build":  # there is no program but the one that a step shows
            for step in range(RECORDED_STEP):
                self.step(self.batch(step, self.layout.batch_of(rank.number), task.batch_size))

    def _optimizer_for(self, parameters: list[Any], decayed: list[Any]) -> Any:
        names = {parameter.name for parameter in decayed}
        options: dict[str, Any] = (
            {"apply_decay_param_fun": names.__contains__} if self.task.optimizer == "adamw" else {}
        )
        options |= {"multi_precision": True} if "amp" in self.task.strategies and self.task.device == "gpu" else {}
        return self.make_optimizer(
            self.network.learning_rate(), self.network.grad_clip(), parameters=parameters, **options
        )

    def _cast(self) -> None:
        """The cast that `amp.decorate` makes at level O2, and skips on a CPU."""
        if "amp" in self.task.strategies:
            importlib.import_module("paddle.amp.auto_cast").amp_initialize(
                [self.network], self.task.setting("amp", "dtype", "float16"), None
            )
            if self.task.device == "cpu":
                cpu.compute_half_precision_in_float32(self.rank)

    def _build_replica(self) -> None:
        task, parameters = self.task, self.network.parameters()
        if task.ranks > 1:
            paddle.distributed.init_parallel_env()
        decayed = [parameter for parameter in parameters if parameter.ndim > 1]
        fuses_first = task.setting("tensor_fusion", "fuse_before_cast", False)
        if not fuses_first:
            self._cast()
        if "tensor_fusion" in task.strategies:
            if task.device == "cpu":
                cpu.fuse_tensors_in_host_memory(self.rank)
            names = {parameter.name for parameter in decayed}
            act = tensor_fusion_helper.HOOK_ACTION.ALL_REDUCE
            decayed, parameters, _ = tensor_fusion_helper.fused_parameters(
                parameters, act=act, apply_decay_param_fun=names.__contains__
            )
        if fuses_first:
            self._cast()
        for block in self.network.blocks if "recompute" in task.strategies else ():
            block.forward = partial(
                fleet.utils.recompute, block.forward, use_reentrant=False, preserve_rng_state=task.device == "gpu"
            )
        self.trained, self.optimizer = parameters, self._optimizer_for(parameters, decayed)

    def _build_pipeline(self) -> None:
        task, stages = self.task, self.layout.stages
        if task.model != "tied-embedding" or len(task.strategies) > 1:
            raise ProgdiffError("in eager mode, pipeline runs alone and on --model tied-embedding")
        strategy = fleet.DistributedStrategy()
        synced = {name: True for name in ("sync_param", "sync_moment") if task.setting("pipeline", name)}
        if synced and not workarounds.IS_PADDLE_3:
            raise ProgdiffError(f"Paddle {paddle.__version__}'s pipeline has no {' or '.join(synced)}; use Paddle 3")
        strategy.hybrid_configs = {
            "dp_degree": task.ranks // stages,
            "mp_degree": 1,
            "pp_degree": stages,
            **({"pp_configs": synced} if synced else {}),
        }
        strategy.pipeline_configs = {
            name: task.setting("pipeline", name) for name in ("accumulate_steps", "micro_batch_size")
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
        for parameter in initial.values():
            parameter._clear()  # or the recorder would take the plain model for part of this one
        parameters = self.layer.parameters()
        self.pipeline = fleet.distributed_model(self.layer)
        self.optimizer = fleet.distributed_optimizer(
            self._optimizer_for(parameters, [found for found in parameters if found.ndim > 1])
        )

    def _train_replica(self, data: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        on_gpu_in_half = "amp" in self.task.strategies and self.task.device == "gpu"
        with (
            paddle.amp.auto_cast(level="O2", dtype=self.task.setting("amp", "dtype", "float16"))
            if on_gpu_in_half
            else nullcontext()
        ):
            loss, metrics, _ = self.network.run(data)
        loss.backward()
        for parameter in self.trained if self.task.ranks > 1 else ():
            with paddle.no_grad():
                paddle.distributed.all_reduce(parameter.grad)
                parameter.grad.scale_(1 / self.task.ranks)
        self.optimizer.step()
        return loss, metrics

    def step(self, batch: Batch) -> StepResult:
        data = {name: paddle.to_tensor(values) for name, values in batch.items()}
        self.steps_done += 1
        recorder = self.recorder if self.steps_done == self.recorded_step else None
        with recorder.recording(partial(self.rank.write, "main_program.trace")) if recorder else nullcontext():
            is_pipeline = self.layer is not self.network
            loss, metrics = (
                (self.pipeline.train_batch(list(data.values()), self.optimizer), {})
                if is_pipeline
                else self._train_replica(data)
            )
        self.optimizer.clear_grad()
        return StepResult(as_float(loss), {name: as_float(value) for name, value in metrics.items()})

    def observe(self) -> dict[str, Any]:
        return {"recorded": self.steps_done == self.recorded_step}

    def parameters(self) -> dict[str, Any]:
        return {parameter.name: parameter.astype("float32").numpy() for parameter in self.layer.parameters()}


def create(rank: Rank) -> Trainer:
    return EagerTrainer(rank)
