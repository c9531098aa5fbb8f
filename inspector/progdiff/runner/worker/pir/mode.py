"""Semi-automatic scripts under `paddle.distributed.to_static`. A step is one call of the model."""

from typing import Any

import numpy as np
import paddle

from progdiff.ir import operands
from progdiff.ir.kinds import COMMUNICATION, Kind
from progdiff.readers.dump import read_programs
from progdiff.runner.worker import exchange, hints, workarounds
from progdiff.runner.worker.eager.parameters import replicated_data
from progdiff.runner.worker.failures import CannotRun
from progdiff.runner.worker.pir import cpu
from progdiff.runner.worker.static.programs import tensor_in
from progdiff.runner.worker.watch import Arrays, Mode, Step, Watch, as_float, checksums_of, current_rate, samples_in

_SWITCHES = ("gradient_merge", "recompute", "amp", "sharding", "pipeline")


def _check_cpus_can_run(program: Any) -> None:
    communication = [
        op for op in read_programs(str(program).encode(), "main")[0].live_ops() if op.kind in COMMUNICATION
    ]
    for op in communication:
        if op.kind in (Kind.SEND, Kind.RECV, Kind.REDUCE_SCATTER):
            raise CannotRun(f"{op.type} has no CPU kernel")
    groups = {group.id: tuple(group.ranks) for group in cpu.process_groups().get_all_process_groups()}
    if len({groups.get(operands.ring_of(op)) for op in communication}) > 1:
        raise CannotRun("Paddle's CPU collectives can use only one communicator, and this program has several")


class PirMode(Mode):
    name = "pir"

    def __init__(self, watch: Watch) -> None:
        super().__init__(watch)
        self._has_mesh = False
        #: Each parameter's name in the scope, by the name that it is compared under.
        self._sources: dict[str, str] = {}

    def install(self) -> None:
        workarounds.wrap(paddle.distributed.ProcessMesh, "__init__", self._make_mesh)
        workarounds.wrap(paddle.distributed.DistModel, "__call__", self._call)

    def _make_mesh(self, make: Any, *arguments: Any, **options: Any) -> None:
        if self.task.is_alone and self.task.mode == "auto":
            self.rank.leave("needs peers")
        if not self._has_mesh:
            self._has_mesh = True
            is_connected = self.rank.has_peers and self.task.action == "train"
            if is_connected:
                exchange.store(self.rank)
            if self.task.device == "cpu":
                cpu.prepare(self.rank)
        make(*arguments, **options)

    def _dump(self, engine: Any) -> None:
        self.rank.write("main_program.txt", str(engine._pir_dense_main_progs["train"]))
        self.rank.write("startup_program.txt", str(engine._startup_progs["train"]))
        self.rank.write("dist_main_program.txt", str(engine._pir_dist_main_progs["train"]))
        # A pipeline's schedule is only in its plan.
        for job_type in engine._job_plan.job_types() if engine._job_plan is not None else ():
            self.rank.write(f"job_{job_type}.txt", str(engine._job_plan.ir_program(job_type)))

    def _begin_training(self, engine: Any) -> None:
        if self.task.directory:
            requested = [name for name in _SWITCHES if getattr(engine._strategy, name).enable]
            self.rank.tell(requested=requested, optimizer=type(engine._optimizer).__name__)
        self.rank.tell(batches=hints.batches or 1, merged_steps=1)
        self._dump(engine)
        self.watch.built(self.name)
        try:
            if self.task.device == "cpu":
                _check_cpus_can_run(engine._pir_dense_main_progs["train"])
        except CannotRun as error:
            self.rank.fail(error)
        for parameter in engine._model.parameters():
            name, mesh = hints.plain_names.get(parameter.name, parameter.name), parameter.process_mesh
            if not parameter.stop_gradient and (mesh is None or self.rank.number in mesh.process_ids):
                place = np.unravel_index(mesh.process_ids.index(self.rank.number), mesh.shape) if mesh else ()
                parts = [str(at) for at, placement in zip(place, parameter.placements or ()) if placement.is_shard()]
                self._sources[name + "#" * bool(parts) + "".join(parts)] = parameter.name

    def _call(self, call: Any, model: Any, *batch: Any) -> Any:
        watch, is_training = self.watch, model._mode == "train"
        if is_training:
            if watch.mode is None:
                self._begin_training(model._engine)
            watch.begin_step(self)
        data = checksums_of(replicated_data(batch, self.rank.number))
        rate, started, watch.is_inside_step = current_rate(model._engine._optimizer), watch.now(), True
        try:
            loss = call(model, *batch)
        finally:
            watch.is_inside_step = False
        if is_training:
            seconds, details = watch.now() - started, {"replicated_data": data}
            watch.end_step(
                Step(None if loss is None else as_float(loss), seconds, samples_in(batch), True, rate, details)
            )
        return loss

    def parameters(self) -> Arrays:
        tensors = {name: tensor_in(paddle.static.global_scope(), source) for name, source in self._sources.items()}
        return {name: np.array(tensor).astype("float32") for name, tensor in tensors.items() if tensor is not None}
