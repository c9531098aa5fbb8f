"""Static scripts. Every program goes through `Executor.run`, so that is where the probes and stand-ins sit."""

import inspect
import sys
from dataclasses import replace
from typing import Any

import numpy as np
import paddle

from progdiff.ir.flow import flow_of
from progdiff.ir.names import (
    LOCALSGD_COUNTERS,
)
from progdiff.ir.traffic import messages_of
from progdiff.recording.experiments import UNTOUCHED
from progdiff.recording.records import Key, Step
from progdiff.worker import hints, patches
from progdiff.worker.failures import CannotRun, own_work
from progdiff.worker.one_card.summaries import NotComparable
from progdiff.worker.scopes import number_in
from progdiff.worker.source_lines import line_of_frame
from progdiff.worker.static import programs
from progdiff.worker.static.compiled import CompiledPrograms
from progdiff.worker.static.examination import Examination
from progdiff.worker.static.execution import Call, Execution
from progdiff.worker.static.layer_paths import LayerPaths
from progdiff.worker.static.loaders import LoaderTap
from progdiff.worker.static.loss_scale import LossScale
from progdiff.worker.static.overrides import Overrides
from progdiff.worker.static.parameters import Parameters
from progdiff.worker.static.programs import ScriptProgram
from progdiff.worker.static.recording import Recording
from progdiff.worker.static.reference import Reference
from progdiff.worker.static.rewriting import as_ir, plain_run
from progdiff.worker.watch import Arrays, Mode, Values, Watch, as_float, checksum_of_feed, in_pieces

_RUN_SIGNATURE = inspect.signature(plain_run)


