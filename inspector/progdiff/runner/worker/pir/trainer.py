"""The built-in models under `paddle.distributed.to_static`."""

from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist

from progdiff.ir import operands
from progdiff.ir.kinds import COMMUNICATION, Kind
from progdiff.readers.dump import read_programs
from progdiff.runner.worker import exchange, workarounds
from progdiff.runner.worker.eager import cpu as eager_cpu
from progdiff.runner.worker.eager.trainer import EagerTrainer
from progdiff.runner.worker.models import network_class
from progdiff.runner.worker.models.context import Batch, ModelContext
from progdiff.runner.worker.models.network import Dense, Network
from progdiff.runner.worker.pir import cpu, programs
from progdiff.runner.worker.rank import CannotRun, Rank
from progdiff.runner.worker.trainer import StepResult, Trainer, as_float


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


class PirTrainer(Trainer):
    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        task, layout = self.task, self.layout
        if task.device == "cpu":
            cpu.prepare(rank, task.action == "train")
            workarounds.run_ops_in_program_order(rank)
        if task.action == "train" and task.ranks > 1:
            exchange.store()
            if task.device == "cpu":
                eager_cpu.give_each_gloo_group_a_store(rank)
        paddle.seed(task.seed)
        self.network = network_class(task.model)(ModelContext(task.batch_size, dropout=task.dropout, steps=task.steps))
        self.make_batch = self.network.batch
        ranks = np.arange(task.ranks).reshape(-1, layout.stages, layout.shards, layout.split)
        self.axes = [name for name, size in (("dp", layout.batches), ("mp", layout.split)) if size > 1] or ["dp"]
        shape = [{"dp": layout.batches, "mp": layout.split}[axis] for axis in self.axes]
        self.meshes = [
            dist.ProcessMesh(ranks[:, stage].reshape(shape), dim_names=self.axes) for stage in range(layout.stages)
        ]
        self.model = self._to_static(self._place_parameters())
        self.model.train()
        programs.dump(rank, self.model._engine)

    def _placements(self, **axis_of: int | None) -> list[Any]:
        return [dist.Replicate() if axis_of.get(axis) is None else dist.Shard(axis_of[axis]) for axis in self.axes]

    def _place_parameters(self) -> dict[int, tuple[Any, list[Any]]]:
        """Put each parameter on its stage, split where the layer says so. Returns the moves between stages."""
        network, stages = self.network, ModelContext(1, self.layout.stages)
        count = len(network.blocks)
        if self.layout.stages > count:
            raise ValueError(f"this model has {count} blocks, too few for {self.layout.stages} stages")
        stage_of = {
            id(layer): stages.stage_of(index, count)
            for index, block in enumerate(network.blocks)
            for layer in block.sublayers(True)
        }
        split_axis = {id(layer.linear): layer.split_axis for layer in network.sublayers() if isinstance(layer, Dense)}
        self.names: dict[str, tuple[str, bool]] = {}
        for path, layer in network.named_sublayers():
            mesh = self.meshes[stage_of.get(id(layer), 0 if path.startswith("embedding") else -1)]
            for key, parameter in list(layer._parameters.items()):
                axis = split_axis.get(id(layer)) if self.layout.split > 1 else None
                axis = axis if parameter.ndim == 2 else 0 if axis == 1 else None
                setattr(layer, key, dist.shard_tensor(parameter, mesh, self._placements(mp=axis)))
                self.names[getattr(layer, key).name] = parameter.name, axis is not None
        starts = [
            index for index in range(1, count) if stages.stage_of(index, count) != stages.stage_of(index - 1, count)
        ]
        return {index: (self.meshes[stages.stage_of(index, count)], self._batch_placements()) for index in starts}

    def _batch_placements(self) -> list[Any]:
        return self._placements(dp=0 if self.layout.batches > 1 else None)

    def _strategy(self) -> Any:
        task, strategy = self.task, dist.Strategy()
        if "gradient_merge" in task.strategies:
            merge = strategy.gradient_merge
            merge.enable, merge.k_steps, merge.avg = (
                True,
                task.setting("gradient_merge", "k_steps"),
                task.setting("gradient_merge", "avg", True),
            )
        if "recompute" in task.strategies:
            strategy._recompute.enable = True
        if "amp" in task.strategies:
            strategy.amp.enable = True
            for name, value in task.settings["amp"].items():
                setattr(strategy.amp, name, value)
        if "pipeline" in task.strategies:
            strategy.pipeline.enable = True
            strategy.pipeline.schedule_mode = task.setting("pipeline", "schedule_mode", "1F1B")
            strategy.pipeline.accumulate_steps = task.setting("pipeline", "accumulate_steps")
            strategy.pipeline.micro_batch_size = task.setting("pipeline", "micro_batch_size")
        return strategy

    def _to_static(self, moves: dict[int, tuple[Any, list[Any]]]) -> Any:
        task, network = self.task, self.network
        parameters = network.parameters()
        decayed = {parameter.name for parameter in parameters if parameter.ndim > 1}
        options = {"apply_decay_param_fun": decayed.__contains__} if task.optimizer == "adamw" else {}
        optimizer = self.make_optimizer(network.learning_rate(), network.grad_clip(), parameters=parameters, **options)
        if "sharding" in task.strategies:
            stage = getattr(dist, f"ShardingStage{task.setting('sharding', 'stage', 1)}")
            optimizer = dist.shard_optimizer(optimizer, stage("dp", self.meshes[0]))
        # to_static divides each batch into micro-batches itself, and wants their size.
        parts = task.setting("gradient_merge", "k_steps", 1) * task.setting("pipeline", "accumulate_steps", 1)
        if task.batch_size % parts:
            raise ValueError(f"a batch of {task.batch_size} does not divide into {parts} parts")
        spec = dist.auto_parallel.static.dist_input_spec.DistributedInputSpec
        inputs = []
        for name, (shape, dtype) in network.inputs.items():
            mesh = self.meshes[0 if name in network.embedded_inputs else -1]
            whole, local = ([task.batch_size * batches // parts, *shape] for batches in (self.layout.batches, 1))
            inputs.append(spec(whole, dtype, name, True, mesh, self._batch_placements(), local))
        layer = Staged(network, moves, "recompute" in task.strategies)
        return dist.to_static(layer, None, lambda loss: loss, optimizer, self._strategy(), [inputs, []])

    def start(self) -> None:
        if self.task.device == "gpu":
            return
        main = read_programs(str(self.model._engine._pir_dense_main_progs["train"]).encode(), "main")[0]
        communication = [op for op in main.live_ops() if op.kind in COMMUNICATION]
        for op in communication:
            if op.kind in (Kind.SEND, Kind.RECV, Kind.REDUCE_SCATTER):
                raise CannotRun(f"{op.type} has no CPU kernel")
        groups = {group.id: tuple(group.ranks) for group in cpu.process_groups().get_all_process_groups()}
        if len({groups.get(operands.ring_of(op)) for op in communication}) > 1:
            raise CannotRun("Paddle's CPU collectives can use only one communicator, and this program has several")

    def step(self, batch: Batch) -> StepResult:
        tensors = [paddle.to_tensor(batch[name]) for name in self.network.inputs]
        loss = self.model(*tensors)
        return StepResult(None if loss is None else as_float(loss))

    def parameters(self) -> dict[str, Any]:
        part, found = self.rank.number % self.layout.split, {}
        for own_name, (name, is_split) in self.names.items():
            var = paddle.static.global_scope().find_var(own_name)
            if var and var.get_tensor()._is_initialized():
                found[f"{name}#{part}" if is_split else name] = np.array(var.get_tensor()).astype("float32")
        return found


def create(rank: Rank) -> Trainer:
    # The plain model in one process needs no program.
    return EagerTrainer(rank) if rank.task.action == "reference" else PirTrainer(rank)
