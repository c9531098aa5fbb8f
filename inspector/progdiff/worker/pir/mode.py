"""Semi-automatic scripts under `paddle.distributed.to_static`. A step is one call of the model."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import paddle

from progdiff.errors import ProgdiffError
from progdiff.recording.experiments import MAIN
from progdiff.recording.records import Key, Profiled, Step
from progdiff.worker import exchange, patches, workarounds
from progdiff.worker.failures import CannotRun
from progdiff.worker.gpu import transfers
from progdiff.worker.one_card.programs import ProgramSteps
from progdiff.worker.one_card.steps import Steps
from progdiff.worker.ops.meshes import part_on_mesh, replicated_data
from progdiff.worker.passes import PassRecorder
from progdiff.worker.pir import cpu, half, profile
from progdiff.worker.pir.lowering import Lowering
from progdiff.worker.pir.passes import EnginePasses
from progdiff.worker.profiling import time_ops
from progdiff.worker.scopes import copy_of, tensor_in, widened
from progdiff.worker.watch import (
    Mode,
    Values,
    Watch,
    as_float,
    checksum_of_feed,
    current_rate,
    in_pieces,
)

#: The first step also compiles.
_PROFILED_STEP = 2
_WITHOUT_CASTS = "on CPUs, a PIR program is built without AMP's casts, so its dumps do not show them"
_SWITCHES = ("gradient_merge", "recompute", "amp", "sharding", "pipeline")


def _programs_run_by(engine: Any) -> list[Any]:
    """In the order of one step."""
    plan = engine._job_plan
    return [plan.ir_program(job.type()) for job in plan.job_list()] if plan else [engine.main_program]


class PirMode(Mode):
    name = "pir"

    def __init__(self, watch: Watch, compared: Callable[[], Steps | None]) -> None:
        super().__init__(watch)
        self._compared = compared
        self._steps: ProgramSteps | None = None
        self._batch: Any = None
        self._passes = PassRecorder(self.rank)
        self._has_mesh = False
        #: Each parameter's name in the scope, by the name that it is compared under.
        self._sources: dict[Key, str] = {}
        self._lowering: Lowering | None = None
        self._data: list[tuple[int, str, int]] = []
        self._engines: list[Any] = []
        self._lowered: set[int] = set()
        self._places: dict[int, tuple[int, int]] = {}

    def install(self) -> None:
        patches.wrap(paddle.distributed.ProcessMesh, "__init__", self._make_mesh)
        patches.wrap(paddle.distributed.DistModel, "__call__", self._call)
        patches.wrap(cpu.engine_class(), "_prepare_program", self._prepare)

    def _make_mesh(self, make: Any, *arguments: Any, **options: Any) -> None:
        if self.task.is_alone and self.task.mode == "auto":
            self.rank.leave("needs peers")
        if not self._has_mesh:
            self._has_mesh = True
            if self.rank.has_peers and self.task.device == "cpu":
                exchange.open_paddles_store(self.rank)
            if self.task.device == "cpu":
                cpu.prepare(self.rank)
            patches.wrap(paddle.static.Executor, "run", self._execute)
            if self.task.experiment.kind == MAIN and not self.task.is_trial:
                EnginePasses(self._passes)
        make(*arguments, **options)
        needed = max(arguments[0].process_ids) + 1
        if needed > self.task.ranks and not self.task.is_alone:
            raise ProgdiffError(f"the script's process mesh needs {needed} ranks or more: add --ranks {needed}")

    def _dump(self, engine: Any) -> None:
        self.rank.write("main_program.txt", str(engine._pir_dense_main_progs["train"]))
        self.rank.write("startup_program.txt", str(engine._startup_progs["train"]))
        self.rank.write("dist_main_program.txt", str(engine._pir_dist_main_progs["train"]))
        self._passes.write()
        # A pipeline's schedule is only in its plan.
        for job_type in engine._job_plan.job_types() if engine._job_plan is not None else ():
            self.rank.write(f"job_{job_type}.txt", str(engine._job_plan.ir_program(job_type)))

    def _begin_training(self, engine: Any) -> None:
        if self.task.directory:
            requested = [name for name in _SWITCHES if getattr(engine._strategy, name).enable]
            if "pipeline" in requested:  # it switches gradient merge on for its micro-batches
                requested = [name for name in requested if name != "gradient_merge"]
            self.rank.tell(requested=tuple(requested), optimizer=type(engine._optimizer).__name__)
        if engine._strategy.amp.enable and self.task.device == "cpu":
            self.rank.tell(applied=("amp",), notes=[_WITHOUT_CASTS])
        if steps := self._compared():
            self._steps = ProgramSteps(steps, engine._model, engine._optimizer, engine._strategy.amp)
        # Ranks number their groups themselves, so one id can stand for several.
        groups = cpu.process_groups().get_all_process_groups()
        self.rank.tell(python_rings=[(found.id, found.ranks) for found in groups if self.rank.number in found.ranks])
        self._dump(engine)
        self.watch.built(self.name)
        self._places = profile.places_in_dump(engine.main_program, _programs_run_by(engine))
        for parameter in self._parameters_of(engine):
            part = part_on_mesh(parameter, self.rank.number) if parameter.is_dist() else ""
            if not parameter.stop_gradient and part is not None:
                self._sources[Key(parameter.name, part)] = parameter.name

    @staticmethod
    def _parameters_of(engine: Any) -> list[Any]:
        with paddle.base.dygraph.base.guard():
            return list(engine._model.parameters())

    def _lower(self, program: Any, is_step: bool) -> None:
        if any(op.id() in self._lowered for op in program.global_block().ops):
            return
        self._lowering = self._lowering or Lowering(self.rank)
        amp = self._engines[-1]._strategy.amp
        if amp.enable and is_step:
            half.Rounding(amp).apply(program)
            workarounds.emulate_half_precision(self.rank)
            self.rank.note_emulation()
        try:
            replaced = self._lowering.lower(program)
        except CannotRun as error:
            self.rank.fail(error)
        self._lowered.update(op.id() for op in program.global_block().ops)
        self._places |= {new: self._places[old] for old, new in replaced.items() if old in self._places}

    def _prepare(self, prepare: Any, engine: Any, *arguments: Any, **options: Any) -> Any:
        self._engines.append(engine)
        engine._strategy.amp.enable &= not self.task.experiment.full_precision
        return prepare(engine, *arguments, **options)

    def _call(self, call: Any, model: Any, *batch: Any) -> Any:
        self._data = replicated_data(batch, self.rank.number)
        self._batch = batch
        return call(model, *batch)

    def _execute(self, run: Any, executor: Any, program: Any = None, *arguments: Any, **options: Any) -> Any:
        engine = next((found for found in self._engines if found._pir_dense_main_progs.get("train") is program), None)
        if engine and program is not None and self.watch.mode is None:
            self._begin_training(engine)
        if isinstance(program, paddle.pir.Program) and self.task.device == "cpu" and self._engines:
            plan = executor.plan
            for own in [plan.ir_program(name) for name in plan.job_types()] if plan else [program]:
                self._lower(own, is_step=engine is not None)
        step = partial(run, executor, program, *arguments, **options)
        return self._train(engine, step, options.get("feed") or {}) if engine and program is not None else step()

    def _train(self, engine: Any, step: Callable[[], Any], feed: dict[str, Any]) -> Any:
        watch = self.watch
        watch.begin_step(self)
        if self._steps:
            with paddle.base.dygraph.base.guard():
                self._steps.before_step(self._batch)
        is_profiled = self.task.profile and watch.steps + 1 == _PROFILED_STEP and not self.rank.emulated
        rate, started, results = current_rate(engine._optimizer), watch.now(), []
        scale = half.LossScale.of(engine.main_program)
        watch.is_inside_step = True
        try:
            if is_profiled:
                self._profile(engine, lambda: results.append(step()))
            else:
                results.append(step())
            transfers.synchronise(self.rank)
        finally:
            watch.is_inside_step = False
        seconds = None if self.rank.emulated else watch.now() - started
        fed = {name: np.array(values) for name, values in feed.items()}
        samples = next((len(values) for values in fed.values() if values.ndim), None)
        loss = as_float(results[0][0]) if results[0] else None
        report = Step(loss, seconds, samples, metrics=rate, batch=checksum_of_feed(fed), recorded=is_profiled)
        report.replicated_data = self._data
        if scale:
            rate["loss_scale"], report.skipped = scale.before, scale.was_skipped()
        if self._steps:
            self._steps.after_step(bool(report.skipped), loss)
        watch.end_step(report)
        return results[0]

    def _profile(self, engine: Any, step: Callable[[], None]) -> None:
        expected = profile.expected_in(_programs_run_by(engine), self._places)
        times = time_ops(step, expected, 1, self.task.device == "gpu")
        if isinstance(times, str):
            self.rank.tell(notes=[f"ops were not timed: {times}"])
        else:
            self.rank.record(Profiled(times))

    def parameters(self) -> Values:
        tensors = {name: tensor_in(paddle.static.global_scope(), source) for name, source in self._sources.items()}
        return in_pieces({name: widened(copy_of(tensor)) for name, tensor in tensors.items() if tensor is not None})