class StaticMode(Mode):
    name, frees_late = "static", True

    def __init__(self, watch: Watch) -> None:
        super().__init__(watch)
        self.overrides, self.execution = Overrides(self.rank), Execution(self.rank)
        self._known: dict[object, ScriptProgram] = {}
        self._trained: dict[ScriptProgram, Parameters] = {}
        self._recording = Recording(self.rank)
        #: The ops of each program that has been dumped, by its name.
        self._dumped: dict[str, list[str]] = {}
        self._startup: Any = None

    def install(self) -> None:
        self.overrides.install()
        self.execution.install()
        self._paths = LayerPaths()
        self._loaders, self._compiled = LoaderTap(), CompiledPrograms(self.rank)
        patches.wrap(paddle.static.Executor, "run", self._run)
        patches.wrap(paddle.static.Executor, "train_from_dataset", self._train_from_dataset)

    def _run(self, run: Any, executor: Any, *arguments: Any, **options: Any) -> Any:
        given = _RUN_SIGNATURE.bind(executor, *arguments, **options).arguments
        whole = self._compiled.what_runs(given.get("program") or paddle.static.default_main_program())
        if self.watch.is_inside_step or not hasattr(whole, "desc"):
            return run(executor, *arguments, **options)
        call = Call(executor, whole, given)
        program = self._program_of(call)
        if program.is_training:
            return self._train(program, call)
        self.rank.report_progress()
        values = self.execution.run(program, call, [])
        self._loaders.take(program.reader or "", 1)
        self.watch.collectives += len(messages_of(program.ir))
        return values

    def _train_from_dataset(self, train: Any, executor: Any, program: Any = None, *rest: Any, **options: Any) -> None:
        whole = getattr(program, "_program", program) or paddle.static.default_main_program()
        self._program_of(Call(executor, whole, {}))
        self.rank.fail(
            CannotRun(
                "train_from_dataset runs its steps inside Paddle, where progdiff cannot watch them",
                "Call Executor.run in a loop",
            )
        )

    def _program_of(self, call: Call) -> ScriptProgram:
        key = call.program_key()
        if key not in self._known:
            program = self._known[key] = ScriptProgram(call.pruned(), [loss.name for loss in self.overrides.losses])
            program.name = self._name(program)
            self._dump(program)
            self.execution.prepare(program)
        return self._known[key]

    def _name(self, program: ScriptProgram) -> str:
        whole, flow = program.whole, flow_of(program.ir)
        if program.is_training and "main" not in self._dumped:
            return "main"
        if whole is (self.overrides.startup or self._startup or whole) and "main" not in self._dumped:
            fills_state = (
                any(name in flow.writers for name in flow.persistent)
                and not flow.consumers.keys() & flow.entry.values()
            )
            if (
                self.overrides.startup
                or self._startup
                or fills_state
                or whole is paddle.static.default_startup_program()
            ):
                self._startup = whole
                return "startup"
        # Ranks may run different programs in different orders, but each from the same line.
        first = "line" + (line_of_frame(sys._getframe()) or ":0").rpartition(":")[2]
        names = (first + "b" * extra for extra in range(len(self._dumped) + 1))
        ops = [op.type for op in flow.ops]
        return next(name for name in names if self._dumped.get(name, ops) == ops)

    @own_work
    def _dump(self, program: ScriptProgram) -> None:
        if program.name == "startup" or program.name in self._dumped or self.task.action in ("survey", "reference"):
            return
        self._dumped[program.name] = [op.type for op in flow_of(program.ir).ops]
        if program.name != "main":
            programs.dump(self.rank, f"{program.name}_main", program.whole)
            self.rank.tell(other_programs=[program.name])
            return
        programs.dump(self.rank, "main", program.whole)
        self.overrides.passes.write()
        self.rank.tell(parameter_paths=self._paths.by_parameter())
        programs.dump(self.rank, "startup", self._startup_program)
        self.overrides.report_late_settings()
        self.watch.built(self.name)

    @property
    def _startup_program(self) -> Any:
        return self.overrides.startup or self._startup or paddle.static.default_startup_program()

    def _be_one_card(self, program: ScriptProgram, scope: Any, own: Recording | None) -> None:
        try:
            Reference(self.watch, program, scope, own).train()
        except NotComparable as reason:
            self.rank.tell(not_comparable=str(reason))
        except Exception as error:
            self.rank.fail(error)
        self.rank.leave("finished")

    def _begin_training(self, program: ScriptProgram, call: Call) -> None:
        if self.task.action == "survey":
            self.rank.leave("finished")
        self.overrides.before_first_step(call.executor.place)
        self.execution.widen_weights(program, call.scope)
        if self.task.action == "reference" and self.task.experiment.rung != UNTOUCHED:
            self._be_one_card(program, call.scope, None)
        layout, number = self.overrides.layout, self.rank.number
        if not self._trained:
            self._layout = layout = layout if program.is_pipeline else replace(layout, stages=1)
            program.count_merged_steps(as_ir(programs.own_program(self._startup_program)))
            self.rank.tell(batches=layout.batches, split=layout.split)
            if not self.overrides.losses:
                self.rank.tell(not_comparable="the script does not use fleet.distributed_optimizer")
        # A parameter that is marked as split, with no ring to split it over, is different on every rank.
        part = number % layout.split if layout.split > 1 else number
        self._trained[program] = Parameters(program, call.scope, part, self.overrides.optimised)

    def _train(self, program: ScriptProgram, call: Call) -> Any:
        if self.watch.is_concluded:
            self.watch.stop()
        if program not in self._trained:
            self._begin_training(program, call)
        watch, scope = self.watch, call.scope
        watch.begin_step(self)
        self._recording.before_step(program, scope)
        rate, scale = program.learning_rate(), LossScale(program, scope) if program.loss_scaling else None
        extra = [program.loss] if program.loss and program.loss not in call.fetch else []
        started = watch.now()
        values = self.execution.run(program, call, extra)
        seconds = watch.now() - started
        program.steps += 1
        feeds = (
            self._loaders.take(program.reader, program.micro_batches)
            if program.reader
            else [{}] * program.micro_batches
        )
        feeds = [read | fed for read, fed in zip(feeds, call.micro_batches(program))]
        self._recording.after_step(program, feeds, rate)
        fetched = dict(zip(call.fetched_from(program) + extra, values or ()))
        step = self._describe(program, fetched, feeds, rate)
        step.seconds = None if self.rank.emulated else seconds
        if scale:
            step.metrics["loss_scale"], step.skipped = scale.scale, step.is_update and scale.was_skipped()
        program.updates_made += step.is_update and not step.skipped
        watch.end_step(step)
        return values and (values[: len(values) - len(extra)] or (None if program.is_pipeline else []))

    def _describe(self, program: ScriptProgram, fetched: Arrays, feeds: list[Arrays], rate: float | None) -> Step:
        parameters = self._trained[program]
        loss = as_float(fetched.pop(program.loss)) if program.loss in fetched else None
        shapes = [max((np.asarray(values).shape for values in feed.values()), key=len, default=()) for feed in feeds]
        step = Step(loss, None, sum(shape[0] for shape in shapes if shape), program.steps % program.merged_steps == 0)
        step.batch = checksum_of_feed(feeds[0]) if feeds else 0
        if rate is not None:
            step.metrics["learning_rate"], parameters.largest_rate = rate, max(rate, parameters.largest_rate or 0)
        labels = {var.name: label for label, var in hints.metrics.items()}
        for name, values in fetched.items():
            if (name in labels or not labels) and flow_of(program.ir).var(name).dtype and np.asarray(values).size == 1:
                step.metrics[labels.get(name, name)] = as_float(values)
        if program.strategies & {"localsgd", "adaptive_localsgd"}:
            counter, last, period = (number_in(parameters.scope, name) for name in LOCALSGD_COUNTERS)
            step.averaged = counter == last
            step.k_steps = int(period) if "adaptive_localsgd" in program.strategies else None
        return step

    def parameters(self) -> Values:
        return in_pieces({name: values for found in self._trained.values() for name, values in found.values().items()})

    def why_unmoved(self, key: Key) -> tuple[int, str] | None:
        holders = [found for found in self._trained.values() if key in found]
        return max(holders, key=lambda found: key.name in found.program.update_of).why_unmoved(key)

    def examine(self, not_finite_step: int | None) -> None:
        if self.task.action == "reference":
            main = self._recording.programs[0]
            self._be_one_card(main, self._trained[main].scope, self._recording)
        Examination(self.watch, self._recording, self._trained, self._layout).run(not_finite_step)

    def at_script_end(self) -> None:
        if self.task.action == "reference" and self._trained:
            self.examine(None)
        if self.overrides.losses and not self.rank.is_built and self.task.action != "reference":
            self._dump_unrun()
            self.overrides.report_late_settings()
            self.watch.built(self.name)

    def at_script_error(self) -> None:
        if self.overrides.losses and "main" not in self._dumped:
            self._dump_unrun()

    def _dump_unrun(self) -> None:
        programs.dump(self.rank, "main", self.overrides.losses[0].block.program)
        self.overrides.passes.write()
        programs.dump(self.rank, "startup", self._startup_program)
